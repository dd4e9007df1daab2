"""Runs jobs in processes on this machine, and divides its cores and GPUs among them.

Each worker leads a process group. So Ctrl-C reaches only the study, and what a job starts ends with its
worker.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import NamedTuple

import cloudpickle

from jaxgate._io.machine import visible_gpus
from jaxgate.study.jobs import WORKER_VARIABLE, Ending, Job, attempt, out_of_time, pack

GRACE_SECONDS = 30.0  # for a job to save its work after SIGTERM
EXIT_SECONDS = 5.0  # for an idle worker to exit by itself
THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
)
_JAX_MEMORY_FRACTION = 0.75  # of a GPU, which JAX takes by default
# The cores are set before any library counts them. PYTHONPATH would also reach a command's own Python.
_START = """
import json, os, sys
sys.path[:], cores, pipe, parent = json.loads(sys.argv.pop())
if cores:
    os.sched_setaffinity(0, cores)
from jaxgate.study.workers import serve
serve(pipe, parent)
"""


class Share(NamedTuple):
    """One worker's part of the machine. With no cores, it may use any."""

    cores: list[int]
    variables: dict[str, str]


def core_count() -> int:
    """Those that this process may use, within any quota of its container."""
    import loky

    return loky.cpu_count()


def share_machine(workers: int) -> list[Share]:
    """Gives each of several workers its cores and one GPU. With too few, they share them in turn."""
    if workers == 1:
        return [Share([], {})]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    threads, gpus, shares = max(1, core_count() // workers), visible_gpus(), []
    for index in range(workers):
        variables = {}
        for name in THREAD_VARIABLES:  # a lower value of the user's is kept
            chosen = os.environ.get(name, "")
            variables[name] = chosen if chosen.isdecimal() and 0 < int(chosen) < threads else str(threads)
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
            if (sharers := len(range(index % len(gpus), workers, len(gpus)))) > 1:
                whole = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", _JAX_MEMORY_FRACTION))
                variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{whole / sharers:.3f}"
                variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = os.environ.get(
                    "XLA_PYTHON_CLIENT_PREALLOCATE", "false"
                )
        first, end = (place * len(cores) // workers for place in (index, index + 1))
        shares.append(Share(cores[first : max(end, first + 1)], variables))
    return shares


class Worker:
    """A process that starts with its first job, and is replaced if it dies."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._process: subprocess.Popen[bytes] | None = None
        self._timeout: float | None = None
        self._deadline = float("inf")
        self.is_busy = False
        self.runs: set[str | None] = set()  # those that it has compiled

    def start(self, work: bytes, timeout: float | None) -> None:
        """Hands pickled work to the process."""
        if not self.is_alive():
            self.kill()
            self.pipe, its_end = Pipe()
            with its_end:
                setting = json.dumps(
                    [list(map(str, sys.path)), self._share.cores, its_end.fileno(), os.getpid()]
                )
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, setting],
                    stdin=subprocess.DEVNULL,
                    env=os.environ | self._share.variables | {WORKER_VARIABLE: "1"},
                    pass_fds=[its_end.fileno()],
                    process_group=0,  # not a session of its own, where Linux would ignore the study's `nice`
                )
        self.is_busy, self._timeout, self._deadline = True, timeout, float("inf")
        with suppress(OSError):  # `poll` reports a death
            self.pipe.send((work, sys.path, os.getcwd()))

    def poll(self) -> Ending | None:
        """How the job ended, or None while it runs."""
        assert self._process is not None
        was_alive = self.is_alive()
        try:
            while self.pipe.poll():
                if (message := self.pipe.recv()) is not None:
                    self.is_busy = False
                    return message
                if self._timeout:  # it has unpickled its work, so the imports do not count
                    self._deadline = time.monotonic() + self._timeout
        except (EOFError, OSError):
            was_alive = False
        if was_alive and time.monotonic() < self._deadline:
            return None
        process = self._process
        if not was_alive:
            _wait_while(self.is_alive, 1)  # for its own exit status
        self.kill()
        if was_alive:
            return out_of_time(self._timeout)
        code = process.returncode
        return Ending(
            "lost",
            f"its worker {f'was killed by signal {-code}' if code < 0 else f'exited with status {code}'}",
        )

    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def send(self, number: int) -> None:
        """Signals the process and all that it has started."""
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def kill(self) -> None:
        if self._process is not None:
            self.send(signal.SIGKILL)
            self._process.wait()
            self.pipe.close()
        self._process, self.is_busy, self.runs = None, False, set()


class Workers:
    """A `Backend` of processes, which are kept until `close`."""

    def __init__(self, count: int) -> None:
        self._workers = [Worker(share) for share in share_machine(count)]

    def _next_worker(self) -> Worker:
        return next(worker for worker in self._workers if not worker.is_busy)

    def choose(self, jobs: list[Job]) -> Job:
        """A run that no worker has begun, or else one that this worker has compiled."""
        own, begun = (
            self._next_worker().runs,
            set().union(*(worker.runs for worker in self._workers)) - {None},
        )
        return min(jobs, key=lambda job: (job.run in begun, job.run in begun - own))

    def start(self, job: Job) -> Worker:
        worker = self._next_worker()
        worker.start(pack(job.work, job.label), job.timeout)
        worker.runs.add(job.run)
        return worker

    def poll(self, handle: Worker) -> Ending | None:
        return handle.poll()

    def wait(self) -> None:
        wait([worker.pipe for worker in self._workers if worker.is_busy], timeout=0.1)

    def withdraw(self, handles: Collection[Worker]) -> None:
        """Nothing is queued: a job is only handed to a free worker."""

    def stop(self, handles: Collection[Worker]) -> None:
        for worker in handles:
            worker.send(signal.SIGTERM)
        try:
            _wait_while(
                lambda: any(worker.is_busy and not worker.poll() for worker in handles), GRACE_SECONDS
            )
        finally:  # a second Ctrl-C ends the wait
            for worker in handles:
                worker.kill()

    def close(self) -> None:
        """An idle worker exits by itself, which runs its exit handlers."""
        try:
            for worker in filter(Worker.is_alive, self._workers):
                with suppress(OSError):
                    worker.pipe.send(None)
            _wait_while(lambda: any(w.is_alive() and not w.is_busy for w in self._workers), EXIT_SECONDS)
        finally:
            for worker in self._workers:
                worker.kill()


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def run_packed(work: bytes, timeout: float | None, _nonce: object = None) -> Ending:
    """On another's process, such as Slurm's. A time limit needs a worker of ours, which can be ended."""
    if timeout is None:
        return attempt(lambda: cloudpickle.loads(work)())
    worker = Worker(Share([], {}))
    try:
        worker.start(work, timeout)
        while (ending := worker.poll()) is None:
            worker.pipe.poll(0.1)
        return ending
    finally:
        worker.kill()


def serve(descriptor: int, parent: int) -> None:
    """A worker's life."""

    def end_with_the_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    def unpack_and_run() -> object:
        sys.path[:] = path
        os.chdir(working_folder)
        unpacked = cloudpickle.loads(work)
        pipe.send(None)
        return unpacked()

    threading.Thread(target=end_with_the_parent, daemon=True).start()
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    try:
        while message := pipe.recv():
            work, path, working_folder = message
            ending = attempt(unpack_and_run)
            with suppress(OSError, ValueError):  # a closed stream does not undo the job
                sys.stdout.flush()
            pipe.send(ending)
    except (EOFError, OSError):  # the study has died
        os.killpg(0, signal.SIGKILL)
