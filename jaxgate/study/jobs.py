"""A job, and how it travels to another process and back."""

import sys
import traceback
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Generic, Literal, NamedTuple, TypeVar

import cloudpickle

from jaxgate._types import Json
from jaxgate.errors import InputError, Interrupted, RunError, TrialError

WORKER_VARIABLE = "JAXGATE_WORKER"  # is "1" in the processes that jaxgate starts
Value = TypeVar("Value")


@dataclass(eq=False)
class Job:
    """Work that stores its own result, and resumes if it is called again.

    Attributes:
      label: names it in messages. It is the user's text, so it never reaches a script or a file name.
      work: cloudpickle must accept it, and JSON what it returns.
      key: a hash that is the same when a restarted study asks for the same work.
      trials: how many it runs.
      block: a job of a later block starts only when none of an earlier one can.
      run: jobs that share one never run at once, and keep to one worker where they can.
      timeout: the seconds after which it is ended.
      may_fail: whether the study goes on after it raises TrialError, or keeps being killed.
      saved: a mark that changes whenever it saves progress.
    """

    label: str
    work: Callable[[], Json]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    trials: int = 1
    block: int = 0
    run: str | None = None
    timeout: float | None = None
    may_fail: bool = False
    saved: Callable[[], object] = tuple


class Ending(NamedTuple):
    """How one try at a job ended. It is plain data, so no result is ever unpickled from a file.

    "lost" and "evicted" were stopped from outside, the latter through no fault of their own.
    """

    how: Literal["finished", "timeout", "lost", "evicted", "TrialError", "InputError", "RunError"]
    message: str = ""
    trace: str = ""
    value: Json = None

    def error(self) -> Exception:
        """With the worker's traceback as its cause."""
        error = {"TrialError": TrialError, "InputError": InputError}.get(self.how, RunError)(self.message)
        error.__cause__ = RuntimeError(f"in a worker:\n{self.trace}") if self.trace else None
        return error


def out_of_time(seconds: float | None) -> Ending:
    """Of a job that was ended at its time limit."""
    return Ending("timeout", f"it took over trial.timeout, {seconds:g} s")


def failure(error: BaseException) -> Ending:
    """Of a job that raised."""
    how: Json = next(
        (kind.__name__ for kind in (TrialError, InputError) if isinstance(error, kind)), "RunError"
    )
    message = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
    return Ending(how, message, "".join(traceback.format_exception(error)))


def attempt(work: Callable[[], Json]) -> Ending:
    """Calls `work`, and returns how it ended instead of raising."""
    try:
        return Ending("finished", value=work())
    except (Interrupted, KeyboardInterrupt):
        return Ending("evicted", "a signal stopped it")
    except BaseException as error:
        return failure(error)


def pack(value: object, label: str) -> bytes:
    """The user's own modules travel by value, so a worker runs the code and the values that are held here."""
    from jaxgate.config.code import is_own

    with ExitStack() as undo:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()):
            if name not in registered and getattr(module, "__name__", None) == name and is_own(name):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(value)
        except Exception as error:
            raise InputError(
                f"{label} cannot be sent to another process ({error}). Create open files, locks and "
                "connections inside the function, and not in a variable of its module"
            ) from error


class Packed(Generic[Value]):
    """A value that is pickled once, and unpickled once in each worker, however many jobs carry it."""

    def __init__(self, value: Value, label: str) -> None:
        self._value, self._label = value, label
        self._nonce = uuid.uuid4()  # so that a worker which outlives a study starts afresh with the next

    @cached_property
    def _pickled(self) -> bytes:
        return pack(self._value, self._label)

    def __getstate__(self) -> dict[str, object]:
        return {"_pickled": self._pickled, "_nonce": self._nonce}

    def get(self) -> Value:
        """The value itself, or in a worker its copy."""
        return self._value if hasattr(self, "_value") else _unpacked(self._pickled, self._nonce)


@lru_cache(maxsize=1)
def _unpacked(pickled: bytes, _nonce: uuid.UUID) -> Json:
    return cloudpickle.loads(pickled)
