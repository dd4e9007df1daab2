"""One writer to a folder. A dead writer's lock never blocks."""

import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import filelock
from etils import epath

from jaxgate._io.storage import is_remote, write_file
from jaxgate.errors import InputError

LEASE_SECONDS = 30.0


class Busy(InputError):
    """A living process holds the folder's lock."""


def _busy(folder: epath.Path) -> Busy:
    return Busy(f"another jaxgate process is writing to {folder}; wait for it, or choose another --out")


@contextmanager
def _kernel_lock(folder: epath.Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise _busy(folder) from None
    except OSError as error:
        raise InputError(f"cannot use {folder} as the output folder: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lease(folder: epath.Path, seconds: float = LEASE_SECONDS) -> Iterator[None]:
    """Object stores have no locks, so the writer keeps rewriting a file. One that stays still is dead."""
    path, owner, done = folder / ".lease", uuid.uuid4().hex, threading.Event()

    def read() -> str:
        return path.read_text() if path.exists() else ""

    def renew() -> None:
        write_file(path, json.dumps([owner, time.time()]))

    def keep_renewing() -> None:
        while not done.wait(seconds / 6):
            with suppress(Exception):  # the next renewal makes up for a failed one
                renew()

    if seen := read():
        for _ in range(10):
            time.sleep(seconds / 10)
            if read() not in (seen, ""):
                raise _busy(folder)
    renew()
    time.sleep(seconds / 30)  # of two that start together, the later write wins
    if owner not in read():
        raise _busy(folder)
    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink(missing_ok=True)


def sole_writer(folder: epath.Path) -> AbstractContextManager[None]:
    """Holds the folder's lock, or raises InputError if a living process has it."""
    return lease(folder) if is_remote(folder) else _kernel_lock(folder)


@contextmanager
def when_free(folder: epath.Path) -> Iterator[None]:
    """As `sole_writer`, but it waits for a living holder to finish."""
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(sole_writer(folder))
                break
            except Busy:
                time.sleep(1)
        yield
