"""The stopping rule: look at planned numbers of seeds, and stop each comparison once it is settled."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Integral
from typing import Self

import numpy as np

from jaxgate.errors import InputError, suggestion
from jaxgate.stats import paired
from jaxgate.stats.bounds import normal_bounds, t_bound
from jaxgate.stats.outcome import LookInterval, Outcome
from jaxgate.stats.paired import ALPHA, MAX_SEEDS, Comparison, Word, compare, seeds_to_settle
from jaxgate.stats.scores import Direction, Scores, counted_scores, finite_prefix, is_finite_number

MAX_LOOKS = 1_000

_NO_FINITE_SCORE = "no score is finite, so there is no interval"
_HAS_STAND_INS = "a score is not finite, so the arms cannot be called equivalent"
_NO_EVIDENCE = Comparison(seeds=0, mean=0.0, wins=0, losses=0)  # holds a place in Holm's family


class StoppingRule:
    """Judges paired scores at planned looks, with at most a 5% chance of any false "better" or "worse".

    The m comparisons each get the level 0.05 / m, which is spent over the looks (repeated confidence
    intervals; Jennison and Turnbull 1989). A comparison is settled at the first look where its interval
    excludes 0 or lies within the margin. With one look, the verdicts are those of `judge`.

    >>> rule = StoppingRule(seeds=4, max_seeds=10, margin=0.002)
    >>> rule.looks
    (4, 8, 10)
    >>> scores = {"bn": [0.910, 0.914, 0.908, 0.911], "iebn": [0.931, 0.933, 0.930, 0.931]}
    >>> (outcome,) = rule.judge(scores, [("iebn", "bn")])
    >>> outcome.word, outcome.seeds, round(outcome.low, 3), round(outcome.high, 3)
    ('better', 4, 0.016, 0.025)

    Args:
      seeds: the seeds from one look to the next.
      max_seeds: the seeds at the last look, up to 10,000 and 1,000 looks. None means one look.
      margin: the largest difference that does not matter, in the metric's own units.
      direction: "maximize" if a higher score is better, or "minimize".

    Attributes:
      looks: the numbers of seeds after which the rule judges.

    Raises:
      InputError: if an argument is out of range.
    """

    def __init__(
        self,
        seeds: int,
        max_seeds: int | None = None,
        margin: float = 0.005,
        direction: Direction = "maximize",
    ) -> None:
        self.seeds = _seed_count("seeds", seeds)
        self.max_seeds = None if max_seeds is None else _seed_count("max_seeds", max_seeds)
        last_look = self.max_seeds or self.seeds
        if last_look < self.seeds:
            raise InputError(f"max_seeds ({max_seeds}) must be at least seeds ({seeds})")
        if not is_finite_number(margin) or margin <= 0:
            raise InputError(f"margin must be a finite number above 0; got {margin!r}")
        if direction not in ("maximize", "minimize"):
            raise InputError(f"direction must be 'maximize' or 'minimize'; got {direction!r}")
        self.looks: tuple[int, ...] = _checked_looks([*range(self.seeds, last_look, self.seeds), last_look])
        self.margin: float = float(margin)
        self.direction: Direction = direction

    @classmethod
    def from_looks(
        cls, looks: Sequence[int], margin: float = 0.005, direction: Direction = "maximize"
    ) -> Self:
        """A rule with any spacing of looks, such as a stored protocol's.

        Args:
          looks: the rising numbers of seeds after which it judges.
          margin: the largest difference that does not matter.
          direction: "maximize" or "minimize".

        Returns:
          The rule.
        """
        checked = _checked_looks(looks)
        rule = cls(checked[0], margin=margin, direction=direction)
        rule.looks = checked
        rule.max_seeds = checked[-1] if len(checked) > 1 else None
        return rule

    def __repr__(self) -> str:
        return f"StoppingRule.from_looks({self.looks}, margin={self.margin}, direction={self.direction!r})"

    def bounds(self, comparisons: int = 1) -> tuple[float, ...]:
        """The normal bound at each look.

        Args:
          comparisons: the number of comparisons that share the 5%.

        Returns:
          For each look, how many standard errors from 0 a mean must be, were its spread known.
        """
        if not isinstance(comparisons, Integral) or comparisons < 1:
            raise InputError(f"comparisons must be a whole number, 1 or more; got {comparisons!r}")
        return normal_bounds(self.looks, ALPHA / comparisons)

    def judge(self, scores_by_arm: Mapping[str, Scores], pairs: Iterable[tuple[str, str]]) -> list[Outcome]:
        """Replays the looks on the scores so far.

        Args:
          scores_by_arm: each arm's scores, in one order of seeds. An arm that has stopped has fewer, and
            one that has not begun has none. Scores past the last look are not used. One that is NaN,
            infinite or None counts as the worst seen: see `counted_scores`. Its pairs are never equivalent.
          pairs: every comparison of the study, settled or not, each as (candidate, reference).

        Returns:
          One outcome for each pair, in the same order.

        Raises:
          InputError: if a pair names an unknown arm, or a score is not a number.
        """
        counted = counted_scores(scores_by_arm, self.looks, self.direction)
        pairs = list(pairs)
        paired_scores = [_scores_of_pair(counted, pair) for pair in pairs]
        sound_seeds = [min(finite_prefix(scores_by_arm[arm]) for arm in pair) for pair in pairs]
        if len(self.looks) == 1:
            return self._judge_once(paired_scores, sound_seeds)
        return [
            self._replay(scores, sound, family=len(pairs))
            for scores, sound in zip(paired_scores, sound_seeds, strict=True)
        ]

    def _judge_once(self, paired_scores: list[np.ndarray], sound_seeds: list[int]) -> list[Outcome]:
        """One look: paired t tests with Holm's correction."""
        (look,) = self.looks
        comparisons = [_compare(scores) if len(scores) == look else None for scores in paired_scores]
        verdicts = paired.judge([comparison or _NO_EVIDENCE for comparison in comparisons], self.margin)

        outcomes = []
        for scores, sound, comparison, verdict in zip(
            paired_scores, sound_seeds, comparisons, verdicts, strict=True
        ):
            if len(scores) < look:
                outcomes.append(self._before_the_first_look(scores))
                continue
            if comparison is None:
                outcomes.append(replace(_without_scores(look, earlier=()), finished=True))
                continue
            differs = verdict.word in ("better", "worse")
            p_equivalent = verdict.equivalence_p_holm
            outcome = Outcome(
                word=self._word_for_a_difference(comparison.mean) if differs else verdict.word,
                seeds=look,
                mean=comparison.mean,
                low=comparison.low,
                high=comparison.high,
                within_margin=p_equivalent is not None and p_equivalent < ALPHA,
                finished=True,
                note=comparison.note,
                intervals=(LookInterval(look, comparison.mean, comparison.low, comparison.high),),
                comparison=comparison,
                p_holm=verdict.p_holm,
                equivalence_p_holm=p_equivalent,
                seeds_needed=verdict.seeds_needed,
            )
            outcomes.append(_unless_stand_ins(outcome, sound))
        return outcomes

    def _replay(self, scores: np.ndarray, sound_seeds: int, family: int) -> Outcome:
        """Several looks: takes each in turn, until one settles the comparison or the scores run out."""
        if len(scores) < self.looks[0]:
            return self._before_the_first_look(scores)
        outcome = Outcome("inconclusive", seeds=0, mean=None)
        for look, bound in zip(self.looks, self.bounds(family), strict=True):
            if look > len(scores):
                return replace(outcome, note=outcome.note or f"the next look is at {look} seeds")
            outcome = self._take_look(scores[:look], bound, earlier=outcome.intervals)
            outcome = _unless_stand_ins(outcome, sound_seeds)
            if outcome.settled:
                return replace(outcome, finished=True)
        needed = seeds_to_settle(outcome.comparison or _NO_EVIDENCE, self.margin, family)
        return replace(outcome, finished=True, seeds_needed=needed)

    def _take_look(self, scores: np.ndarray, bound: float, earlier: tuple[LookInterval, ...]) -> Outcome:
        seeds = len(scores)
        comparison = _compare(scores)
        if comparison is None:
            return _without_scores(seeds, earlier)

        word: Word = "inconclusive"
        mean, low, high, within_margin = comparison.mean, None, None, False
        if comparison.spread:
            half_width = t_bound(bound, seeds) * comparison.spread / math.sqrt(seeds)
            low, high = mean - half_width, mean + half_width
            within_margin = -self.margin < low and high < self.margin
            if low > 0 or high < 0:
                word = self._word_for_a_difference(mean)
            elif within_margin:
                word = "equivalent"
        intervals = (*earlier, LookInterval(seeds, mean, low, high))
        outcome = Outcome(word, seeds, mean, low, high, within_margin)
        return replace(outcome, note=comparison.note, intervals=intervals, comparison=comparison)

    def _before_the_first_look(self, scores: np.ndarray) -> Outcome:
        comparison = _compare(scores)
        mean = comparison.mean if comparison else None
        note = f"it has {len(scores)} of the {self.looks[0]} seeds for its first look"
        return Outcome("inconclusive", len(scores), mean, note=note, comparison=comparison)

    def _word_for_a_difference(self, mean: float) -> Word:
        improves = mean > 0 if self.direction == "maximize" else mean < 0
        return "better" if improves else "worse"


def _seed_count(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= value <= MAX_SEEDS:
        raise InputError(f"{name} must be a whole number from 1 to {MAX_SEEDS:,}; got {value!r}")
    return int(value)


def _checked_looks(looks: Sequence[int]) -> tuple[int, ...]:
    checked = tuple(_seed_count("each look", look) for look in looks)
    if not checked or any(later <= earlier for earlier, later in pairwise(checked)):
        raise InputError(f"looks must be one or more rising numbers of seeds; got {list(checked)}")
    if len(checked) > MAX_LOOKS:
        raise InputError(
            f"that makes {len(checked):,} looks, and the limit is {MAX_LOOKS:,}: "
            "raise seeds, or lower max_seeds"
        )
    return checked


def _scores_of_pair(counted: Mapping[str, np.ndarray], pair: tuple[str, str]) -> np.ndarray:
    """A row for each seed that both arms have: the candidate's score, then the reference's."""
    if isinstance(pair, str) or len(pair) != 2 or pair[0] == pair[1]:
        raise InputError(f"a pair is two different arms, as (candidate, reference); got {pair!r}")
    for arm in pair:
        if arm not in counted:
            raise InputError(f"there are no scores for {arm!r}. {suggestion(str(arm), map(str, counted))}")
    shared = min(len(counted[arm]) for arm in pair)
    return np.column_stack([counted[arm][:shared] for arm in pair])


def _compare(scores: np.ndarray) -> Comparison | None:
    if not len(scores) or np.isnan(scores).any():
        return None
    candidate, reference = scores.T
    return compare(reference, candidate)


def _unless_stand_ins(outcome: Outcome, sound_seeds: int) -> Outcome:
    """The worst score seen may be an ordinary one, and an arm that fails must not pass for its equal."""
    if outcome.seeds <= sound_seeds or not outcome.within_margin:
        return outcome
    if outcome.word != "equivalent":
        return replace(outcome, within_margin=False)
    return replace(outcome, word="inconclusive", within_margin=False, note=_HAS_STAND_INS)


def _without_scores(seeds: int, earlier: tuple[LookInterval, ...]) -> Outcome:
    intervals = (*earlier, LookInterval(seeds, mean=None))
    return Outcome("inconclusive", seeds, mean=None, note=_NO_FINITE_SCORE, intervals=intervals)
