"""Errors that the command line shows as one message, with no traceback."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """Something the user supplied is wrong. The command line exits 2."""


class RunError(RuntimeError):
    """The machine failed a sound job: a full disk, a lost peer. The command line exits 1."""


class TrialError(RunError):
    """The training itself failed. At a point that tuning tries, the study goes on."""


class Interrupted(BaseException):
    """A signal stopped training, after a checkpoint. The command line exits 128 + signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("stopped by a signal; progress is saved, and the same command resumes")
        self.signal_number = signal_number


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them all."""
    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}: install the '{extra}' extra (pip install '.[{extra}]' in a clone)"
        ) from error
