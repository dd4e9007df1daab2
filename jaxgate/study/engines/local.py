"""Runs jobs in processes on this machine, through loky.

Each worker is a pool of one process, because the death of a process breaks its whole pool. Each also leads
a process group. So Ctrl-C reaches only the parent, and the processes that a job starts end with its worker.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess

import loky
from loky.backend.context import LokyContext

from jaxgate._io import signals
from jaxgate.study.engines.calls import Lost, Outcome, PackedJob, outcome_of
from jaxgate.study.engines.protocols import WORKER_VARIABLE, Job
from jaxgate.study.engines.shares import Share, share_machine

GRACE_SECONDS = 30.0  # for a job to save its work after SIGTERM
EXIT_SECONDS = 5.0  # for an idle worker to exit by itself
FEEDER_SECONDS = 1.0  # for the thread that sent an ended worker its jobs


class Worker:
    """A process that starts with its first job, and is replaced if it dies."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._context = _Context()
        self._pool: _Pool | None = None
        self.future: Future[Outcome] | None = None  # of the job that it holds

    def start(self, work: PackedJob) -> None:
        """Hands a job to the process."""
        if not self.is_alive():
            self.kill()
        with _uninterrupted(), _passed_to_children(self._share.cores):
            if self._pool is None:
                self._pool = _Pool(
                    max_workers=1,
                    context=self._context,
                    initializer=_become_worker,
                    initargs=(os.getpid(),),
                    env={**self._share.variables, WORKER_VARIABLE: "1"},
                )
            try:
                self.future = self._pool.submit(_run_in_worker, work, list(sys.path), os.getcwd())
            except BrokenExecutor as error:
                self.future = Future()
                self.future.set_exception(error)

    def poll(self) -> Outcome | None:
        """How the job ended, or None while it runs."""
        assert self.future is not None
        process = self._context.process
        if not self.future.done():
            if process is not None and process.exitcode:
                self.send(signal.SIGKILL)  # its children hold the pipe whose end tells loky of the death
            return None
        future, self.future = self.future, None
        if future.exception() is None:
            return future.result()
        self.kill()
        code = process.exitcode if process else None
        if code is not None and code < 0:
            return Lost(f"its worker was killed by signal {-code}")
        return Lost(f"its worker exited with status {code}")

    def is_alive(self) -> bool:
        return self._context.process is not None and self._context.process.is_alive()

    def is_working(self) -> bool:
        return self.future is not None and not self.future.done() and self.is_alive()

    def send(self, number: int) -> None:
        """Signals the process and all that it has started."""
        process = self._context.process
        if process is None or process.pid is None:
            return
        try:
            os.killpg(process.pid, number)
        except (ProcessLookupError, PermissionError):
            if process.is_alive():  # it is still starting, and has no group yet
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def dismiss(self) -> None:
        """Lets an idle process exit by itself, which runs its exit handlers."""
        if self.future is not None:  # an interrupt came just as it was given a job
            self.kill()
        elif self._pool is not None:
            self._pool.shutdown(wait=False)

    def kill(self) -> None:
        """Ends the process and all that it has started."""
        self.send(signal.SIGKILL)
        if self._pool is not None:
            self._pool.kill()
        self._context, self._pool, self.future = _Context(), None, None


class LocalBackend:
    """A `Backend` of `workers` processes, which are kept until `close`."""

    poll_seconds = 0.01

    def __init__(self, workers: int) -> None:
        self._workers = [Worker(share) for share in share_machine(workers)]

    def start(self, job: Job) -> Worker:
        worker = next(worker for worker in self._workers if worker.future is None)
        worker.start(PackedJob(job))
        return worker

    def poll(self, handle: Worker) -> Outcome | None:
        return handle.poll()

    def withdraw(self, handles: Collection[Worker]) -> None:
        """Nothing is queued: a job is only handed to a free worker."""

    def stop(self, handles: Collection[Worker]) -> None:
        try:
            for worker in handles:
                worker.send(signal.SIGTERM)
            _wait_while(lambda: any(worker.is_working() for worker in handles), GRACE_SECONDS)
        finally:  # a second Ctrl-C ends the wait
            for worker in handles:
                worker.kill()

    def close(self) -> None:
        """Ends every worker."""
        try:
            for worker in self._workers:
                worker.dismiss()
            _wait_while(lambda: any(worker.is_alive() for worker in self._workers), EXIT_SECONDS)
        finally:
            for worker in self._workers:
                worker.kill()


class _Pool(loky.ProcessPoolExecutor):
    """A pool that can be ended with none of its threads left running."""

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        self._job_queue = self._call_queue  # which `shutdown` forgets

    def kill(self) -> None:
        self.shutdown(kill_workers=True)
        # loky does not wait for the thread that feeds the queue. If Python exits while that thread is
        # freeing the queue's semaphores, a warning of a leak is printed.
        feeder = self._job_queue._thread
        if feeder is not None:
            feeder.join(FEEDER_SECONDS)


class _Context(LokyContext):
    """Remembers a pool's process, which loky does not show, and replaces if its memory keeps growing."""

    process: BaseProcess | None = None

    def Process(self, **options: object) -> BaseProcess:
        self.process = process = super().Process(**options)
        return process


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(0.01)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C and SIGTERM, since a process that is left half started prints a traceback."""
    with signals.deferred():
        yield
        number = signals.pending()
    if number:
        signal.raise_signal(number)


@contextmanager
def _passed_to_children(cores: Collection[int]) -> Iterator[None]:
    """A process started in here has these cores, and is deaf to Ctrl-C, before it imports anything.

    Both settings belong to the calling thread alone.
    """
    resource_tracker.ensure_running()  # starting it later would unblock SIGINT
    with ExitStack() as undo:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        if cores:
            undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores)
        yield


def _become_worker(parent: int) -> None:
    os.setpgid(0, 0)  # not a session of its own, where Linux would ignore the study's `nice`
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # drops a Ctrl-C that came during the start
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def _run_in_worker(work: PackedJob, path: list[str], working_folder: str) -> Outcome:
    sys.path[:] = path
    os.chdir(working_folder)
    outcome = outcome_of(work)
    with suppress(OSError, ValueError):  # a closed stream does not undo the job
        sys.stdout.flush()
    return outcome
