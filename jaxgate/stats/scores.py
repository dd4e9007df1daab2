"""Turns each arm's raw scores into the numbers that are compared."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Literal

import numpy as np

from jaxgate.errors import InputError

Direction = Literal["maximize", "minimize"]
Scores = Sequence[float | None] | np.ndarray

_LARGEST = 1e150  # the square of anything much larger overflows


def is_finite_number(value: object) -> bool:
    """Checks an argument or a score.

    Args:
      value: anything.

    Returns:
      True for a Python or NumPy number that is finite. A bool is not a number.
    """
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


def finite_prefix(scores: Scores) -> int:
    """How many scores come before the first that is NaN, infinite or None."""
    not_finite = np.flatnonzero(~np.isfinite(np.array(scores, float)))
    return int(not_finite[0]) if not_finite.size else len(scores)


def counted_scores(
    scores_by_arm: Mapping[str, Scores], looks: Sequence[int], direction: Direction
) -> dict[str, np.ndarray]:
    """Replaces each score that is NaN, infinite or None with the worst finite one seen.

    Leaving such a score out would reward an arm for being unstable. "Seen" means in any arm, up to the
    look that contains the score, so later seeds never change what an earlier look judged. Where nothing
    finite has been seen by then, the first look that sees something gives the value.

    >>> scores = {"a": [0.9, None, 0.1], "b": [0.7, 0.8, 0.9]}
    >>> counted_scores(scores, looks=(2, 3), direction="maximize")["a"].tolist()
    [0.9, 0.7, 0.1]

    Args:
      scores_by_arm: each arm's scores, in the order of the seeds. Their lengths may differ.
      looks: the numbers of seeds after which the study judges.
      direction: "maximize" or "minimize".

    Returns:
      Each arm's scores up to the last look, limited to +-1e150. They hold NaN only if none is finite.
    """
    counted = {arm: _as_array(arm, scores)[: looks[-1]] for arm, scores in scores_by_arm.items()}
    if not any(np.isnan(scores).any() for scores in counted.values()):
        return counted

    worse_of = np.fmin if direction == "maximize" else np.fmax  # both pass over NaN
    worst_by_seed = np.full(looks[-1], np.nan)
    for scores in counted.values():
        worst_by_seed[: len(scores)] = worse_of(worst_by_seed[: len(scores)], scores)
    worst_so_far = worse_of.accumulate(worst_by_seed)

    for look in looks:
        for scores in counted.values():
            seen = scores[:look]
            seen[np.isnan(seen)] = worst_so_far[look - 1]
    return counted
