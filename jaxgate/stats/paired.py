"""Paired comparisons, and verdicts that hold across a whole study."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import stats

from jaxgate.config import MAX_SEEDS
from jaxgate.errors import InputError

ALPHA = 0.05
POWER = 0.8


@dataclass(frozen=True)
class Comparison:
    """Candidate minus baseline, seed by seed.

    With one seed, or with the same difference in every seed, nothing estimates the variation. `low`,
    `high` and `p_value` are then None, and `note` says why.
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

    def equivalence_p(self, margin: float) -> float | None:
        """Two one-sided tests that the true difference lies within +-margin."""
        if self.p_value is None or self.spread is None:
            return None
        return float(
            stats.t.sf((margin - abs(self.mean)) * math.sqrt(self.seeds) / self.spread, self.seeds - 1)
        )


@dataclass(frozen=True)
class Verdict:
    word: str  # "better", "worse", "equivalent" or "inconclusive"
    p_holm: float | None
    equivalence_p_holm: float | None
    seeds_needed: int | None


def mean_interval(values: Any) -> tuple[float, float | None, float | None]:
    """The mean, the sample standard deviation, and half the 95% t interval where there is one."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return float(values.mean()), None, None
    spread = float(values.std(ddof=1))
    if spread <= 1e-9 * np.abs(values).max():  # equal up to rounding
        return float(values.mean()), 0.0, None
    half = stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * spread / math.sqrt(len(values))
    return float(values.mean()), spread, float(half)


def compare(baseline_scores: Any, candidate_scores: Any) -> Comparison:
    """The paired t test. Both lists hold one score for each seed, in the same order.

    >>> result = compare([0.90, 0.91, 0.89], [0.92, 0.92, 0.92])
    >>> round(result.mean, 3), round(result.low, 3), round(result.high, 3)
    (0.02, -0.005, 0.045)
    """
    baseline, candidate = np.asarray(baseline_scores, float), np.asarray(candidate_scores, float)
    if baseline.ndim != 1 or baseline.shape != candidate.shape or not baseline.size:
        raise InputError(
            f"paired scores need two lists of one length; got {baseline.shape} and {candidate.shape}"
        )
    if not np.isfinite([baseline, candidate]).all():
        raise InputError("a score is missing or not finite; give a diverged seed a score, such as chance")
    differences = candidate - baseline
    differences[np.abs(differences) <= 1e-12 * np.abs(baseline)] = 0
    mean, spread, half = mean_interval(differences)
    counts = len(differences), mean, int((differences > 0).sum()), int((differences < 0).sum())
    if spread is None:
        return Comparison(*counts, note="one seed gives no interval")
    if half is None:
        return Comparison(
            *counts, spread, note="every seed gives the same difference, so there is no interval"
        )
    p_value = 2 * stats.t.sf(abs(mean) * math.sqrt(len(differences)) / spread, len(differences) - 1)
    return Comparison(*counts, spread, mean - half, mean + half, float(p_value))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down correction. A None stays None, and still counts in the family."""
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(sorted((p, i) for i, p in enumerate(p_values) if p is not None)):
        adjusted[index] = highest = max(highest, min(1.0, p * (len(p_values) - rank)))
    return adjusted


@lru_cache(maxsize=32)
def _resolution(family: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By seed count: how many standard deviations a difference, or the room left in a margin, must be."""
    seeds = np.arange(2, MAX_SEEDS + 1)
    quantile, level = stats.t(seeds - 1).ppf, ALPHA / family
    difference = (quantile(1 - level / 2) + quantile(POWER)) / np.sqrt(seeds)
    return seeds, difference, (quantile(1 - level) + quantile((1 + POWER) / 2)) / np.sqrt(seeds)


def seeds_to_settle(comparison: Comparison, margin: float, family: int) -> int | None:
    """Seeds for an 80% chance of a verdict, if the observed mean and spread are the true ones."""
    if not comparison.spread:
        return None
    seeds, difference, room = _resolution(family)
    size, spread = abs(comparison.mean), comparison.spread
    enough = seeds[
        ((difference * spread <= size) | (room * spread <= margin - size)) & (seeds > comparison.seeds)
    ]
    return int(enough[0]) if enough.size else None


def judge(comparisons: Sequence[Comparison], margin: float) -> list[Verdict]:
    """Verdicts for one family: the chance of any false "better" or "worse" among them is at most 5%."""
    different = holm([comparison.p_value for comparison in comparisons])
    equivalent = holm([comparison.equivalence_p(margin) for comparison in comparisons])
    verdicts = []
    for comparison, p, p_equivalent in zip(comparisons, different, equivalent, strict=True):
        needed = None
        if p is not None and p < ALPHA:
            word = "better" if comparison.mean > 0 else "worse"
        elif p_equivalent is not None and p_equivalent < ALPHA:
            word = "equivalent"
        else:
            word, needed = "inconclusive", seeds_to_settle(comparison, margin, len(comparisons))
        verdicts.append(Verdict(word, p, p_equivalent, needed))
    return verdicts
