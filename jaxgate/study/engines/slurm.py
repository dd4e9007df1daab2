"""Runs each job as a Slurm job, through submitit.

A job's state comes from `squeue`. submitit would ask `sacct`, which needs Slurm's accounting, and it takes
a preempted job for one that is still to run.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from jaxgate._io.storage import Location, is_remote
from jaxgate.errors import InputError, RunError, require, suggestion
from jaxgate.study.engines.calls import Failed, Lost, Outcome, PackedJob, outcome_of
from jaxgate.study.engines.protocols import WORKER_VARIABLE, Job

if TYPE_CHECKING:
    import submitit

MAX_QUEUED = 100  # jobs at once when `workers` is not set, as clusters limit what one user may queue
SQUEUE_SECONDS = 10.0
COMMANDS = ("sbatch", "srun", "squeue", "scancel")
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}


def check_slurm(options: Mapping[str, object], folder: Location | None) -> None:
    """Raises InputError for what would make a submission fail. Writes nothing.

    Args:
        options: The study's `[slurm]` table.
        folder: Where the logs and job files will go, if that is known.
    """
    if folder is not None:
        _check_folder(folder)
    _make_executor(options, Path())


@dataclass(eq=False)
class Submitted:
    """One try at a job."""

    label: str
    job: "submitit.Job[Outcome]"
    seen_ended: int = 0  # by how many answers of squeue in a row
    state: str = "PENDING"


class SlurmBackend:
    """A `Backend` that submits one Slurm job for each try.

    Args:
        options: The study's `[slurm]` table.
        folder: Where the logs and job files go. The nodes must see it.
    """

    poll_seconds = 0.2

    def __init__(self, options: Mapping[str, object], folder: Location) -> None:
        # Files are named by job id, and ids can repeat, so an earlier result must not lie in the same folder.
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self._executor = _make_executor(options, Path(folder) / name)
        self._active: set[Submitted] = set()
        self._asked_at = time.monotonic()

    def start(self, job: Job) -> Submitted:
        work = PackedJob(job)
        try:
            with _outside_own_job():
                handle = Submitted(job.label, self._executor.submit(_run_on_node, work))
        except (RuntimeError, OSError) as error:
            raise RunError(f"cannot submit {job.label} to Slurm: {error}") from error
        self._active.add(handle)
        return handle

    def poll(self, handle: Submitted) -> Outcome | None:
        if time.monotonic() - self._asked_at >= SQUEUE_SECONDS:
            self._ask_squeue()
        outcome = _read_outcome(handle)
        if outcome is not None:
            self._forget(handle)
        return outcome

    def withdraw(self, handles: Collection[Submitted]) -> None:
        _command("scancel", "--state=PENDING", *(handle.job.job_id for handle in handles))

    def stop(self, handles: Collection[Submitted]) -> None:
        _command("scancel", *(handle.job.job_id for handle in handles))  # SIGTERM, and later SIGKILL
        self._active.difference_update(handles)

    def _forget(self, handle: Submitted) -> None:
        self._active.remove(handle)
        handle.job.paths.submitted_pickle.unlink(missing_ok=True)  # it can hold a whole data set

    def _ask_squeue(self) -> None:
        listing = _command(
            "squeue", "--noheader", "--all", f"--user={os.getuid()}", "--states=all", "--format=%i %T"
        )
        self._asked_at = time.monotonic()
        if listing is None:  # a busy controller says nothing about the jobs
            return
        states = dict(line.strip().partition(" ")[::2] for line in listing.splitlines())
        for handle in self._active:
            handle.state = states.get(handle.job.job_id, "GONE")
            ended = handle.state == "GONE" or handle.state in _ENDED
            handle.seen_ended = handle.seen_ended + 1 if ended else 0


def _read_outcome(handle: Submitted) -> Outcome | None:
    job = handle.job
    see_log = f"(log: {job.paths.stderr if job.paths.stderr.exists() else job.paths.stdout})"
    if job.paths.result_pickle.exists():
        try:
            return job.result()
        except RuntimeError:  # the job's own errors are outcomes, so this one came before it began
            return Failed.of(RunError(f"Slurm job {job.job_id} could not start {handle.label} {see_log}"))
    if handle.seen_ended >= 2:  # a shared file system can show a result late
        return Lost(f"Slurm job {job.job_id} is {handle.state} and left no result {see_log}")
    return None


def _command(*words: str) -> str | None:
    """The output of a Slurm command, or None if it failed."""
    # Variables such as SQUEUE_PARTITION are filters, which could hide our jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.run(words, env=env, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None


@contextmanager
def _outside_own_job() -> Iterator[None]:
    """Hides the Slurm job that the study itself may run in, whose limits `srun` would apply to a trial."""
    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    kept = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
    with _submitit().helpers.clean_env():
        os.environ.update(kept)
        yield


def _submitit() -> ModuleType:
    return require("submitit", "slurm", 'executor = "slurm"')


def _check_folder(folder: Location) -> None:
    if is_remote(folder):
        raise InputError(f"Slurm cannot write its logs to {folder}: use a folder that all nodes can see")
    path = os.path.abspath(folder)
    for character in "%\\\n":
        if character in path:
            raise InputError(f"Slurm gives {character!r} in a path a meaning of its own: rename {path}")


def _make_executor(options: Mapping[str, object], folder: Path) -> "submitit.SlurmExecutor":
    executor_class = _submitit().SlurmExecutor
    parameters = _parameters(options, known=executor_class._valid_parameters())
    for command in COMMANDS:
        if shutil.which(command) is None:
            raise InputError(f'executor = "slurm" needs Slurm\'s {command}, which is not on the PATH')
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    python = shlex.join(["env", f"{WORKER_VARIABLE}=1", f"PYTHONPATH={path}", sys.executable])
    executor = executor_class(folder, python=python)
    try:
        executor.update_parameters(**parameters)
    except (TypeError, ValueError) as error:
        raise InputError(f"submitit cannot use the [slurm] table: {error}") from error
    return executor


def _parameters(options: Mapping[str, object], known: Collection[str]) -> dict[str, object]:
    """The user's options over our defaults, under submitit's names."""
    for key, value in options.items():
        if key not in known and key != "gpus":
            raise InputError(f"unknown key slurm.{key}. {suggestion(key, [*known, 'gpus'])}")
        if key in ("nodes", "ntasks_per_node") and value != 1:
            raise InputError(f"slurm.{key} must be 1, as a trial is one process. Set workers instead")
        if key in ("setup", "teardown", "srun_args") and not isinstance(value, list):
            raise InputError(f"slurm.{key} must be a list of strings")
    if "gpus" in options and "gpus_per_node" in options:
        raise InputError("slurm.gpus is another name for slurm.gpus_per_node: set one of them")
    flags = options.get("additional_parameters", {})
    if not isinstance(flags, Mapping):
        raise InputError("slurm.additional_parameters must be a table of sbatch's options")
    return {
        "job_name": "jaxgate",
        "time": None,  # the partition's limit, where submitit would ask for 5 minutes
        "signal_delay_s": 0,  # a job may use all its time
        **{"gpus_per_node" if key == "gpus" else key: value for key, value in options.items()},
        "additional_parameters": {"no-requeue": True, **flags},  # a lost job is submitted anew
    }


def _run_on_node(work: PackedJob) -> Outcome:
    # submitit ignores SIGTERM and requeues on its warning signal. Here both ask the job to stop.
    warning = signal.Signals[f"SIG{_submitit().JobEnvironment.USR_SIG}"]
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(warning, lambda _number, _frame: signal.raise_signal(signal.SIGTERM))
    return outcome_of(work)
