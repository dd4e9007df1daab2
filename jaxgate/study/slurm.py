"""Runs each job as a Slurm job, through submitit.

A job's state comes from `squeue`. submitit would ask `sacct`, which needs Slurm's accounting, and it takes
a preempted job for one that is still to run.
"""

import json
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from jaxgate._io.storage import Location, is_remote, write_file
from jaxgate.errors import InputError, RunError, require, suggestion
from jaxgate.study.jobs import WORKER_VARIABLE, Ending, Job, pack
from jaxgate.study.workers import run_packed

if TYPE_CHECKING:
    import submitit

log = logging.getLogger(__name__)

MAX_QUEUED = 100  # jobs at once when `workers` is not set, as clusters limit what one user may queue
SQUEUE_SECONDS = 10.0
PATIENCE = 60  # the times in a row that the controller may fail to answer, some 10 minutes
COMMANDS = ("sbatch", "srun", "squeue", "scancel")
_EVICTED = {"BOOT_FAIL", "CANCELLED", "DEADLINE", "GONE", "NODE_FAIL", "PREEMPTED", "TIMEOUT"}
_ENDED = _EVICTED | {"COMPLETED", "FAILED", "OUT_OF_MEMORY"}
_BUSY = re.compile(
    "timed out|unable to contact|temporar|try again|busy|connection|zero bytes|MaxSubmit", re.I
)


@dataclass(eq=False)
class Submitted:
    """One try at a job."""

    job_id: str
    folder: Path  # of its script, its logs and its ending
    ticket: Path  # names it while it may be alive, so that a restarted study waits for it
    seen_ended: int = 0  # by how many answers of squeue in a row
    state: str = "PENDING"


class Slurm:
    """A `Backend` that submits one Slurm job for each try. Making one only checks the options."""

    def __init__(self, options: Mapping[str, object], folder: Location) -> None:
        _check_folder(folder)
        self._root = Path(folder)
        # Files are named by job id, and ids can repeat, so each command has a folder of its own.
        self._folder = self._root / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self._executor = _make_executor(options, self._folder)
        flags = self._executor.parameters["additional_parameters"]
        self._clusters = [f"--clusters={flags[key]}" for key in ("clusters", "cluster") if key in flags]
        self._active: set[Submitted] = set()
        self._states: dict[str, str] | None = None  # by job id, as squeue last gave them
        self._asked_at = time.monotonic()
        self._unanswered = 0

    def choose(self, jobs: list[Job]) -> Job:
        return jobs[0]

    def start(self, job: Job) -> Submitted:
        self._root.mkdir(parents=True, exist_ok=True)
        self._root.chmod(0o700)  # a job's pickle holds the objective and its data
        ticket = self._root / "live" / f"{job.key}.json"
        handle = self._adopted(ticket)
        if handle is None:
            handle = Submitted(self._submit(job), self._folder, ticket)
            write_file(ticket, json.dumps([handle.job_id, self._folder.name]))
        self._active.add(handle)
        return handle

    def _adopted(self, ticket: Path) -> Submitted | None:
        """The job that an earlier command submitted for this very work, if it is still alive."""
        if not ticket.exists():
            return None
        while self._states is None:
            self._ask_squeue()
            time.sleep(SQUEUE_SECONDS * (self._states is None))
        job_id, folder = json.loads(ticket.read_text())
        handle = Submitted(job_id, self._root / Path(folder).name, ticket)
        if self._states.get(job_id, "GONE") not in _ENDED:
            return handle
        self._forget(handle)
        return None

    def _submit(self, job: Job) -> str:
        work = pack(job.work, job.label)
        for tries in range(1, PATIENCE + 1):
            try:
                with _outside_own_job():
                    return self._executor.submit(_run_on_node, work, job.timeout, self._folder).job_id
            except (RuntimeError, OSError) as error:
                if tries == PATIENCE or not _BUSY.search(str(error)):
                    raise RunError(f"cannot submit {job.label} to Slurm: {error}") from error
                log.warning("Slurm is busy, so %s waits to be submitted", job.label)
                time.sleep(SQUEUE_SECONDS * min(1, tries / 5))
        raise AssertionError

    def poll(self, handle: Submitted) -> Ending | None:
        if time.monotonic() - self._asked_at >= SQUEUE_SECONDS:
            self._ask_squeue()
        stored, logs = (
            handle.folder / f"{handle.job_id}.json",
            f"(logs: {handle.folder / handle.job_id}_0_log.*)",
        )
        if stored.exists():
            ending = Ending(*json.loads(stored.read_text()))
        elif handle.seen_ended < 2:  # a shared file system can show a result late
            return None
        elif (handle.folder / f"{handle.job_id}_0_result.pkl").exists():
            ending = Ending("RunError", f"Slurm job {handle.job_id} could not start {logs}")
        else:
            how = "evicted" if handle.state in _EVICTED else "lost"
            ending = Ending(how, f"Slurm job {handle.job_id} is {handle.state} and left no result {logs}")  # type: ignore[arg-type]
        self._forget(handle)
        return ending

    def wait(self) -> None:
        time.sleep(0.2)

    def withdraw(self, handles: Collection[Submitted]) -> None:
        self._command("scancel", "--state=PENDING", *(handle.job_id for handle in handles))

    def stop(self, handles: Collection[Submitted]) -> None:
        # SIGTERM, and later SIGKILL. Jobs that cannot be reached are left to the next command.
        if (
            not self._unanswered
            and not self._command("scancel", *(each.job_id for each in handles)).returncode
        ):
            for handle in handles:
                self._forget(handle)

    def _forget(self, handle: Submitted) -> None:
        self._active.discard(handle)
        for path in (handle.ticket, *handle.folder.glob(f"{handle.job_id}_*.pkl")):
            path.unlink(missing_ok=True)

    def _ask_squeue(self) -> None:
        listing = self._command(
            "squeue", "--noheader", "--all", f"--user={os.getuid()}", "--states=all", "--format=%i %T"
        )
        self._asked_at = time.monotonic()
        self._unanswered = self._unanswered + 1 if listing.returncode else 0
        if self._unanswered >= (PATIENCE if self._states is not None else PATIENCE // 10):
            raise RunError(
                f"squeue has failed {self._unanswered} times in a row ({listing.stderr.strip()[-200:]}), so "
                "a lost job would go unseen. The jobs go on: repeat the command once squeue works"
            )
        if not listing.returncode:
            self._states = dict(line.strip().partition(" ")[::2] for line in listing.stdout.splitlines())
            for handle in self._active:
                state = self._states.get(handle.job_id, "GONE")
                handle.state = handle.state if state == "GONE" and handle.state in _ENDED else state
                handle.seen_ended = handle.seen_ended + 1 if state in _ENDED else 0

    def _command(self, name: str, *words: str) -> subprocess.CompletedProcess[str]:
        # Variables such as SQUEUE_PARTITION are filters, which could hide our jobs.
        env = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
        command = [name, *self._clusters, *words]
        with suppress(OSError, subprocess.TimeoutExpired):
            return subprocess.run(command, env=env, capture_output=True, text=True, check=False, timeout=60)
        return subprocess.CompletedProcess(command, 1, "", "no answer")


@contextmanager
def _outside_own_job() -> Iterator[None]:
    """Hides the Slurm job that the study itself may run in, whose limits `srun` would apply to a trial."""
    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    kept = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("SLURM_CONF", "SLURM_CLUSTERS", "SBATCH_"))
    }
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


def _run_on_node(work: bytes, timeout: float | None, folder: Path) -> None:
    # submitit ignores SIGTERM and requeues on its warning signal. Here both ask the job to stop.
    warning = signal.Signals[f"SIG{_submitit().JobEnvironment.USR_SIG}"]
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(warning, lambda _number, _frame: signal.raise_signal(signal.SIGTERM))
    job_id = os.environ["SLURM_JOB_ID"]
    (folder / f"{job_id}_submitted.pkl").unlink(missing_ok=True)
    write_file(folder / f"{job_id}.json", json.dumps(run_packed(work, timeout)))
