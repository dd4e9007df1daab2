"""The trainer: a pure one-seed step, lifted over seeds and devices, in a loop that resumes."""

from jaxgate.runs.exporting import load_export
from jaxgate.runs.importing import import_run
from jaxgate.runs.stored_run import StoredRun, load_run, open_run
from jaxgate.training.optimizers import RatedOptimizer, make_optimizer
from jaxgate.training.run import train
from jaxgate.training.step import Loss, TrainState, init_state, make_train_step

__all__ = [
    "Loss",
    "RatedOptimizer",
    "StoredRun",
    "TrainState",
    "import_run",
    "init_state",
    "load_export",
    "load_run",
    "make_optimizer",
    "make_train_step",
    "open_run",
    "train",
]
