"""Paired comparisons and verdicts. Needs NumPy and SciPy only."""

from jaxgate.stats.paired import Comparison, Verdict, compare, holm, judge, mean_interval

__all__ = ["Comparison", "Verdict", "compare", "holm", "judge", "mean_interval"]
