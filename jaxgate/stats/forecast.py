"""How many seeds a study will probably take, before it has run any."""

import math
from dataclasses import dataclass

import numpy as np

from jaxgate.errors import InputError
from jaxgate.stats.bounds import normal_bounds, t_bound
from jaxgate.stats.paired import Comparison, seeds_to_settle
from jaxgate.stats.stopping import StoppingRule, is_finite_number

_SIMULATIONS = 4_000


@dataclass(frozen=True)
class Forecast:
    """What to expect of one comparison. A study runs until the slowest of its comparisons ends.

    Attributes:
      seeds: the median number of seeds that each of its arms takes.
      mean_seeds: the mean number.
      most_seeds: a number that 9 in 10 comparisons stay within.
      chance_settled: the chance that it ends with a verdict other than "inconclusive".
      seeds_needed: the seeds for an 80% chance of a verdict at a single look, whatever the rule allows,
        or None if that is over 10,000. It is a floor for `max_seeds`.
    """

    seeds: int
    mean_seeds: float
    most_seeds: int
    chance_settled: float
    seeds_needed: int | None


def _settles(
    rule: StoppingRule, comparisons: int, index: int, means: np.ndarray, squares: np.ndarray
) -> np.ndarray:
    """Which simulated comparisons have a verdict at one look."""
    seeds = rule.looks[index]
    if seeds == 1:
        return np.zeros(len(means), bool)
    standard_errors = np.sqrt(squares / (seeds - 1) / seeds)
    for_a_difference = t_bound(rule.bounds(comparisons)[index], seeds - 1)
    for_equivalence = t_bound(
        normal_bounds(rule.looks, rule.equivalence_level / comparisons)[index], seeds - 1
    )
    differs = np.abs(means) > for_a_difference * standard_errors
    is_equivalent = np.abs(means) + for_equivalence * standard_errors < (rule.margin or 0)
    return differs | is_equivalent


def forecast_seeds(
    rule: StoppingRule, spread: float, comparisons: int = 1, difference: float = 0.0
) -> Forecast:
    """Simulates the rule on normal scores, with a fixed seed and no help from pairing.

    >>> rule = StoppingRule(seeds=6, max_seeds=30, margin=0.002)
    >>> forecast = forecast_seeds(rule, spread=0.0013, comparisons=3)
    >>> forecast.seeds, round(forecast.chance_settled, 1)
    (18, 1.0)

    Args:
      rule: the study's looks and margin.
      spread: the standard deviation of one arm's scores between seeds.
      comparisons: the number of comparisons in the study.
      difference: the true difference between the two arms.

    Returns:
      The seeds that one comparison takes, and the chance that it settles.

    Raises:
      InputError: if an argument is out of range.
    """
    if not is_finite_number(spread) or spread <= 0:
        raise InputError(f"spread must be a finite number above 0; got {spread!r}")
    if not is_finite_number(difference):
        raise InputError(f"difference must be a finite number; got {difference!r}")
    rule.bounds(comparisons)  # checks the count
    deviation = math.sqrt(2) * spread  # of the difference between two independent arms
    random = np.random.default_rng(0)

    means = np.zeros(_SIMULATIONS)
    squares = np.zeros(_SIMULATIONS)  # the sum of squared distances from the mean
    settled = np.zeros(_SIMULATIONS, bool)
    taken = np.zeros(_SIMULATIONS, int)
    before = 0
    for index, look in enumerate(rule.looks):
        # A round of seeds matters only through its mean and its squares, so those are drawn directly.
        added = look - before
        round_means = random.normal(difference, deviation / math.sqrt(added), _SIMULATIONS)
        round_squares = 2 * deviation**2 * random.standard_gamma((added - 1) / 2, _SIMULATIONS)
        squares += round_squares + (round_means - means) ** 2 * before * added / look
        means += (round_means - means) * added / look

        taken[~settled] = look
        settled |= _settles(rule, comparisons, index, means, squares)
        before = look

    median, ninth_decile = np.quantile(taken, [0.5, 0.9], method="higher")
    assumed = Comparison(seeds=1, mean=difference, wins=0, losses=0, spread=deviation)
    return Forecast(
        seeds=int(median),
        mean_seeds=float(taken.mean()),
        most_seeds=int(ninth_decile),
        chance_settled=float(settled.mean()),
        seeds_needed=seeds_to_settle(assumed, rule.margin or 0, comparisons),
    )
