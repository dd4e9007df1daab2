"""Checks jaxgate under a real Slurm: each task's GPUs, a run over two nodes, and a study's jobs.

The run and the study are each killed once. It needs root, the `slurm` extra, and Debian's slurm-wlm, munge
and iproute2. Start it from a clone, as `python -m scripts.check_slurm`.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import chex

from jaxgate.study import Trial, run_study
from scripts.check_kills import outcome_of
from scripts.local_services import enter_own_network, wait_for
from scripts.slurm_cluster import PROGRAMS, output_of, two_node_slurm

NAME_OWN_GPUS = """
import os
from jaxgate._io.machine import visible_gpus
from jaxgate.devices.hosts import gpus_of_this_task
gpus = visible_gpus()
for place in gpus_of_this_task(os.environ, len(gpus)):
    print(f"{os.environ['SLURM_NODEID']}:{gpus[place]}")
"""
WAYS_TO_LAUNCH = (
    "--ntasks-per-node=1 --gres=gpu:2",
    "--ntasks-per-node=2 --gres=gpu:2",
    "--ntasks-per-node=1 --gpus-per-task=2",
    "--ntasks-per-node=2 --gpus-per-task=1",
    "--ntasks-per-node=2 --gres=gpu:2 --gpu-bind=single:1",
)
RUN = (
    *("digits", "model.norm=iebn", "model.width=4", "train.epochs=6", "data.train_limit=400"),
    *("train.batch_size=64", "checkpoint.every_steps=5"),
)


def check_gpus(folder: Path) -> None:
    """However the tasks are launched, each GPU goes to exactly one of them."""
    for flags in WAYS_TO_LAUNCH:
        taken = output_of("srun", "--nodes=2", *flags.split(), sys.executable, "-c", NAME_OWN_GPUS).split()
        if sorted(taken) != ["0:0", "0:1", "1:0", "1:1"]:
            sys.exit(f"With {flags}, the tasks took these GPUs, as node:GPU: {taken}")
        print(f"srun {flags}: each of the 4 GPUs went to one task.")


def check_run(folder: Path) -> None:
    """A run whose batch is sharded over two nodes is killed, and resumes to the bits of an unbroken one."""

    def srun(out: str) -> list[str]:
        # This launcher is the command line, with the CPU's collectives kept on loopback.
        jaxgate = [sys.executable, "-m", "tests.training.launch", "train", *RUN, "--distributed"]
        return ["srun", "--nodes=2", "--ntasks-per-node=1", *jaxgate, "--out", str(folder / out)]

    subprocess.run(srun("unbroken"), check=True)
    with subprocess.Popen(srun("killed")) as job:
        wait_for(lambda: any(folder.glob("killed/seeds/*/step_*/manifest.json")), "a checkpoint", folder)
        # Only a step gets SIGKILL at once. A whole job gets SIGTERM first, and the run would save and stop.
        step = output_of("squeue", "--steps", "--noheader", "--format=%i")
        output_of("scancel", "--signal=KILL", step)
    if job.returncode == 0 or (folder / "killed" / "results.json").exists():
        sys.exit("The run ended before it could be killed.")
    if job.returncode != 128 + signal.SIGKILL:
        sys.exit(f"The run ended with the status {job.returncode}, and not by SIGKILL.")
    subprocess.run(srun("killed"), check=True)
    chex.assert_trees_all_equal(outcome_of(folder / "killed")[0], outcome_of(folder / "unbroken")[0])
    print("The run that was killed resumed to the same bits.")


def objective(trial: Trial) -> float:
    """A noisy loss. Under Slurm, the first try at one trial is killed."""
    marker = Path(trial.folder) / "killed"
    is_victim = trial.settings["level"] == 0.5 and trial.seed == 1 and trial.split == "test"
    if is_victim and "SLURM_JOB_ID" in os.environ and not marker.exists():
        marker.write_text(os.environ["SLURM_JOB_ID"])
        subprocess.run(["scancel", "--full", "--signal=KILL", os.environ["SLURM_JOB_ID"]], check=True)
        while True:  # Slurm's SIGCONT comes first, and ends a pause since submitit handles it
            signal.pause()
    return random.Random(f"{trial.settings['level']} {trial.seed}").gauss(trial.settings["level"], 0.01)


def _job_states() -> list[str]:
    return output_of("squeue", "--noheader", "--states=all", "--sort=i", "--format=%i %T").splitlines()


def check_study(folder: Path) -> None:
    """A study, one of whose jobs is killed, gives the comparisons of a local one."""
    study = {
        "objective": objective,
        "metric": "loss",
        "direction": "minimize",
        "arms": {"old": {"level": 1.0}, "new": {"level": 0.5}},
        "seeds": 4,
    }
    expected = run_study(study, folder / "local", progress=False)["comparisons"]
    out = folder / "a study's folder"
    earlier_jobs = len(_job_states())
    on_slurm = {"executor": "slurm", "workers": 2, "slurm": {"partition": "main", "time": 5}}
    comparisons = run_study(study | on_slurm, out)["comparisons"]
    states = _job_states()[earlier_jobs:]

    killed = [marker.read_text() for marker in out.rglob("killed")]
    print(f"Jobs: {', '.join(states)}. Killed: {', '.join(killed) or 'none'}.")
    if len(killed) != 1 or len(states) != 9:
        sys.exit("Expected 9 jobs: one for each of 8 trials, and one more for the trial that was killed.")
    if not expected or comparisons != expected:
        sys.exit(f"The comparisons differ.\nLocal: {expected}\nSlurm: {comparisons}")
    print("The comparisons equal those of the local run.")


def main() -> None:
    checks = {"gpus": check_gpus, "run": check_run, "study": check_study}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    only = parser.parse_args().only
    enter_own_network(PROGRAMS, "apt-get install slurm-wlm munge iproute2")
    with tempfile.TemporaryDirectory(prefix="jaxgate-slurm-") as folder, two_node_slurm(Path(folder)):
        print(output_of("sinfo", "--version"))
        for name in [only] if only else checks:
            checks[name](Path(folder))


if __name__ == "__main__":
    main()
