"""A fair trial of a block: tuned arms, paired seeds, controls and intervals.

The statistics and the report read stored records, and import no JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxgate.study.estimate import dry_run
    from jaxgate.study.plan import load_study
    from jaxgate.study.report import write_report
    from jaxgate.study.runner import run_study
    from jaxgate.study.statistics import Comparison, compare, holm, judge

__all__ = ["Comparison", "compare", "dry_run", "holm", "judge", "load_study", "run_study", "write_report"]

_HOMES = {"dry_run": "estimate", "load_study": "plan", "write_report": "report", "run_study": "runner"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxgate.study' has no attribute {name!r}")
    return getattr(import_module(f"jaxgate.study.{_HOMES.get(name, 'statistics')}"), name)
