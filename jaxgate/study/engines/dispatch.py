"""The rules that all engines share: how many jobs at once, further tries, and what an error stops."""

import logging
import time
from collections import deque
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from jaxgate.errors import InputError, RunError
from jaxgate.study.engines.calls import Failed, Finished, Lost, Outcome
from jaxgate.study.engines.protocols import J, Job

log = logging.getLogger(__name__)

MAX_TRIES = 3
Handle = TypeVar("Handle")


class Backend(Protocol[Handle]):
    """A place where jobs run. A handle stands for one try at one job."""

    poll_seconds: float

    def start(self, job: Job) -> Handle:
        """Hands a job over, without waiting for it."""

    def poll(self, handle: Handle) -> Outcome | None:
        """How the try ended, or None while it goes on."""

    def withdraw(self, handles: Collection[Handle]) -> None:
        """Cancels the tries that are still queued. `poll` then reports them as lost."""

    def stop(self, handles: Collection[Handle]) -> None:
        """Ends the tries, in a bounded time."""


class InProcess:
    """Runs jobs in this process, in order."""

    def run(self, jobs: Sequence[J]) -> Iterator[J]:
        """See `Engine.run`."""
        for job in jobs:
            job()
            yield job


class Dispatcher(Generic[Handle]):
    """Runs jobs on a backend.

    Args:
        backend: Where the jobs run.
        limit: The most jobs that are handed over at once, or None for all of them.
    """

    def __init__(self, backend: Backend[Handle], limit: int | None) -> None:
        self._backend = backend
        self._limit = limit
        self._batch: Generator[Job, None, None] | None = None

    def run(self, jobs: Sequence[J]) -> Iterator[J]:
        """See `Engine.run`."""
        self.close()
        self._batch = batch = _Batch(self._backend, self._limit or len(jobs), jobs).run()
        return batch

    def close(self) -> None:
        """Stops the jobs of a batch that its caller has left unfinished."""
        if self._batch is not None:
            self._batch.close()


class _Batch(Generic[Handle, J]):
    """The state of one call of `run`. Each job is held with the number of its try."""

    def __init__(self, backend: Backend[Handle], limit: int, jobs: Sequence[J]) -> None:
        self._backend = backend
        self._limit = limit
        self._waiting = deque((job, 1) for job in jobs)
        self._running: dict[Handle, tuple[J, int]] = {}
        self._error: BaseException | None = None

    def run(self) -> Generator[J, None, None]:
        try:
            while self._waiting or self._running:
                finished = self._collect()
                self._start_more()
                yield from finished
                if self._running and not finished:
                    time.sleep(self._backend.poll_seconds)
        finally:
            if self._running:
                self._backend.stop(self._running)
        if self._error is not None:
            raise self._error

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < self._limit:
            job, tries = self._waiting.popleft()
            try:
                self._running[self._backend.start(job)] = job, tries
            except (InputError, RunError) as error:
                self._fail(error)

    def _collect(self) -> list[J]:
        """Deals with every try that has ended, and returns the jobs that finished."""
        finished = []
        for handle in list(self._running):
            outcome = self._backend.poll(handle)
            if outcome is None:
                continue
            job, tries = self._running.pop(handle)
            match outcome:
                case Finished():
                    finished.append(job)
                case Failed():
                    self._fail(outcome.error())
                case Lost(reason) if tries == MAX_TRIES:
                    self._fail(RunError(f"{job.label} did not finish in {tries} tries. The last: {reason}"))
                case Lost(reason) if self._error is None:
                    log.warning("%s starts again: %s", job.label, reason)
                    self._waiting.appendleft((job, tries + 1))
        return finished

    def _fail(self, error: BaseException) -> None:
        if self._error is not None:
            return
        self._error = error
        self._waiting.clear()
        if self._running:
            self._backend.withdraw(self._running)
