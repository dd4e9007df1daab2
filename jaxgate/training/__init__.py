"""The trainer: a pure one-seed step, lifted over seeds and devices, in a loop that resumes."""

from jaxgate.training.importing import import_run
from jaxgate.training.optimizers import make_optimizer
from jaxgate.training.run import train
from jaxgate.training.state import TrainState, init_state
from jaxgate.training.step import make_train_step
from jaxgate.training.stored_run import StoredRun, load_run, open_run

__all__ = [
    "StoredRun",
    "TrainState",
    "import_run",
    "init_state",
    "load_run",
    "make_optimizer",
    "make_train_step",
    "open_run",
    "train",
]
