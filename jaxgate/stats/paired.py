"""The difference between two arms: paired, unpaired or over several tasks, and Holm's correction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr, stdtrit  # Student's t: its distribution function, and its quantiles

from jaxgate.errors import InputError

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS_ADVISED = 10_000
_SAME_DIFFERENCE = "every seed gives the same difference, so there is no interval"
_FLOAT32_ERROR = float(np.finfo(np.float32).eps)
_FLOAT64_ERROR = 64 * float(np.finfo(np.float64).eps)  # room for sums, and for a spreadsheet's 15 digits
_FLOAT32_LARGEST = float(np.finfo(np.float32).max)
_FLOAT32_WHOLE_NUMBERS = 2**24  # float32 holds every whole number up to here

Word = Literal["better", "worse", "equivalent", "inconclusive"]


@dataclass(frozen=True)
class Comparison:
    """Candidate minus baseline, seed by seed.

    With one seed, or with the same difference in every seed, nothing estimates the variation. `low`,
    `high` and `p_value` are then None, and `note` says why.

    Attributes:
      seeds: the number of pairs.
      mean: the mean difference.
      wins: the seeds in which the candidate's score is higher.
      losses: the seeds in which it is lower.
      spread: the sample standard deviation of the differences.
      low: the lower end of the 95% interval.
      high: its upper end.
      p_value: two-sided, and not corrected for other comparisons.
      note: why there is no interval, or "".
      freedom: the degrees of freedom of the test.
    """

    seeds: int
    mean: float
    wins: int
    losses: int
    spread: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    note: str = ""
    freedom: float | None = None

    @property
    def standard_error(self) -> float:
        """Of the mean. It is 0 where there is no interval."""
        return (self.spread or 0.0) / math.sqrt(self.seeds)

    def equivalence_p(self, margin: float) -> float | None:
        """Two one-sided tests that the true difference lies within the margin.

        Args:
          margin: the largest difference, either way, that does not matter.

        Returns:
          The larger of the two p-values, or None where there is no interval.
        """
        if self.p_value is None:
            return None
        return float(stdtr(self.freedom or self.seeds - 1, (abs(self.mean) - margin) / self.standard_error))


@dataclass(frozen=True)
class Verdict:
    """What one comparison shows, once its whole family is allowed for.

    Attributes:
      word: "better", "worse", "equivalent" or "inconclusive".
      p_holm: the p-value for a difference, after Holm's correction.
      equivalence_p_holm: the p-value for lying within the margin, corrected likewise.
      seeds_needed: where it is inconclusive, the size of a new study that would probably settle it.
    """

    word: Word
    p_holm: float | None
    equivalence_p_holm: float | None
    seeds_needed: int | None


def mean_interval(values: ArrayLike) -> tuple[float, float | None, float | None]:
    """Summarises a sample.

    Args:
      values: one or more finite numbers.

    Returns:
      The mean, the sample standard deviation, and half the width of the 95% t interval. One value has
      no deviation, and equal values have no interval.
    """
    sample = np.asarray(values, float)
    mean = float(sample.mean())
    if len(sample) < 2:
        return mean, None, None
    spread = float(sample.std(ddof=1))
    if spread <= 1e-9 * np.abs(sample).max():  # equal up to rounding
        return mean, 0.0, None
    quantile = float(stdtrit(len(sample) - 1, 1 - ALPHA / 2))
    return mean, spread, quantile * spread / math.sqrt(len(sample))


def _is_float32(score: float) -> bool:
    """Whether the score is a float32, or the decimal that one prints as."""
    if abs(score) > _FLOAT32_LARGEST:
        return False
    narrowed = np.float32(score)
    return score in (float(narrowed), float(str(narrowed)))


def _is_exact(score: float) -> bool:
    """Whether the score is a count or a short decimal, which shows no sign of having been rounded."""
    is_count = score.is_integer() and abs(score) <= _FLOAT32_WHOLE_NUMBERS
    return is_count or float(f"{score:.6g}") == score


def _rounding_error(scores: np.ndarray) -> float:
    """How far rounding may have moved one of an arm's scores against the others."""
    values = set(scores.tolist())
    was_float32 = len(values) > 1 and all(map(_is_float32, values)) and not all(map(_is_exact, values))
    relative_error = _FLOAT32_ERROR if was_float32 else _FLOAT64_ERROR
    return relative_error * float(np.abs(scores).max())


def _difference_is_constant(baseline: np.ndarray, candidate: np.ndarray) -> bool:
    """Whether rounding alone explains how the paired difference changes from seed to seed.

    JSON and CSV lose a score's dtype, so the precision that it was computed in is read from its value.
    """
    differences = candidate - baseline
    half_range = (differences.max() - differences.min()) / 2
    largest_possible_error = _FLOAT32_ERROR * (np.abs(baseline).max() + np.abs(candidate).max())
    if half_range > largest_possible_error:  # the usual case, which needs no look at each score
        return False
    return bool(half_range <= _rounding_error(baseline) + _rounding_error(candidate))


def _tested(counted: Comparison, spread: float, freedom: float) -> Comparison:
    standard_error = spread / math.sqrt(counted.seeds)
    half_width = float(stdtrit(freedom, 1 - ALPHA / 2)) * standard_error
    p_value = float(2 * stdtr(freedom, -abs(counted.mean) / standard_error))
    low, high = counted.mean - half_width, counted.mean + half_width
    return replace(counted, spread=spread, low=low, high=high, p_value=p_value, freedom=freedom)


def compare(baseline_scores: ArrayLike, candidate_scores: ArrayLike) -> Comparison:
    """The paired t test.

    >>> result = compare([0.90, 0.91, 0.89], [0.92, 0.92, 0.92])
    >>> round(result.mean, 3), round(result.low, 3), round(result.high, 3)
    (0.02, -0.005, 0.045)

    Args:
      baseline_scores: one score for each seed.
      candidate_scores: the same seeds' scores, in the same order.

    Returns:
      The candidate's scores minus the baseline's.

    Raises:
      InputError: if the lengths differ, or a score is not finite.
    """
    baseline = np.asarray(baseline_scores, float)
    candidate = np.asarray(candidate_scores, float)
    if baseline.ndim != 1 or baseline.shape != candidate.shape or not baseline.size:
        raise InputError(
            f"paired scores need two lists of one length; got {baseline.shape} and {candidate.shape}"
        )
    if not np.isfinite(np.concatenate([baseline, candidate])).all():
        raise InputError("a score is missing or not finite; StoppingRule.judge takes failed runs")

    differences = candidate - baseline
    differences[np.abs(differences) <= 1e-12 * np.abs(baseline)] = 0  # a tie, up to rounding
    seeds = len(differences)
    mean, spread, half_width = mean_interval(differences)
    counted = Comparison(seeds, mean, wins=int((differences > 0).sum()), losses=int((differences < 0).sum()))
    if spread is None:
        return replace(counted, note="one seed gives no interval")
    if half_width is None or _difference_is_constant(baseline, candidate):
        return replace(counted, spread=0.0, note=_SAME_DIFFERENCE)
    return _tested(counted, spread, seeds - 1)


def _tested_as_a_sum(
    counted: Comparison, variances: Sequence[float], freedoms: Sequence[float]
) -> Comparison:
    """For a mean that is a sum of independent parts, with Satterthwaite's degrees of freedom."""
    variance = sum(variances)
    if not variance:
        return replace(counted, spread=0.0, note=_SAME_DIFFERENCE)
    freedom = 1 / sum((part / variance) ** 2 / df for part, df in zip(variances, freedoms, strict=True))
    return _tested(counted, math.sqrt(variance * counted.seeds), freedom)


def compare_unpaired(baseline: np.ndarray, candidate: np.ndarray) -> Comparison:
    """Welch's test. `seeds` is the smaller count, and no run wins or loses."""
    samples = (candidate, baseline)
    (ours, our_spread, _), (theirs, their_spread, _) = map(mean_interval, samples)
    counted = Comparison(min(map(len, samples)), ours - theirs, wins=0, losses=0)
    if our_spread is None or their_spread is None:
        return replace(counted, note="one run gives no interval")
    variances = [our_spread**2 / len(candidate), their_spread**2 / len(baseline)]
    return _tested_as_a_sum(counted, variances, [len(sample) - 1 for sample in samples])


def compare_overall(tasks: Sequence[Comparison]) -> Comparison:
    """The mean of the tasks' differences, if their luck is independent. They are fixed and weigh alike."""
    mean = sum(task.mean for task in tasks) / len(tasks)
    wins, losses = sum(task.wins for task in tasks), sum(task.losses for task in tasks)
    counted = Comparison(min(task.seeds for task in tasks), mean, wins, losses)
    if any(task.spread is None for task in tasks):
        return replace(counted, note="a task with one seed gives no interval")
    variances = [(task.standard_error / len(tasks)) ** 2 for task in tasks]
    return _tested_as_a_sum(counted, variances, [task.freedom or 1 for task in tasks])


def with_shared_luck(overall: Comparison, apart: Comparison, together: Comparison) -> Comparison:
    """Widens an overall comparison where a seed's luck is shared between the tasks.

    On the seeds that all tasks have, `apart` is the same comparison, and `together` is that of the seeds'
    means over the tasks. The latter is right at any correlation, but has fewer degrees of freedom.
    """
    if not (overall.spread and together.freedom and 0 < apart.standard_error < together.standard_error):
        return overall
    return _tested(overall, overall.spread * together.standard_error / apart.standard_error, together.freedom)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down correction.

    >>> holm([0.25, 0.01, None])
    [0.5, 0.03, None]

    Args:
      p_values: one for each test of a family. A None stays None, and still counts in the family.

    Returns:
      The corrected p-values, in the same order.
    """
    smallest_first = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(smallest_first):
        tests_left = len(p_values) - rank
        highest = max(highest, min(1.0, p * tests_left))
        corrected[index] = highest
    return corrected


@lru_cache(maxsize=32)
def _resolution(family: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By seed count: how many standard deviations a difference, or the room left in a margin, must be."""
    seeds = np.arange(2, MOST_SEEDS_ADVISED + 1)
    freedom = seeds - 1
    level = ALPHA / family
    difference = stdtrit(freedom, 1 - level / 2) + stdtrit(freedom, POWER)
    room = stdtrit(freedom, 1 - level) + stdtrit(freedom, (1 + POWER) / 2)
    return seeds, difference / np.sqrt(seeds), room / np.sqrt(seeds)


def seeds_to_settle(comparison: Comparison, margin: float, family: int) -> int | None:
    """Seeds for an 80% chance of a verdict at one look, if the observed mean and spread are the true ones."""
    if not comparison.spread:
        return None
    seeds, difference, room = _resolution(family)
    size = abs(comparison.mean)
    shows_a_difference = difference * comparison.spread <= size
    shows_equivalence = room * comparison.spread <= margin - size
    enough = seeds[(shows_a_difference | shows_equivalence) & (seeds > comparison.seeds)]
    return int(enough[0]) if enough.size else None


def judge(comparisons: Sequence[Comparison], margin: float) -> list[Verdict]:
    """Verdicts for one family: the chance of any false "better" or "worse" among them is at most 5%.

    >>> result = compare([0.90, 0.91, 0.89, 0.90], [0.93, 0.93, 0.92, 0.94])
    >>> judge([result], margin=0.005)[0].word
    'better'

    Args:
      comparisons: every comparison of the study. A higher score is better.
      margin: the largest difference, either way, that does not matter.

    Returns:
      One verdict for each comparison, in the same order.
    """
    different = holm([comparison.p_value for comparison in comparisons])
    equivalent = holm([comparison.equivalence_p(margin) for comparison in comparisons])
    verdicts = []
    for comparison, p_different, p_equivalent in zip(comparisons, different, equivalent, strict=True):
        word: Word
        needed = None
        if p_different is not None and p_different < ALPHA:
            word = "better" if comparison.mean > 0 else "worse"
        elif p_equivalent is not None and p_equivalent < ALPHA:
            word = "equivalent"
        else:
            word = "inconclusive"
            needed = seeds_to_settle(comparison, margin, len(comparisons))
        verdicts.append(Verdict(word, p_different, p_equivalent, needed))
    return verdicts
