"""What the scores say about one comparison, allowing for failed runs and for the luck of tuning.

A *gain* is a difference with its sign turned so that more is better. An end that nothing bounds is infinite.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, ndtr

from jaxgate.stats.bounds import normal_bounds, t_bound
from jaxgate.stats.paired import Comparison, compare, compare_overall, compare_unpaired, with_shared_luck

_ABOVE_ZERO = math.ulp(0)  # all that a sign test shows of a gain


class Rival(NamedTuple):
    """A setting of an arm that tuning could not tell from the one that it chose.

    Attributes:
      name: the key of its test scores. It has none until a verdict depends on them.
      doubt: the most by which, going by the tuning scores, it may beat the chosen setting.
    """

    name: str
    doubt: float


class Evidence(NamedTuple):
    """Some seeds of a candidate and its reference. A failed run loses to one that finished."""

    comparison: Comparison | None  # of the runs that finished
    wins: int
    losses: int
    own_failures: int  # those that the other arm does not share
    other_failures: int

    @property
    def note(self) -> str:
        """Why there is no interval, or ""."""
        if self.own_failures or self.other_failures:
            return "runs failed, so there is no interval"
        return self.comparison.note if self.comparison else "no run finished, so there is no interval"

    def gain(self, bound: float, sign: int) -> tuple[float, float]:
        """The t interval at a normal bound. Where there is none, an exact sign test may still give a side."""
        plain = self.comparison
        if plain and plain.freedom and not self.note:
            half_width = t_bound(bound, plain.freedom) * plain.standard_error
            return sign * plain.mean - half_width, sign * plain.mean + half_width
        tail, trials = ndtr(-bound), self.wins + self.losses
        if self.own_failures <= self.other_failures and bdtrc(self.wins - 1, trials, 0.5) < tail:
            return _ABOVE_ZERO, math.inf
        if self.other_failures <= self.own_failures and bdtrc(self.losses - 1, trials, 0.5) < tail:
            return -math.inf, -_ABOVE_ZERO
        return -math.inf, math.inf


def _shuffled(*samples: np.ndarray) -> list[np.ndarray]:
    """In an order that is random, but depends on the scores alone: a table may have been sorted by them."""
    ordered = [np.sort(scores) for scores in samples]
    random = np.random.default_rng(zlib.crc32(np.nan_to_num(np.concatenate(ordered)).tobytes()))
    return [random.permutation(scores) for scores in ordered]


def weigh(candidate: np.ndarray, reference: np.ndarray, sign: int, paired: bool) -> Evidence:
    """NaN marks a failed run. For a sign test, unpaired runs are matched at random."""
    if not paired:
        candidate, reference = _shuffled(candidate, reference)
    ours, theirs = candidate[: len(reference)], reference[: len(candidate)]
    we_failed, they_failed = np.isnan(ours), np.isnan(theirs)
    finished = ~(we_failed | they_failed)
    matched = compare(theirs[finished], ours[finished]) if finished.any() else None
    wins, losses = ((matched.wins, matched.losses) if matched else (0, 0))[::sign]
    own, other = int((we_failed & ~they_failed).sum()), int((they_failed & ~we_failed).sum())
    if paired:
        return Evidence(matched, wins + other, losses + own, own, other)
    samples = [scores[~np.isnan(scores)] for scores in (reference, candidate)]
    plain = compare_unpaired(*samples) if all(map(len, samples)) else None
    # Shares of failed runs, over a common denominator. Equal shares favour neither arm.
    excess = len(samples[0]) * len(candidate) - len(samples[1]) * len(reference)
    return Evidence(plain, wins + other, losses + own, int(excess > 0), int(excess < 0))


def _overall(tasks: Sequence[Evidence]) -> Comparison | None:
    found = [task.comparison for task in tasks if task.comparison]
    return compare_overall(found) if len(found) == len(tasks) else None


class Contest:
    """One comparison, which has a pair of arms for each of its tasks.

    It estimates the gain between the arms at their best settings. The lower end holds the candidate's chosen
    setting against whichever of the reference's settings it beats least, and the upper end mirrors that. All
    of those tests must pass, so they need no correction (Berger 1982).
    """

    def __init__(
        self,
        scores: Mapping[str, np.ndarray],
        pairs: Sequence[tuple[str, str]],
        rivals: Mapping[str, Sequence[Rival]],
        looks: tuple[int, ...],
        sign: int,
        paired: bool,
    ) -> None:
        self._scores, self._pairs, self._rivals = scores, pairs, rivals
        self._looks, self.sign, self._paired = looks, sign, paired
        # A look asks for each of these many times.
        self._weigh, self.evidence, self._least = map(cache, (self._weigh, self.evidence, self._least))  # type: ignore
        self.seeds = min(len(scores[arm]) for pair in pairs for arm in pair)
        self.waits_for: dict[str, int] = {}  # by rival, the seeds that it needs

    def _weigh(self, candidate: str, reference: str, seeds: int) -> Evidence:
        return weigh(
            self._scores[candidate][:seeds], self._scores[reference][:seeds], self.sign, self._paired
        )

    def evidence(self, seeds: int) -> Evidence:
        """Of the chosen settings, over all the tasks. A seed wins or loses once, by its mean over them."""
        tasks = [self._weigh(*pair, seeds) for pair in self._pairs]
        if len(tasks) == 1:
            return tasks[0]
        sides = [[self._scores[arm][:seeds] for arm in side] for side in zip(*self._pairs, strict=True)]
        ours, theirs = (np.array(list(zip(*side, strict=False))).reshape(-1, len(tasks)).T for side in sides)
        together = weigh(ours.mean(0), theirs.mean(0), self.sign, self._paired)
        overall = _overall(tasks)
        apart = _overall([weigh(*task, self.sign, self._paired) for task in zip(ours, theirs, strict=True)])
        if overall and apart and together.comparison:
            overall = with_shared_luck(overall, apart, together.comparison)
        return together._replace(
            comparison=overall,
            own_failures=sum(task.own_failures for task in tasks),
            other_failures=sum(task.other_failures for task in tasks),
        )

    def _hurdles(
        self, own: str, other: str, bounds: Sequence[float], index: int
    ) -> Iterator[tuple[str, float, int | None]]:
        """Each rival of `other`, the least that `own` gains on it, and the seeds that it would run next."""

        def least(against: str, look: int) -> float:
            return self._weigh(own, against, self._looks[look]).gain(bounds[look], self.sign)[0]

        for name, doubt in self._rivals.get(other, ()):
            taken = sum(seeds <= len(self._scores[name]) for seeds in self._looks[: index + 1])
            ends = [least(other, index) - doubt, *(least(name, look) for look in range(taken))]
            if least(other, index) == _ABOVE_ZERO:  # with no size to take the doubt from, it must run
                ends[0] = -math.inf
            yield name, max(ends), self._looks[taken] if taken <= index else None

    def _least(self, side: int, index: int, level: float, hopeful: bool = False) -> float:
        """The least gain of the candidate (side 1), or of the reference (side -1).

        If `hopeful`, it is what that could rise to once every rival has run.
        """
        bounds, seeds = normal_bounds(self._looks, level), self._looks[index]
        overall = side * self.evidence(seeds).gain(bounds[index], self.sign)[::side][0]
        ends = []  # for each task: with the chosen settings alone, and with the rivals
        for pair in self._pairs:
            own, other = pair[::side]
            hurdles = self._hurdles(own, other, bounds, index)
            if known := [least for _, least, needs in hurdles if not (hopeful and needs)]:
                chosen = self._weigh(own, other, seeds).gain(bounds[index], self.sign)[0]
                ends.append((chosen, min(chosen, *known)))
        if len(self._pairs) == 1:
            return ends[0][1] if ends else overall
        return overall - sum(chosen - least for chosen, least in ends if least < chosen) / len(self._pairs)

    def gain(self, index: int, level: float) -> tuple[float, float]:
        """The interval at one look."""
        return self._least(1, index, level), -self._least(-1, index, level)

    def lies_in(self, low: float, high: float, index: int, level: float) -> bool:
        """Whether the interval does. If that hangs on rivals that have seeds to run, it waits for them."""
        floors = {side: floor for side, floor in ((1, low), (-1, -high)) if math.isfinite(floor)}
        failing = {side: floor for side, floor in floors.items() if self._least(side, index, level) <= floor}
        if all(self._least(side, index, level, hopeful=True) > floor for side, floor in failing.items()):
            bounds = normal_bounds(self._looks, level)
            for side in failing:
                for own, other in (pair[::side] for pair in self._pairs):
                    hurdles = [each for each in self._hurdles(own, other, bounds, index) if each[2]]
                    if hurdles:  # the highest first: if it is not cleared, the others need not run
                        name, _, seeds = min(hurdles, key=lambda hurdle: hurdle[1])
                        self.waits_for[name] = seeds or 0
        return not failing
