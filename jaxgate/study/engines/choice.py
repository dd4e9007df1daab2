"""Turns a study's `executor`, `workers` and `[slurm]` into an engine."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager

from jaxgate._io.storage import Location
from jaxgate.errors import InputError, suggestion
from jaxgate.study.engines.dispatch import Dispatcher, InProcess
from jaxgate.study.engines.executors import ExecutorBackend
from jaxgate.study.engines.local import LocalBackend
from jaxgate.study.engines.protocols import Engine
from jaxgate.study.engines.slurm import MAX_QUEUED, SlurmBackend, check_slurm

NAMES = ("local", "slurm")


def check_engine(
    executor: str | Executor,
    workers: int | None,
    slurm_options: Mapping[str, object] | None,
    folder: Location | None = None,
) -> None:
    """Finds what would fail later. Writes nothing and starts nothing.

    Args:
        executor: As for `open_engine`.
        workers: As for `open_engine`.
        slurm_options: As for `open_engine`.
        folder: As for `open_engine`. It is checked if it is given.

    Raises:
        InputError: A setting is wrong, or something that it needs is not installed.
    """
    if workers is not None and (isinstance(workers, bool) or not isinstance(workers, int) or workers < 1):
        raise InputError(f"workers must be a whole number, 1 or more, not {workers!r}")
    if isinstance(executor, Executor):
        return
    if not isinstance(executor, str):
        raise InputError(
            f"executor must be 'local', 'slurm' or a concurrent.futures.Executor, not a "
            f"{type(executor).__name__}. For a Dask client, pass client.get_executor()"
        )
    if executor not in NAMES:
        raise InputError(f"unknown executor {executor!r}. {suggestion(executor, NAMES)}")
    if executor == "slurm":
        check_slurm(slurm_options or {}, folder)


@contextmanager
def open_engine(
    executor: str | Executor,
    workers: int | None,
    slurm_options: Mapping[str, object] | None,
    folder: Location,
) -> Iterator[Engine]:
    """Opens an engine. Its workers last from one `run` to the next, and end with the `with` block.

    Args:
        executor: "local", "slurm", or an Executor, which is left open.
        workers: How many jobs run at once. One local worker is this process itself. None means 1 for
            "local", 100 for "slurm", and no limit for an Executor.
        slurm_options: submitit's options for each Slurm job. The other executors ignore them.
        folder: Where Slurm's logs and job files go. The other executors ignore it.

    Yields:
        The engine.

    Raises:
        InputError: See `check_engine`.
    """
    check_engine(executor, workers, slurm_options, folder)
    with ExitStack() as stack:
        if isinstance(executor, Executor):
            yield stack.enter_context(closing(Dispatcher(ExecutorBackend(executor), workers)))
        elif executor == "slurm":
            cluster = SlurmBackend(slurm_options or {}, folder)
            yield stack.enter_context(closing(Dispatcher(cluster, workers or MAX_QUEUED)))
        elif workers is None or workers == 1:
            yield InProcess()
        else:
            processes = stack.enter_context(closing(LocalBackend(workers)))
            yield stack.enter_context(closing(Dispatcher(processes, workers)))
