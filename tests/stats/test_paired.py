import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxgate import InputError
from jaxgate.stats import compare, holm, judge


@given(st.integers(0, 10_000), st.integers(2, 30))
def test_compare_is_the_paired_t_test(seed, count):
    baseline, candidate = np.random.RandomState(seed).normal(0.9, 0.01, (2, count))
    result, expected = compare(baseline, candidate), stats.ttest_rel(candidate, baseline)
    assert (result.low, result.high, result.p_value) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )
    sides = [
        stats.ttest_1samp(candidate - baseline, m, alternative=a).pvalue
        for m, a in ((-0.01, "greater"), (0.01, "less"))
    ]
    assert result.equivalence_p(0.01) == pytest.approx(max(sides))
    assert result.wins == (candidate > baseline).sum() == count - result.losses


def test_holm():
    assert holm([0.04, 0.01, None, 0.03]) == pytest.approx([0.09, 0.04, None, 0.09])


def test_coverage_and_false_verdicts_with_5_seeds_and_4_arms():
    random, studies, covered, false_alarms = np.random.RandomState(0), 2000, [], []
    for _ in range(studies):
        baseline, *others = 0.9 + random.normal(0, 0.01, 5) + random.normal(0, 0.004, (4, 5))
        comparisons = [compare(baseline, other) for other in others]
        covered += [comparison.low <= 0 <= comparison.high for comparison in comparisons]
        false_alarms.append(any(verdict.word in ("better", "worse") for verdict in judge(comparisons, 0.005)))
    assert 0.94 <= np.mean(covered) <= 0.96
    assert np.mean(false_alarms) <= 0.05


NOISE = np.array([-1, 0, 1, -1, 1]) * 1e-3


@pytest.mark.parametrize(
    ("difference", "word"),
    [
        (0.02 + NOISE, "better"),
        (-0.02 + NOISE, "worse"),
        (NOISE, "equivalent"),
        (0.004 + 10 * NOISE, "inconclusive"),
    ],
)
def test_verdicts(difference, word):
    (verdict,) = judge([compare(np.full(5, 0.9), 0.9 + difference)], margin=0.005)
    assert verdict.word == word and (verdict.seeds_needed is not None) == (word == "inconclusive")


def test_the_promised_seeds_settle_it_four_times_in_five():
    (verdict,) = judge([compare(np.zeros(5), 0.005 + 10 * NOISE)], margin=0.001)
    draws = np.random.RandomState(0).normal(0.005, 0.01, (4000, verdict.seeds_needed))
    assert 0.77 < (stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05).mean() < 0.84


@pytest.mark.parametrize(
    ("baseline", "candidate"), [([0.9], [0.95]), ([0.1, 0.2, 0.7], [0.2, 0.3, 0.8]), ([1, 1], [1, 1])]
)
def test_no_interval_is_invented(baseline, candidate):
    result = compare(baseline, candidate)
    assert (result.low, result.high, result.p_value) == (None, None, None) and "interval" in result.note
    assert judge([result], 0.5)[0].word == "inconclusive"


@pytest.mark.parametrize(
    ("baseline", "candidate"), [([], []), ([1, 2], [1]), ([1, 2], [1, np.nan]), ([1, 2], [1, None])]
)
def test_unpaired_or_missing_scores_are_refused(baseline, candidate):
    with pytest.raises(InputError):
        compare(baseline, candidate)


CORRECT = np.array([9103, 9141, 9087, 8992, 9215])
CARRIERS = {
    "array": lambda scores: scores,
    "python floats": lambda scores: scores.tolist(),
    "printed": lambda scores: [float(str(score)) for score in scores],
}


@pytest.mark.parametrize("carry", CARRIERS.values(), ids=CARRIERS)
@given(seed=st.integers(0, 10_000), scale=st.sampled_from([1e-4, 1.0, 100.0, 1e9]))
def test_float32_rounding_is_not_variation(carry, seed, scale):
    baseline = (scale * np.random.default_rng(seed).uniform(0.3, 1.5, 6)).astype(np.float32)
    result = compare(carry(baseline), carry(baseline + np.float32(0.002 * scale)))
    assert (result.p_value, result.low, result.spread) == (None, None, 0.0)


def test_float64_rounding_of_large_scores_is_not_variation():
    baseline = np.random.default_rng(0).uniform(1e6, 1e7, 6)
    assert compare(baseline, baseline + 0.001).p_value is None


@pytest.mark.parametrize(
    ("baseline", "candidate"),
    [
        (np.float32(CORRECT / 10_000), np.float32((CORRECT + np.array([20, 20, 21, 20, 20])) / 10_000)),
        (CORRECT / 10_000, CORRECT / 10_000 + 0.002 + 1e-7 * NOISE),
        (np.full(5, 0.5), 0.502 + 1e-7 * NOISE),
        (10_000_000 + CORRECT, 10_000_020 + CORRECT + np.array([0, 0, 1, 0, 0])),
    ],
    ids=["one image in float32", "1e-10 in float64", "against a constant", "one in a large count"],
)
def test_real_variation_counts_however_small(baseline, candidate):
    assert compare(baseline, candidate).p_value is not None
