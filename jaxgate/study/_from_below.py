"""Names of `jaxgate.stats` and `jaxgate.report` that `jaxgate.study` offers too."""

from jaxgate.report import write_report
from jaxgate.stats import Comparison, compare, holm, judge

__all__ = ["Comparison", "compare", "holm", "judge", "write_report"]
