"""The stopping rule: look at planned numbers of seeds, and stop each comparison once it is settled."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral, Real
from typing import Literal, Self

import numpy as np

from jaxgate.errors import InputError, suggestion
from jaxgate.stats.bounds import normal_bounds
from jaxgate.stats.evidence import Contest, Rival
from jaxgate.stats.paired import ALPHA, Comparison, Word, holm, seeds_to_settle

MAX_SEEDS = 100_000
MAX_LOOKS = 1_000
_LARGEST = 1e150  # the square of anything much larger overflows
Direction = Literal["maximize", "minimize"]
Scores = Sequence[float | None] | np.ndarray
Pair = tuple[str, str]


@dataclass(frozen=True)
class LookInterval:
    """Candidate minus reference at one look.

    Attributes:
      seeds: the number of pairs at the look.
      mean: the mean difference, or None if no score was finite.
      low: the interval's lower end, or None if nothing estimated the variation.
      high: its upper end.
    """

    seeds: int
    mean: float | None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Outcome:
    """A comparison at the look that settled it, or else at the last look that its scores reach.

    `mean`, `low` and `high` are candidate minus reference in the metric's own units, whatever the
    direction. The interval allows for the looks, the other comparisons and any rivals, and gives the verdict.

    Attributes:
      word: "better", "worse", "equivalent" or "inconclusive".
      seeds: the seeds that were judged. Before the first look, the seeds that there are.
      mean: the mean difference over the runs that finished, or None. An early stop biases it away from 0.
      low: the interval's lower end, or None where there is no interval.
      high: its upper end.
      within_margin: whether the difference is shown to lie within the margin. A real one can.
      finished: whether the rule asks for no more seeds: it is settled, or the last look is taken.
      note: why there is no interval, or what it waits for; otherwise "".
      intervals: one for each look taken.
      comparison: the plain t test on the runs that finished, or None where there are none.
      p_holm: with one look and no rivals, the corrected p-value for a difference.
      equivalence_p_holm: likewise, the corrected p-value for lying within the margin.
      seeds_needed: where it ended inconclusive, the size of a new study with an 80% chance to settle it.
      wins: the seeds in which the candidate did better. A failed run loses to one that finished.
      losses: the seeds in which it did worse.
      level: the interval's chance of missing the truth, over all the looks.
      waits_for: the rivals that must run before the look can be taken, each with the seeds that it needs.
    """

    word: Word
    seeds: int
    mean: float | None
    low: float | None = None
    high: float | None = None
    within_margin: bool = False
    finished: bool = False
    note: str = ""
    intervals: tuple[LookInterval, ...] = ()
    comparison: Comparison | None = None
    p_holm: float | None = None
    equivalence_p_holm: float | None = None
    seeds_needed: int | None = None
    wins: int = 0
    losses: int = 0
    level: float | None = None
    waits_for: tuple[tuple[str, int], ...] = ()

    @property
    def settled(self) -> bool:
        """Whether it has a verdict other than "inconclusive"."""
        return self.word != "inconclusive"


class StoppingRule:
    """Judges scores at planned looks, with at most a 5% chance of any false "better" or "worse".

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
      max_seeds: the seeds at the last look, up to 100,000 and 1,000 looks. None means one look.
      margin: the largest difference that does not matter, in the metric's own units. With None, nothing is
        equivalent.
      direction: "maximize" if a higher score is better, or "minimize".
      paired: False takes Welch's test in place of the paired one.
      uneven: with one look, judges arms that have fewer scores than `seeds`, and does not wait for more.
      step_down: a comparison that is shown passes its level on to the others (Maurer and Bretz 2013), and
        equivalence takes two one-sided tests. False needs more seeds, but all its intervals hold at once.

    Attributes:
      looks: the numbers of seeds after which the rule judges.

    Raises:
      InputError: if an argument is out of range.
    """

    def __init__(
        self,
        seeds: int,
        max_seeds: int | None = None,
        margin: float | None = 0.005,
        direction: Direction = "maximize",
        *,
        paired: bool = True,
        uneven: bool = False,
        step_down: bool = True,
    ) -> None:
        self.seeds = _seed_count("seeds", seeds)
        self.max_seeds = None if max_seeds is None else _seed_count("max_seeds", max_seeds)
        last_look = self.max_seeds or self.seeds
        if last_look < self.seeds:
            raise InputError(f"max_seeds ({max_seeds}) must be at least seeds ({seeds})")
        if margin is not None and (not is_finite_number(margin) or margin <= 0):
            raise InputError(f"margin must be a finite number above 0; got {margin!r}")
        if direction not in ("maximize", "minimize"):
            raise InputError(f"direction must be 'maximize' or 'minimize'; got {direction!r}")
        self.looks: tuple[int, ...] = _checked_looks([*range(self.seeds, last_look, self.seeds), last_look])
        self.margin: float | None = margin and float(margin)
        self.direction: Direction = direction
        self.paired = paired
        self.uneven = uneven and len(self.looks) == 1
        self.step_down = step_down

    @classmethod
    def from_looks(
        cls,
        looks: Sequence[int],
        margin: float | None = 0.005,
        direction: Direction = "maximize",
        **options: bool,
    ) -> Self:
        """A rule with any spacing of looks, which are the rising numbers of seeds after which it judges."""
        checked = _checked_looks(looks)
        rule = cls(checked[0], margin=margin, direction=direction, **options)
        rule.looks, rule.uneven = checked, rule.uneven and len(checked) == 1
        rule.max_seeds = checked[-1] if len(checked) > 1 else None
        return rule

    def __repr__(self) -> str:
        return f"StoppingRule.from_looks({self.looks}, margin={self.margin}, direction={self.direction!r})"

    def bounds(self, comparisons: int = 1) -> tuple[float, ...]:
        """For each look, how many known standard errors from 0 a mean must be, with so many comparisons."""
        if not isinstance(comparisons, Integral) or comparisons < 1:
            raise InputError(f"comparisons must be a whole number, 1 or more; got {comparisons!r}")
        return normal_bounds(self.looks, ALPHA / comparisons)

    @property
    def equivalence_level(self) -> float:
        """The two-sided level that tests the margin. Only one of its ends can be the wrong one."""
        return 2 * ALPHA if self.step_down else ALPHA

    def judge(
        self,
        scores_by_arm: Mapping[str, Scores],
        pairs: Iterable[Pair | list[Pair]],
        rivals: Mapping[str, Sequence[Rival]] | None = None,
    ) -> list[Outcome]:
        """Replays the looks on the scores so far.

        Args:
          scores_by_arm: each arm's scores, in one order of seeds. An arm that has stopped has fewer, and
            one that has not begun has none. A score that is NaN, infinite or None is a failed run.
          pairs: every comparison of the study, settled or not, each as (candidate, reference). A list of
            such pairs, one for each task, asks for their overall difference.
          rivals: by arm, the settings that tuning could not rule out. Their scores are in `scores_by_arm`.

        Returns:
          One outcome for each comparison, in the same order.

        Raises:
          InputError: if a pair names an unknown arm, or a score is not a number.
        """
        scores = {arm: _as_array(arm, values)[: self.looks[-1]] for arm, values in scores_by_arm.items()}
        sign = 1 if self.direction == "maximize" else -1
        contests = [
            Contest(scores, _checked_pairs(entry, scores), rivals or {}, self.looks, sign, self.paired)
            for entry in pairs
        ]
        outcomes = {contest: self._before_the_first_look(contest) for contest in contests}
        for index in range(len(self.looks)):
            ready = [
                contest
                for contest, outcome in outcomes.items()
                if not outcome.finished and not outcome.waits_for and self._reaches(contest, index)
            ]
            if not ready:
                break
            outcomes |= self._take_look(index, ready, outcomes)
        judged = list(outcomes.values())
        return (
            self._with_p_values(judged)
            if len(self.looks) == 1 and not any((rivals or {}).values())
            else judged
        )

    def _reaches(self, contest: Contest, index: int) -> bool:
        return contest.seeds >= (1 if self.uneven else self.looks[index])

    def _before_the_first_look(self, contest: Contest) -> Outcome:
        plain = contest.evidence(contest.seeds).comparison if not self._reaches(contest, 0) else None
        note = f"it has {contest.seeds} of the {self.looks[0]} seeds for its first look"
        return Outcome(
            "inconclusive", contest.seeds, plain.mean if plain else None, note=note, comparison=plain
        )

    def _levels(
        self, ready: list[Contest], total: float, family: int, shows: Callable[[Contest, float], bool]
    ) -> tuple[dict[Contest, float], float]:
        """The level at which each comparison shows a claim, and the level at which the others fail to."""
        shown: dict[Contest, float] = {}
        while True:
            level = total / (family - len(shown))
            newly = {contest: level for contest in ready if contest not in shown and shows(contest, level)}
            shown |= newly
            if not newly or not self.step_down or len(shown) == len(ready):
                return shown, level

    def _take_look(
        self, index: int, ready: list[Contest], before: dict[Contest, Outcome]
    ) -> dict[Contest, Outcome]:
        margin, passed_on = self.margin, list(before.values()) if self.step_down else []
        differing, last_level = self._levels(
            ready,
            ALPHA,
            len(before) - sum(outcome.word in ("better", "worse") for outcome in passed_on),
            lambda contest, level: (
                contest.lies_in(0, math.inf, index, level) or contest.lies_in(-math.inf, 0, index, level)
            ),
        )
        within, _ = self._levels(
            ready,
            self.equivalence_level,
            len(before) - sum(outcome.within_margin for outcome in passed_on),
            lambda contest, level: margin is not None and contest.lies_in(-margin, margin, index, level),
        )
        return {
            contest: self._outcome(
                contest,
                index,
                differing.get(contest, last_level),
                contest in within,
                before[contest],
                len(before),
            )
            for contest in ready
        }

    def _outcome(
        self, contest: Contest, index: int, level: float, within: bool, before: Outcome, family: int
    ) -> Outcome:
        seeds = self.looks[index]
        if contest.waits_for:
            note = "it waits for the settings that tuning left in doubt"
            return replace(before, note=note, waits_for=tuple(contest.waits_for.items()))
        evidence, (least, most) = contest.evidence(seeds), contest.gain(index, level)
        word: Word = (
            "better" if least > 0 else "worse" if most < 0 else "equivalent" if within else "inconclusive"
        )
        if within and self.margin:  # the one-sided tests have ruled out whatever lies past it
            inside = math.nextafter(self.margin, 0)
            least, most = max(least, -inside), min(most, inside)
        low = high = None
        if math.isfinite(least) and math.isfinite(most):
            low, high = sorted((contest.sign * least, contest.sign * most))
        plain, is_last = evidence.comparison, seeds == self.looks[-1]
        mean, note, needed = plain.mean if plain else None, evidence.note, None
        if word == "inconclusive" and not is_last:
            note = note or f"the next look is at {self.looks[index + 1]} seeds"
        elif word == "inconclusive" and plain and not note:
            needed = seeds_to_settle(plain, self.margin or 0, family)
        seeds = min(seeds, contest.seeds)
        return Outcome(
            word,
            seeds,
            mean,
            low,
            high,
            within,
            is_last or word != "inconclusive",
            note,
            intervals=(*before.intervals, LookInterval(seeds, mean, low, high)),
            comparison=plain,
            seeds_needed=needed,
            wins=evidence.wins,
            losses=evidence.losses,
            level=level,
        )

    def _with_p_values(self, outcomes: list[Outcome]) -> list[Outcome]:
        tested = [outcome.comparison if outcome.low is not None else None for outcome in outcomes]
        different = holm([plain.p_value if plain else None for plain in tested])
        margin = self.margin
        equivalent = holm([plain.equivalence_p(margin) if plain and margin else None for plain in tested])
        return [
            replace(outcome, p_holm=p_different, equivalence_p_holm=p_equivalent)
            for outcome, p_different, p_equivalent in zip(outcomes, different, equivalent, strict=True)
        ]


def is_finite_number(value: object) -> bool:
    """Checks an argument or a score."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _as_array(arm: str, scores: Scores) -> np.ndarray:
    """A copy in float64, with NaN for every score that is not finite."""
    problem = f"the scores of {arm!r} must be a list with one number for each seed"
    try:
        values = np.array(scores, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(problem) from error
    if values.ndim != 1:
        raise InputError(problem)
    values[np.isinf(values)] = np.nan
    return values.clip(-_LARGEST, _LARGEST)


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


def _checked_pairs(entry: Pair | list[Pair], scores: Mapping[str, np.ndarray]) -> list[Pair]:
    pairs: list = list(entry) if entry and isinstance(entry[0], tuple) else [entry]
    for pair in pairs:
        if isinstance(pair, str) or len(pair) != 2 or pair[0] == pair[1]:
            raise InputError(f"a pair is two different arms, as (candidate, reference); got {pair!r}")
        for arm in pair:
            if arm not in scores:
                raise InputError(f"there are no scores for {arm!r}. {suggestion(str(arm), map(str, scores))}")
    return pairs


def counted_scores(
    scores_by_arm: Mapping[str, Scores], looks: Sequence[int], direction: Direction
) -> dict[str, np.ndarray]:
    """Puts the worst score seen by its look in place of each failed run, for a pessimistic analysis of yours.

    No verdict uses such stand-ins.

    >>> scores = {"a": [0.9, None, 0.1], "b": [0.7, 0.8, 0.9]}
    >>> counted_scores(scores, looks=(2, 3), direction="maximize")["a"].tolist()
    [0.9, 0.7, 0.1]
    """
    counted = {arm: _as_array(arm, scores)[: looks[-1]] for arm, scores in scores_by_arm.items()}
    worse_of = np.fmin if direction == "maximize" else np.fmax  # both pass over NaN
    for look in looks:
        seen = [scores[:look] for scores in counted.values()]
        worst = worse_of.reduce(np.concatenate([[np.nan], *seen]))
        for scores in seen:
            scores[np.isnan(scores)] = worst
    return counted
