"""An interval that covers the choice of test examples as well as of seeds.

It is a bootstrap over both (after Sellam et al., "The MultiBERTs", 2022), with two corrections.
A few seeds, resampled, understate their own spread, so the seeds' error is drawn from Student's t.
And the noise of one seed on one example is already in the seeds' spread, so it is taken out of the
resampled examples' error, where it would count again.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import stdtr

from jaxgate.errors import InputError
from jaxgate.stats.paired import ALPHA, mean_interval

_RESAMPLES = 1_000


class _Classes:
    """Weighs the examples so that each class counts equally."""

    def __init__(self, labels: ArrayLike) -> None:
        _, self.index, self.sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)

    def split(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean of the classes' means, and how far each example pulls it."""
        class_means = np.bincount(self.index, values) / self.sizes
        mean = float(class_means.mean())
        # The only example of a class has no classmates to differ from, so it is held against them all.
        centres = np.where(self.sizes > 1, class_means, mean)
        weights = 1 / (len(self.sizes) * np.sqrt(self.sizes * np.maximum(self.sizes - 1, 1)))
        return mean, (values - centres[self.index]) * weights[self.index]


def _resampled_errors(pulls: np.ndarray, variance: float, seed: int) -> np.ndarray:
    """How far resampling the examples moves the mean, scaled to this variance."""
    if variance <= 0:
        return np.zeros(1)
    random = np.random.default_rng(seed)
    errors = np.empty(_RESAMPLES)
    for draw in range(_RESAMPLES):
        errors[draw] = pulls[random.integers(len(pulls), size=len(pulls))].sum()
    return (errors - errors.mean()) * math.sqrt(variance) / errors.std()


def _reach(example_errors: np.ndarray, standard_error: float, seeds: int, half_width: float) -> float:
    """The upper 2.5% point of the examples' error plus the seeds'. It is at least the seeds' alone."""

    def excess_tail(point: float) -> float:
        return float(stdtr(seeds - 1, (example_errors - point) / standard_error).mean()) - ALPHA / 2

    if excess_tail(half_width) <= 0:
        return half_width
    farthest = 2 * half_width + example_errors.max()
    return brentq(excess_tail, half_width, farthest, xtol=1e-9 * half_width)


def seeds_and_examples_interval(
    differences: Iterable[ArrayLike], classes: ArrayLike | None = None, seed: int = 0
) -> tuple[float, float] | None:
    """The 95% interval for a mean difference, over new seeds and a new test set of the same kind.

    >>> random = np.random.default_rng(0)
    >>> differences = 0.1 + random.normal(size=2000) + random.normal(size=(5, 2000))
    >>> low, high = seeds_and_examples_interval(differences)
    >>> low < 0.1 < high
    True

    Args:
      differences: for each seed, the candidate's score minus the reference's on each test example.
        One seed is held in memory at a time.
      classes: each example's class, if the metric is a mean over classes, as balanced accuracy is.
      seed: for the resampling.

    Returns:
      The interval's ends, or None with one seed, or with the same mean difference in every seed.

    Raises:
      InputError: if the seeds have different numbers of examples, or a difference is not finite.
    """
    weighing = None if classes is None else _Classes(classes)
    seed_means = []
    summed_pulls = np.zeros(1)
    summed_squares = 0.0
    for row in differences:
        values = np.asarray(row, float)
        weighing = weighing or _Classes(np.zeros(values.size))
        if not values.size or values.shape != weighing.index.shape or not np.isfinite(values).all():
            raise InputError("each seed needs one finite difference for each of the same test examples")
        seed_mean, pulls = weighing.split(values)
        seed_means.append(seed_mean)
        summed_pulls = summed_pulls + pulls
        summed_squares += float(pulls @ pulls)

    seeds = len(seed_means)
    if seeds < 2:
        return None
    mean, spread, half_width = mean_interval(seed_means)
    if spread is None or half_width is None:
        return None

    # The examples' own variance is the part that two different seeds have in common.
    shared_variance = (float(summed_pulls @ summed_pulls) - summed_squares) / (seeds * (seeds - 1))
    errors = _resampled_errors(summed_pulls, shared_variance, seed)
    standard_error = spread / math.sqrt(seeds)
    below = _reach(-errors, standard_error, seeds, half_width)
    above = _reach(errors, standard_error, seeds, half_width)
    return mean - below, mean + above
