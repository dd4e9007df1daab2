"""How strict each look must be, so that all the looks together keep one error rate.

By the share t of the planned seeds, the share t**2 of the error rate is spent (Kim and DeMets 1987).
With no true difference, the running sum of the differences is a Brownian motion in t. Each look's bound
is the one that the paths which have not yet stopped cross with just the probability that the look may
spend. The paths' density is carried from look to look by numerical integration.
"""

import math
from functools import lru_cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, roots_legendre, stdtrit

_LARGEST_BOUND = 12.0
_NODES_PER_DEVIATION = 2  # doubling this moves no bound by 1e-5


@lru_cache(maxsize=128)
def _legendre(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    return roots_legendre(nodes)


def _quadrature(limit: float, deviation: float) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights from -limit to limit, fine enough for a normal curve of this deviation."""
    needed = _NODES_PER_DEVIATION * 2 * limit / deviation
    points, weights = _legendre(16 * (math.ceil(needed / 16) + 1))  # in 16s, so that looks share them
    return limit * points, limit * weights


def _limit_that_spends(chance: float, sums: np.ndarray, masses: np.ndarray, step: float) -> float:
    """The limit that the running sum passes, on either side, with this chance after one more step."""

    def overspent(limit: float) -> float:
        return 2 * float(masses @ ndtr((sums - limit) / step)) - chance

    return brentq(overspent, 0, _LARGEST_BOUND)


@lru_cache(maxsize=1024)
def normal_bounds(looks: tuple[int, ...], level: float) -> tuple[float, ...]:
    """The bound at each look, such that a normal statistic crosses any, on either side, with chance `level`.

    >>> [round(bound, 3) for bound in normal_bounds((10, 20), 0.05)]
    [2.498, 2.018]
    """
    shares = np.array(looks) / looks[-1]
    to_spend = np.diff(level * shares**2, prepend=0)
    steps = np.sqrt(np.diff(shares, prepend=0))  # the deviation of the sum's move to each look

    sums, masses = np.zeros(1), np.ones(1)  # where the paths that have not stopped are, and their chances
    bounds = []
    for index, step in enumerate(steps):
        limit = _limit_that_spends(to_spend[index], sums, masses, step)
        bounds.append(limit / math.sqrt(shares[index]))

        finest_step = steps[index : index + 2].min()
        new_sums, weights = _quadrature(limit, finest_step)
        moves = (new_sums[:, None] - sums) / step
        density = np.exp(-0.5 * moves**2) @ masses / (step * math.sqrt(2 * math.pi))
        sums, masses = new_sums, weights * density
    return tuple(bounds)


@lru_cache(maxsize=4096)
def t_bound(normal_bound: float, freedom: float) -> float:
    """The quantile of Student's t that has the same tail as a normal bound."""
    return -float(stdtrit(freedom, ndtr(-normal_bound)))
