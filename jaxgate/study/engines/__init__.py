"""Where a study's trials run: in this process, in local workers, on Slurm or on any Executor. No JAX."""

from jaxgate.study.engines.choice import check_engine, open_engine
from jaxgate.study.engines.protocols import Engine, Job

__all__ = ["Engine", "Job", "check_engine", "open_engine"]
