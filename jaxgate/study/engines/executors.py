"""Runs jobs on a `concurrent.futures.Executor` that the caller owns."""

from collections.abc import Collection
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass

from jaxgate.errors import RunError
from jaxgate.study.engines.calls import Failed, Lost, Outcome, PackedJob, outcome_of
from jaxgate.study.engines.protocols import Job


@dataclass(frozen=True)
class Submitted:
    """One try at a job."""

    label: str
    future: Future[Outcome]


class ExecutorBackend:
    """A `Backend` that never shuts its executor down, and leaves the executor's workers alone."""

    poll_seconds = 0.02

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def start(self, job: Job) -> Submitted:
        work = job if isinstance(self._executor, ThreadPoolExecutor) else PackedJob(job)
        try:
            return Submitted(job.label, self._executor.submit(outcome_of, work))
        except Exception as error:
            raise RunError(f"the executor refused {job.label}: {error}") from error

    def poll(self, handle: Submitted) -> Outcome | None:
        if not handle.future.done():
            return None
        if handle.future.cancelled():
            return Lost("the executor cancelled it")
        if (cause := handle.future.exception()) is None:
            return handle.future.result()
        error = RunError(f"the executor could not run {handle.label}: {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        return Failed.of(error)

    def withdraw(self, handles: Collection[Submitted]) -> None:
        for handle in handles:
            handle.future.cancel()

    def stop(self, handles: Collection[Submitted]) -> None:
        self.withdraw(handles)  # an Executor has no way to end a call that has begun
