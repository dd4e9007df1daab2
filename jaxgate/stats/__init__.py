"""Paired comparisons, verdicts and the stopping rule. Needs NumPy and SciPy only."""

from jaxgate.stats.evidence import Rival
from jaxgate.stats.examples import seeds_and_examples_interval
from jaxgate.stats.forecast import Forecast, forecast_seeds
from jaxgate.stats.paired import Comparison, Verdict, compare, holm, judge, mean_interval
from jaxgate.stats.stopping import LookInterval, Outcome, StoppingRule, counted_scores

__all__ = [
    "Comparison",
    "Forecast",
    "LookInterval",
    "Outcome",
    "Rival",
    "StoppingRule",
    "Verdict",
    "compare",
    "counted_scores",
    "forecast_seeds",
    "holm",
    "judge",
    "mean_interval",
    "seeds_and_examples_interval",
]
