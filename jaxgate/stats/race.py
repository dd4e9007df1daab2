"""Which points of an arm's grid may still be its best, going by their validation scores."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from scipy.special import stdtrit

from jaxgate.stats.paired import ALPHA

# The share of a comparison's level that is risked on one point's doubt. docs/verdicts.md has the error rates.
_RISK = 0.2
_ERRATIC = 50  # times the median variance

Points = Sequence[Sequence[float]]


def _variance(scores: Sequence[float]) -> float:
    mean = statistics.fmean(scores)
    return sum((score - mean) ** 2 for score in scores) / max(1, len(scores) - 1)


def _pooled(points: Points) -> tuple[float, int]:
    freedom = sum(len(scores) - 1 for scores in points)
    return sum(_variance(scores) * (len(scores) - 1) for scores in points) / max(1, freedom), freedom


def doubts(gains: Mapping[str, Points], comparisons: int) -> dict[str, list[float]]:
    """By arm, the most by which each point may beat the arm's first. At 0 or less, it is ruled out.

    `gains` has each arm's points, the leader first, and each point's validation scores, where more is better.
    An arm's variance is pooled over its points. A small one may be luck, so it is at least that of all arms.
    An erratic point, such as a rate that all but diverges, keeps its variance to itself.

    >>> steep, close = [[0.90, 0.91], [0.60, 0.61]], [[0.90, 0.91], [0.90, 0.90]]
    >>> {arm: points[1] > 0 for arm, points in doubts({"steep": steep, "close": close}, 1).items()}
    {'steep': False, 'close': True}
    """

    def usual(points: Iterable[Sequence[float]]) -> float:
        return statistics.median([variance for variance in map(_variance, points) if variance] or [0])

    of_all = usual(scores for points in gains.values() for scores in points)
    erratic = {arm: _ERRATIC * max(of_all, usual(points)) for arm, points in gains.items()}
    steady = {
        arm: [leader, *(scores for scores in others if _variance(scores) <= erratic[arm])]
        for arm, (leader, *others) in gains.items()
    }
    all_variance, all_freedom = _pooled([scores for points in steady.values() for scores in points])
    found = {}
    for arm, (leader, *others) in gains.items():
        variance, freedom = _pooled(steady[arm])
        variance, lead = max(variance, all_variance), statistics.fmean(leader)
        # The noisier an arm is than the others, the less they tell of it.
        borrowed = max(freedom, min(2 * freedom, all_freedom) * (all_variance / variance if variance else 1))
        bound = -float(stdtrit(borrowed, _RISK * ALPHA / max(1, comparisons)))
        found[arm] = [0.0]
        for scores in others:
            own = _variance(scores) if _variance(scores) > erratic[arm] else variance
            reach = bound * math.sqrt(own / len(scores) + variance / len(leader)) if freedom else math.inf
            found[arm].append(statistics.fmean(scores) - lead + reach)
    return found
