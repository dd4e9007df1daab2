import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxgate import InputError
from jaxgate.stats import Rival, StoppingRule, compare, counted_scores, forecast_seeds, judge
from jaxgate.stats.race import doubts

PAIR = [("new", "old")]
RULE = StoppingRule(seeds=6, max_seeds=30, margin=0.002)

# From rpact 3.3.4: getDesignGroupSequential(typeOfDesign="asKD", gammaA=2, sided=2,
#   alpha=0.05 / comparisons, informationRates=looks / max(looks))$criticalValues
RPACT = [
    (1, (1, 2), (2.4977, 2.0183)),
    (1, (1, 2, 3), (2.7729, 2.3473, 2.0619)),
    (1, (6, 12, 18, 24, 30), (3.0902, 2.7141, 2.4728, 2.2799, 2.1140)),
    (1, (3, 6, 10), (2.8408, 2.4267, 2.0450)),
    (1, (8, 16, 24, 25), (2.7994, 2.3783, 2.0972, 2.1584)),
    (1, range(1, 11), (3.4808, 3.1523, 2.9508, 2.7935, 2.6611, 2.5450, 2.4406, 2.3451, 2.2566, 2.1737)),
    (3, (6, 12, 18, 24, 30), (3.4029, 3.0659, 2.8575, 2.6941, 2.5561)),
    (3, (8, 16, 24, 25), (3.1370, 2.7673, 2.5315, 2.6032)),
    (10, range(1, 11), (4.0556, 3.7791, 3.6185, 3.4960, 3.3946, 3.3071, 3.2295, 3.1595, 3.0955, 3.0364)),
]


def two_arms(difference, seeds=30, seed=0, spread=0.0013):
    old, new = np.random.default_rng(seed).normal(0.94, spread, (2, seeds))
    return {"old": old, "new": new + difference}


@pytest.mark.parametrize(("comparisons", "looks", "expected"), RPACT)
def test_the_bounds_are_rpacts(comparisons, looks, expected):
    assert StoppingRule.from_looks(looks).bounds(comparisons) == pytest.approx(expected, abs=2e-4)


def test_hundreds_of_looks_spend_the_level():
    rule = StoppingRule(seeds=1, max_seeds=300)
    sums = np.random.default_rng(0).normal(size=(20_000, 300)).cumsum(axis=1)
    crossed = np.abs(sums) / np.sqrt(rule.looks) > rule.bounds()
    assert crossed.any(axis=1).mean() == pytest.approx(0.05, abs=0.004)
    assert crossed[:, :150].any(axis=1).mean() == pytest.approx(0.0125, abs=0.002)


def test_looks():
    assert RULE.looks == (6, 12, 18, 24, 30)
    assert StoppingRule(4, 10).looks == (4, 8, 10)
    assert StoppingRule(5).looks == StoppingRule(5, 5).looks == (5,)


def test_each_interval_uses_the_t_quantile_with_the_bounds_tail():
    scores = two_arms(0.0)
    (outcome,) = StoppingRule(6, 30, margin=None).judge(scores, PAIR)
    assert [interval.seeds for interval in outcome.intervals] == list(range(6, outcome.seeds + 1, 6))
    for interval, bound in zip(outcome.intervals, RULE.bounds(), strict=False):
        differences = (scores["new"] - scores["old"])[: interval.seeds]
        half_width = stats.t.isf(stats.norm.sf(bound), interval.seeds - 1) * stats.sem(differences)
        assert (interval.low, interval.high) == pytest.approx(differences.mean() + half_width * np.r_[-1, 1])


@pytest.mark.parametrize("max_seeds", [None, 30])
def test_direction_decides_the_word_and_not_the_sign(max_seeds):
    (higher,) = StoppingRule(6, max_seeds).judge(two_arms(0.02), PAIR)
    (lower,) = StoppingRule(6, max_seeds, direction="minimize").judge(two_arms(0.02), PAIR)
    assert (higher.word, lower.word) == ("better", "worse")
    assert higher.intervals == lower.intervals and lower.low > 0


@pytest.mark.parametrize("max_seeds", [None, 30])
def test_a_real_difference_can_lie_within_the_margin(max_seeds):
    (outcome,) = StoppingRule(6, max_seeds, margin=0.05).judge(two_arms(0.02), PAIR)
    assert outcome.word == "better" and outcome.within_margin


@given(st.integers(0, 10_000))
def test_one_look_gives_holms_verdicts(seed):
    random = np.random.default_rng(seed)
    scores = {name: random.normal(0.003 * index, 0.002, 5) for index, name in enumerate("abcd")}
    outcomes = StoppingRule(5).judge(scores, [(name, "a") for name in "bcd"])
    comparisons = [compare(scores["a"], scores[name]) for name in "bcd"]
    for outcome, comparison, verdict in zip(outcomes, comparisons, judge(comparisons, 0.005), strict=True):
        assert (outcome.word, outcome.p_holm, outcome.mean) == (verdict.word, verdict.p_holm, comparison.mean)
        assert outcome.seeds_needed == verdict.seeds_needed and outcome.finished


@given(st.integers(0, 10_000), st.sampled_from([0.0, 0.004]))
def test_a_settled_comparison_stays_settled_whatever_follows(seed, difference):
    scores = two_arms(difference, seed=seed) | {"other": np.full(30, 0.94)}
    scores["new"][2] = np.nan
    (early,) = RULE.judge(scores, PAIR)
    scores["old"][early.seeds :] = -5.0
    scores["other"][early.seeds :] = -50.0
    scores["new"] = scores["new"][: early.seeds]
    assert RULE.judge(scores, PAIR) == [early]


@pytest.mark.parametrize(("available", "judged"), [(0, 0), (4, 4), (6, 6), (11, 6)])
def test_scores_short_of_a_look_wait_for_it(available, judged):
    scores = two_arms(0.0, spread=0.1)
    (outcome,) = RULE.judge(scores | {"new": scores["new"][:available]}, PAIR)
    assert (outcome.word, outcome.seeds) == ("inconclusive", judged)
    assert not outcome.settled and not outcome.finished and "look" in outcome.note
    assert (outcome.low is None) == (available < 6)


def test_the_last_look_ends_it():
    (outcome,) = RULE.judge({"old": [0.0] * 40, "new": [0.01, -0.01] * 20}, PAIR)
    assert (outcome.word, outcome.seeds, outcome.finished) == ("inconclusive", 30, True)
    assert outcome.seeds_needed > 30


@pytest.mark.parametrize("bad", [None, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("direction", "worst"), [("maximize", [2, 0]), ("minimize", [5, 9])])
def test_a_score_that_is_not_finite_counts_as_the_worst_seen_by_its_look(bad, direction, worst):
    counted = counted_scores({"a": [bad, 3, bad, 0], "b": [2, 5, 9]}, (2, 4), direction)
    assert counted["a"].tolist() == [worst[0], 3, worst[1], 0]


@pytest.mark.parametrize("max_seeds", [None, 4])
def test_no_finite_score_gives_no_mean(max_seeds):
    (outcome,) = StoppingRule(2, max_seeds).judge({"old": [None] * 4, "new": [np.nan] * 4}, PAIR)
    assert (outcome.word, outcome.mean, outcome.finished) == ("inconclusive", None, True)
    assert "no run finished" in outcome.note


def test_a_first_look_with_no_finite_score_takes_the_next_looks_worst():
    assert counted_scores({"a": [None, None, 3, 4]}, (2, 4), "maximize")["a"].tolist() == [3, 3, 3, 4]


def test_a_huge_score_overflows_nothing():
    (outcome,) = StoppingRule(2, 3).judge({"old": [1, -1e308, 2], "new": [1e308, 1e308, 3]}, PAIR)
    assert np.isfinite([outcome.low, outcome.high]).all()


def test_a_constant_float32_difference_has_no_interval_and_is_left_to_the_sign_test():
    old = np.float32(two_arms(0.0)["old"])
    (outcome,) = RULE.judge({"old": old.tolist(), "new": (old + np.float32(0.1)).tolist()}, PAIR)
    assert (outcome.word, outcome.low, outcome.seeds) == ("better", None, 12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: StoppingRule(0), "seeds"),
        (lambda: StoppingRule(2.5), "seeds"),
        (lambda: StoppingRule(6, 5), "at least"),
        (lambda: StoppingRule(1, 1001), "1,000"),
        (lambda: StoppingRule(6, margin=0), "margin"),
        (lambda: StoppingRule(6, margin=np.nan), "margin"),
        (lambda: StoppingRule(6, direction="up"), "direction"),
        (lambda: StoppingRule.from_looks([6, 6]), "rising"),
        (lambda: StoppingRule.from_looks([]), "rising"),
        (lambda: RULE.judge(two_arms(0), [("neww", "old")]), "Did you mean 'new'"),
        (lambda: RULE.judge(two_arms(0), ("new", "old")), "a pair is"),
        (lambda: RULE.judge({"old": ["x"], "new": [1]}, PAIR), "'old'"),
        (lambda: forecast_seeds(RULE, spread=0), "spread"),
        (lambda: forecast_seeds(RULE, spread=1, comparisons=0), "comparisons"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("rule", "difference"),
    [(RULE, 0.0), (StoppingRule(1, 8, margin=0.001), 0.002), (StoppingRule(8, margin=0.002), 0.0)],
)
def test_the_forecast_is_what_the_rule_does(rule, difference):
    outcomes = [rule.judge(two_arms(difference, seed=seed), PAIR)[0] for seed in range(600)]
    forecast = forecast_seeds(rule, 0.0013, difference=difference)
    assert forecast == forecast_seeds(rule, 0.0013, difference=difference)
    assert forecast.mean_seeds == pytest.approx(np.mean([outcome.seeds for outcome in outcomes]), rel=0.05)
    assert forecast.chance_settled == pytest.approx(np.mean([o.settled for o in outcomes]), abs=0.06)


@given(st.integers(0, 10_000), st.sampled_from([None, 12]), st.sampled_from([0.001, 0.003]))
def test_an_interval_never_contradicts_its_verdict(seed, max_seeds, margin):
    random = np.random.default_rng(seed)
    scores = {name: random.normal(0.001 * index, 0.001, 12) for index, name in enumerate("abcd")}
    for outcome in StoppingRule(4, max_seeds, margin).judge(scores, [(name, "a") for name in "bcd"]):
        assert (outcome.low > 0, outcome.high < 0) == (outcome.word == "better", outcome.word == "worse")
        assert outcome.within_margin == (-margin < outcome.low and outcome.high < margin)


@given(st.integers(0, 10_000), st.integers(1, 9))
def test_an_arm_that_fails_more_often_is_neither_better_nor_equivalent(seed, failures):
    scores = two_arms(0.5, seed=seed)
    scores["new"][:failures] = np.nan
    (outcome,) = StoppingRule(30, margin=1).judge(scores, PAIR)
    assert (outcome.word, outcome.low, outcome.losses) == ("inconclusive", None, failures)
    assert outcome.mean == pytest.approx(np.nanmean(scores["new"] - scores["old"]))


@pytest.mark.parametrize(("seeds", "word"), [(5, "inconclusive"), (6, "worse")])
def test_failures_are_losses_in_an_exact_sign_test(seeds, word):
    assert (stats.binomtest(0, seeds).pvalue < 0.05) == (word == "worse")
    assert StoppingRule(seeds).judge({"old": range(seeds), "new": [None] * seeds}, PAIR)[0].word == word


@given(st.integers(0, 10_000), st.integers(2, 12))
def test_unpaired_runs_get_welchs_interval(seed, runs):
    random = np.random.default_rng(seed)
    scores = {"old": random.normal(0, 1, 12), "new": random.normal(1, 3, runs)}
    (outcome,) = StoppingRule(12, margin=None, paired=False, uneven=True).judge(scores, PAIR)
    expected = stats.ttest_ind(scores["new"], scores["old"], equal_var=False).confidence_interval()
    assert (outcome.low, outcome.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("seed", range(1, 7))
def test_an_overall_difference_weighs_its_tasks_alike(seed):
    tasks = [two_arms(0.01, 8, spread=0.001), two_arms(-0.004, 8, seed=seed, spread=0.005)]
    scores = {f"{arm}{index}": values for index, task in enumerate(tasks) for arm, values in task.items()}
    (outcome,) = StoppingRule(8, margin=None).judge(scores, [[("new0", "old0"), ("new1", "old1")]])
    first, second = (task["new"] - task["old"] for task in tasks)
    test = stats.ttest_rel if np.cov(first, second)[0, 1] > 0 else partial(stats.ttest_ind, equal_var=False)
    expected = test(first / 2, -second / 2).confidence_interval()
    assert (outcome.low, outcome.high) == pytest.approx(tuple(expected))


def test_copies_of_a_task_are_no_more_evidence_than_one():
    scores, rule = two_arms(0.001, 8), StoppingRule(8, margin=None)
    (one,), (copies,) = rule.judge(scores, PAIR), rule.judge(scores, [PAIR * 5])
    assert (copies.low, copies.high, copies.wins) == pytest.approx((one.low, one.high, one.wins))


def test_the_order_of_unpaired_runs_decides_nothing():
    random, rule, words = np.random.default_rng(0), StoppingRule(10, margin=None, paired=False), []
    for _ in range(300):
        old, new = random.normal(0.9, 0.003, (2, 10))
        new[0] = np.nan
        (mixed,), (ranked,) = (
            rule.judge({"old": order(old), "new": order(new)}, PAIR) for order in (np.array, np.sort)
        )
        assert mixed == ranked
        words.append(ranked.word)
    assert words.count("inconclusive") >= 285


def test_a_verdict_waits_for_a_rival_only_if_it_hangs_on_it():
    scores, rule = two_arms(0.01) | {"rival": []}, StoppingRule(6, margin=None)
    (clear,) = rule.judge(scores, PAIR, {"old": [Rival("rival", 0.001)], "new": [Rival("rival", 1)]})
    assert clear.word == "better" and clear.low == pytest.approx(rule.judge(scores, PAIR)[0].low - 0.001)
    rivals = {"old": [Rival("rival", 0.02)]}
    assert rule.judge(scores, PAIR, rivals)[0].waits_for == (("rival", 6),)
    for gain, word in ((0.0, "better"), (0.01, "inconclusive")):
        assert rule.judge(scores | {"rival": two_arms(gain, seed=1)["new"]}, PAIR, rivals)[0].word == word


def test_an_erratic_point_does_not_leave_the_others_in_doubt():
    points = [[0.900, 0.902], [0.880, 0.881], [0.861, 0.859], [0.2, 0.5]]
    assert [size > 0 for size in doubts({"a": points, "b": points[:3]}, 1)["a"][1:3]] == [False, False]


def test_the_statistics_load_no_heavy_library():
    code = "import sys, jaxgate.stats; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"jax", "pydantic", "matplotlib", "etils"}
