"""Carries a job to another process, and carries back how it ended."""

import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import cloudpickle

from jaxgate.errors import InputError, Interrupted, RunError
from jaxgate.study.engines.protocols import Job


@dataclass(frozen=True)
class Finished:
    """The job returned."""


@dataclass(frozen=True)
class Lost:
    """The job was stopped from outside, so another try may finish it."""

    reason: str


class WorkerError(Exception):
    """Shows a worker's traceback, as the cause of the error that is raised here."""


@dataclass(frozen=True)
class Failed:
    """The job raised. The error travels as bytes, so one that cannot be rebuilt breaks no pool."""

    pickled: bytes
    message: str
    stand_in: InputError | RunError
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        """Packs an error, with its traceback as text."""
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        kind = InputError if isinstance(error, InputError) else RunError
        stand_in = kind(str(error) if isinstance(error, kind) else f"{type(error).__name__}: {error}")
        return cls(pickled, str(error), stand_in, "".join(traceback.format_exception(error)))

    def error(self) -> BaseException:
        """The error itself, or the stand-in if pickling lost it or changed its message."""
        error: BaseException = self.stand_in
        with suppress(Exception):
            rebuilt = cloudpickle.loads(self.pickled)
            if str(rebuilt) == self.message:
                error = rebuilt
        error.__cause__ = WorkerError(f"\n{self.trace}")
        return error


Outcome = Finished | Lost | Failed


def outcome_of(work: Callable[[], None]) -> Outcome:
    """Calls `work`, and returns how it ended instead of raising."""
    try:
        work()
    except (Interrupted, KeyboardInterrupt):
        return Lost("a signal stopped it")
    except BaseException as error:
        return Failed.of(error)
    return Finished()


class PackedJob:
    """A job as bytes. It is unpacked when it is called, so a failed import is the job's own error."""

    def __init__(self, job: Job) -> None:
        self._nonce = uuid.uuid4()  # Dask would answer an equal call from its cache
        try:
            self._pickled = cloudpickle.dumps(job)
        except Exception as error:
            raise InputError(
                f"{job.label} cannot be sent to another process ({error}). "
                "Create open files, locks and connections inside the function"
            ) from error

    def __call__(self) -> None:
        cloudpickle.loads(self._pickled)()
