"""Tells variation between seeds from the rounding of floating-point numbers.

Scores often pass through Python floats, JSON or a CSV file, which lose their dtype. So the precision
that they were computed in is read from the values themselves.
"""

import numpy as np

_FLOAT32_ERROR = float(np.finfo(np.float32).eps)
_FLOAT64_ERROR = 64 * float(np.finfo(np.float64).eps)  # room for sums, and for a spreadsheet's 15 digits
_FLOAT32_LARGEST = float(np.finfo(np.float32).max)
_FLOAT32_WHOLE_NUMBERS = 2**24  # float32 holds every whole number up to here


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


def difference_is_constant(baseline: np.ndarray, candidate: np.ndarray) -> bool:
    """Whether rounding alone explains how the paired difference changes from seed to seed.

    Args:
      baseline: one finite score for each seed, as float64.
      candidate: the same seeds' scores in the other arm.

    Returns:
      True if one difference lies within rounding error of every seed's.
    """
    differences = candidate - baseline
    half_range = (differences.max() - differences.min()) / 2
    largest_possible_error = _FLOAT32_ERROR * (np.abs(baseline).max() + np.abs(candidate).max())
    if half_range > largest_possible_error:  # the usual case, which needs no look at each score
        return False
    return bool(half_range <= _rounding_error(baseline) + _rounding_error(candidate))
