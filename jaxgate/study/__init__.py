"""A fair trial of a change: tuned arms, paired seeds, controls and intervals."""

from jaxgate import _released
from jaxgate.report import write_report
from jaxgate.stats import Comparison, compare, holm, judge
from jaxgate.study.estimate import dry_run
from jaxgate.study.plan import load_study
from jaxgate.study.runner import run_study

__all__ = ["Comparison", "compare", "dry_run", "holm", "judge", "load_study", "run_study", "write_report"]
__path__.append(_released.folder_of(__name__))
