"""Runs jobs in this process, on local workers, on Slurm or on any Executor, under one set of rules."""

import logging
import uuid
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Mapping
from concurrent import futures
from contextlib import closing, contextmanager
from typing import Protocol, TypeVar

from jaxgate._io.storage import Location
from jaxgate._types import Json
from jaxgate.errors import InputError, RunError, TrialError
from jaxgate.study.jobs import Ending, Job, attempt, failure, pack
from jaxgate.study.slurm import MAX_QUEUED, Slurm
from jaxgate.study.workers import Workers, run_packed

log = logging.getLogger(__name__)

MAX_TRIES = 3
Handle = TypeVar("Handle")
Endings = Generator[tuple[Job, Ending], None, None]


class Backend(Protocol[Handle]):
    """A place where jobs run. A handle stands for one try at one job."""

    def choose(self, jobs: list[Job]) -> Job:
        """Which of these to start next."""

    def start(self, job: Job) -> Handle:
        """Hands a job over, without waiting for it."""

    def poll(self, handle: Handle) -> Ending | None:
        """How the try ended, or None while it goes on."""

    def wait(self) -> None:
        """Returns when a try may have ended."""

    def withdraw(self, handles: Collection[Handle]) -> None:
        """Cancels the tries that are still queued. `poll` then reports them as lost."""

    def stop(self, handles: Collection[Handle]) -> None:
        """Ends the tries, in a bounded time."""


class Engine:
    """Runs batches of jobs on a backend, at most `limit` at once. With no backend, they run in this process.

    With `alone_here`, a batch that only one worker could take runs here too, where it has every core.
    """

    def __init__(
        self, backend: Backend[Json] | None, limit: int | None = None, alone_here: bool = False
    ) -> None:
        self._backend, self._limit, self._alone_here = backend, limit, alone_here

    def run(self, jobs: list[Job]) -> Endings:
        """Yields each job that has finished, or has failed in a way that the study survives.

        After any other failure no job starts. Those in flight finish, and then the first error is raised.
        Closing the generator stops them.
        """
        if self._backend is not None and not (self._alone_here and len({job.run for job in jobs}) == 1):
            yield from self._dispatch(self._backend, sorted(jobs, key=lambda job: job.block))
            return
        for job in sorted(jobs, key=lambda job: job.block):
            try:
                ending = Ending("finished", value=job.work())
            except TrialError as error:
                if not job.may_fail:
                    raise
                ending = failure(error)
            yield job, ending

    def _dispatch(self, backend: Backend[Json], waiting: list[Job]) -> Endings:
        running: dict[object, tuple[Job, object]] = {}  # with what the job had saved when it started
        tries: Counter[Job] = Counter()
        errors: list[Exception] = []

        def fail(error: Exception) -> None:
            if not errors and running:
                backend.withdraw(running)
            errors.append(error)
            waiting.clear()

        try:
            while waiting or running:
                while len(running) < (self._limit or float("inf")):
                    busy = {job.run for job, _ in running.values()} - {None}
                    first = next((job for job in waiting if job.run not in busy), None)
                    if first is None:
                        break
                    job = backend.choose(
                        [each for each in waiting if each.block == first.block and each.run not in busy]
                    )
                    waiting.remove(job)
                    try:
                        saved = job.saved()
                        running[backend.start(job)] = job, saved
                    except (InputError, RunError) as error:
                        fail(error)
                ended = [(handle, ending) for handle in running if (ending := backend.poll(handle))]
                if running and not ended:
                    backend.wait()
                for (job, saved), ending in [(running.pop(handle), ending) for handle, ending in ended]:
                    if ending.how in ("lost", "evicted"):
                        tries[job] = 0 if ending.how == "evicted" and job.saved() != saved else tries[job] + 1
                        if errors:
                            continue
                        if tries[job] < MAX_TRIES:
                            log.warning("%s starts again: %s", job.label, ending.message)
                            waiting.insert(0, job)
                            continue
                        message = (
                            f"{job.label} did not finish in {MAX_TRIES} tries. The last: {ending.message}"
                        )
                        ending = Ending("TrialError" if ending.how == "lost" else "RunError", message)
                    if ending.how in ("finished", "timeout") or (ending.how == "TrialError" and job.may_fail):
                        yield job, ending
                    else:
                        fail(ending.error())
        finally:
            if running:
                backend.stop(running)
        if errors:
            raise errors[0]


class _GivenExecutor:
    """A `Backend` that never shuts its executor down, and leaves the executor's workers alone."""

    def __init__(self, executor: futures.Executor) -> None:
        self._executor = executor
        self._labels: dict[futures.Future[Ending], str] = {}

    def choose(self, jobs: list[Job]) -> Job:
        return jobs[0]

    def start(self, job: Job) -> futures.Future[Ending]:
        call: tuple[Json, ...] = (attempt, job.work)
        if job.timeout or not isinstance(self._executor, futures.ThreadPoolExecutor):
            call = (
                run_packed,
                pack(job.work, job.label),
                job.timeout,
                uuid.uuid4(),
            )  # Dask caches equal calls
        try:
            future = self._executor.submit(*call)
        except Exception as error:
            raise RunError(f"the executor refused {job.label}: {error}") from error
        self._labels[future] = job.label
        return future

    def poll(self, handle: futures.Future[Ending]) -> Ending | None:
        if not handle.done():
            return None
        label = self._labels.pop(handle)
        if handle.cancelled():
            return Ending("evicted", "the executor cancelled it")
        if (cause := handle.exception()) is not None:
            return Ending("RunError", f"the executor could not run {label}: {type(cause).__name__}: {cause}")
        return handle.result()

    def wait(self) -> None:
        futures.wait(self._labels, timeout=0.1, return_when=futures.FIRST_COMPLETED)

    def withdraw(self, handles: Collection[futures.Future[Ending]]) -> None:
        for future in handles:
            future.cancel()

    stop = withdraw  # an Executor has no way to end a call that has begun


@contextmanager
def open_engine(
    executor: str | futures.Executor,
    workers: int | None,
    slurm: Mapping[str, object],
    folder: Location,
    alone_here: bool = False,
) -> Iterator[Engine]:
    """Writes nothing until a job starts. `executor` may also be "here", for this process."""
    if isinstance(executor, futures.Executor):
        yield Engine(_GivenExecutor(executor), workers)
    elif executor == "slurm":
        yield Engine(Slurm(slurm, folder), workers or MAX_QUEUED)
    elif executor == "here":
        yield Engine(None)
    else:
        with closing(Workers(workers or 1)) as processes:
            yield Engine(processes, workers or 1, alone_here)
