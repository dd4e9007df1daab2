"""What the stopping rule says about one comparison."""

from dataclasses import dataclass

from jaxgate.stats.paired import Comparison, Word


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
    direction. With several looks, the intervals allow for all the looks and comparisons. With one look,
    the interval is the plain 95% one, and the verdict comes from the corrected p-values.

    Attributes:
      word: "better", "worse", "equivalent" or "inconclusive".
      seeds: the pairs that were judged. Before the first look, the pairs that there are.
      mean: the mean difference, or None with no finite score. At an early stop it is biased away from 0.
      low: the interval's lower end, or None where there is no interval.
      high: its upper end.
      within_margin: whether the difference is shown to lie within the margin. A real one can.
      finished: whether the rule asks for no more seeds: it is settled, or the last look is taken.
      note: why there is no interval, or which look it waits for; otherwise "".
      intervals: one for each look taken.
      comparison: the plain paired t test on the same seeds, or None with no finite score.
      p_holm: with one look, the corrected p-value for a difference.
      equivalence_p_holm: with one look, the corrected p-value for lying within the margin.
      seeds_needed: where it ended inconclusive, the size of a new study that would probably settle it.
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

    @property
    def settled(self) -> bool:
        """Whether it has a verdict other than "inconclusive"."""
        return self.word != "inconclusive"
