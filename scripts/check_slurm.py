"""Runs a study through a real one-node Slurm, kills one of its jobs, and compares it with a local run.

Needs root, the `slurm` extra, and Debian's slurm-wlm, munge and iproute2. The daemons run in a network
namespace of their own, with their configuration and state in a temporary folder.
"""

import argparse
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxgate.study import Trial, run_study

PROGRAMS = ("unshare", "ip", "munged", "slurmctld", "slurmd", "sbatch")
CONFIGURATION = """\
ClusterName=check
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes={host} Default=YES State=UP
"""


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


def _wait_for(condition: Callable[[], bool], what: str, folder: Path) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            logs = [f"--- {log.name}\n{log.read_text()[-2000:]}" for log in sorted(folder.glob("*.log"))]
            sys.exit("\n".join([f"Waited in vain for {what}.", *logs]))
        time.sleep(0.2)


@contextmanager
def _daemon(folder: Path, *command: str) -> Iterator[None]:
    with (folder / f"{command[0]}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, start_new_session=True)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextmanager
def one_node_slurm(folder: Path) -> Iterator[None]:
    """Runs munge and Slurm, and points Slurm's commands at them. Call it in a new network namespace."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # With 127.0.0.1 alone, getaddrinfo tells Slurm that the machine has no IPv4.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    folder.chmod(0o755)  # munged refuses a socket that not everyone can reach

    munge_files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as daemons:
        munged = ("munged", "--foreground", f"--socket={folder}/munge.socket", *munge_files)
        daemons.enter_context(_daemon(folder, *munged))
        _wait_for((folder / "munge.socket").exists, "munged's socket", folder)
        daemons.enter_context(_daemon(folder, "slurmctld", "-D"))
        daemons.enter_context(_daemon(folder, "slurmd", "-D"))
        _wait_for(lambda: _output("sinfo", "--noheader", "--format=%T") == "idle", "an idle node", folder)
        try:
            yield
        finally:
            _output("scancel", "--partition=main")
            _wait_for(lambda: not _output("squeue", "--noheader"), "an empty queue", folder)


def objective(trial: Trial) -> float:
    """A noisy loss. Under Slurm, the first try at one trial is killed."""
    marker = Path(trial.folder) / "killed"
    is_victim = trial.settings["level"] == 0.5 and trial.seed == 1 and trial.split == "test"
    if is_victim and "SLURM_JOB_ID" in os.environ and not marker.exists():
        marker.write_text(os.environ["SLURM_JOB_ID"])
        subprocess.run(["scancel", "--full", "--signal=KILL", os.environ["SLURM_JOB_ID"]], check=True)
        signal.pause()
    return random.Random(f"{trial.settings['level']} {trial.seed}").gauss(trial.settings["level"], 0.01)


def _check(folder: Path) -> None:
    study = {
        "objective": objective,
        "metric": "loss",
        "direction": "minimize",
        "arms": {"old": {"level": 1.0}, "new": {"level": 0.5}},
        "seeds": 4,
    }
    expected = run_study(study, folder / "local", progress=False)["comparisons"]
    out = folder / "a study's folder"
    with one_node_slurm(folder):
        print(_output("sinfo", "--version"))
        on_slurm = {"executor": "slurm", "workers": 2, "slurm": {"partition": "main", "time": 5}}
        comparisons = run_study(study | on_slurm, out)["comparisons"]
        states = _output("squeue", "--noheader", "--states=all", "--sort=i", "--format=%i %T").splitlines()

    killed = [marker.read_text() for marker in out.rglob("killed")]
    print(f"Jobs: {', '.join(states)}. Killed: {', '.join(killed) or 'none'}.")
    if len(killed) != 1 or len(states) != 9:
        sys.exit("Expected 9 jobs: one for each of 8 trials, and one more for the trial that was killed.")
    if not expected or comparisons != expected:
        sys.exit(f"The comparisons differ.\nLocal: {expected}\nSlurm: {comparisons}")
    print("The comparisons equal those of the local run.")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if missing := [program for program in PROGRAMS if shutil.which(program) is None]:
        sys.exit(f"Not found: {', '.join(missing)}. Run: apt-get install slurm-wlm munge iproute2")
    if os.geteuid() != 0:
        sys.exit("Slurm's daemons and their network namespace need root.")
    if os.environ.get("CHECK_SLURM_PID") != str(os.getpid()):  # exec keeps the process id
        env = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        command = ["unshare", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, env | {"CHECK_SLURM_PID": str(os.getpid())})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemons are stopped
    with tempfile.TemporaryDirectory(prefix="jaxgate-slurm-") as folder:
        _check(Path(folder))


if __name__ == "__main__":
    main()
