"""Turns SIGTERM and Ctrl-C into a request that the loop answers at its next step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_received: list[int] = []


def pending() -> int:
    """The number of the signal that asked for a stop, or 0."""
    return _received[0] if _received else 0


def _note(number: int, _frame: FrameType | None) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait
    _received.append(number)


@contextmanager
def deferred() -> Iterator[None]:
    """Within this block, the two signals only set what `pending` returns."""
    nested = signal.getsignal(signal.SIGTERM) is _note
    if nested or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.signal(number, _note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()
