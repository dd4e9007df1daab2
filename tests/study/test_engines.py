import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import pytest
from etils import epath

from jaxgate.errors import InputError, Interrupted, RunError
from jaxgate.study import slurm, workers
from jaxgate.study.engines import open_engine
from jaxgate.study.jobs import Job

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or a process's cores")


def task(work, **options):
    return Job("iebn, seed 3; $(touch label) %j", lambda: work() and None, **options)


def ran(engine, jobs):
    return [job for job, _ in engine.run(jobs)]


def check_engine(executor, workers, options, folder="unused"):
    with open_engine(executor, workers, options, folder):
        pass


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def note(path, text="x"):
    with path.open("a") as file:
        file.write(f"{text}\n")


def notes(path):
    return path.read_text().split() if path.exists() else []


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def raiser(error):
    def work():
        raise error

    return task(work)


def dies(path, times):
    def work():
        note(path)
        if len(notes(path)) <= times:
            os.kill(os.getpid(), signal.SIGKILL)

    return task(work)


def saves_on_sigterm(folder):
    """Acts as the trainer does."""

    def work():
        asked = []
        signal.signal(signal.SIGTERM, lambda number, _: asked.append(number))
        note(folder / "started", os.getpid())
        wait_for(lambda: asked)
        note(folder / "saved")
        raise Interrupted(asked[0])

    return task(work)


def test_jobs_may_run_in_this_process(tmp_path):
    calls = []
    jobs = [task(lambda index=index: calls.append(index)) for index in range(3)]
    with open_engine("here", 1, {"partition": "ignored"}, tmp_path) as engine:
        assert ran(engine, jobs) == jobs
        with pytest.raises(KeyError):
            list(engine.run([raiser(KeyError()), *jobs]))
    assert calls == [0, 1, 2] and not list(tmp_path.iterdir())


class TestExecutor:
    def test_workers_limits_the_jobs_in_flight_and_the_executor_stays_open(self, tmp_path):
        submitted, pair = [], threading.Barrier(2, timeout=120)

        class Counting(ThreadPoolExecutor):
            def submit(self, *arguments):
                assert sum(not future.done() for future in submitted) < 2
                submitted.append(super().submit(*arguments))
                return submitted[-1]

        with Counting(8) as pool:
            with open_engine(pool, 2, {}, tmp_path) as engine:
                assert list(engine.run([])) == []
                assert len(list(engine.run([task(pair.wait) for _ in range(6)]))) == 6
            assert pool.submit(int).result() == 0

    def test_an_error_withdraws_the_queue_and_waits_for_the_rest(self, tmp_path):
        futures = []

        class Recording(ThreadPoolExecutor):
            def submit(self, *arguments):
                futures.append(super().submit(*arguments))
                return futures[-1]

        def hold():
            wait_for(lambda: len(futures) == 4 and futures[-1].cancelled())

        slow, ended = task(hold), []
        jobs = [slow, raiser(InputError("no such key")), task(hold), task(lambda: note(tmp_path / "late"))]
        with (
            Recording(2) as pool,
            open_engine(pool, None, {}, tmp_path) as engine,
            pytest.raises(InputError, match=r"^no such key$"),
        ):
            for job, _ in engine.run(jobs):
                ended.append(job)
        assert any(job is slow for job in ended) and not notes(tmp_path / "late")

    def test_a_standard_process_pool_takes_closures_and_its_death_names_the_job(self, tmp_path):
        with (
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
            open_engine(pool, None, {}, tmp_path) as engine,
        ):
            list(engine.run([task(lambda: note(tmp_path / "flag", os.environ.get("JAXGATE_WORKER")))]))
            with pytest.raises(RunError, match="could not run iebn, seed 3"):
                list(engine.run([dies(tmp_path / "tries", 1)]))
            with pytest.raises(RunError, match="refused iebn, seed 3"):
                list(engine.run([task(int)]))
        assert notes(tmp_path / "flag") == ["None"]


class TestShares:
    @pytest.fixture(autouse=True)
    def machine(self, monkeypatch, tmp_path):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 4, 5, 9}, raising=False)
        monkeypatch.setattr(workers, "core_count", lambda: 5)
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in ("CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_PREALLOCATE", *workers.THREAD_VARIABLES):
            monkeypatch.delenv(name, raising=False)

    @staticmethod
    def values(count, name):
        return [share.variables.get(name) for share in workers.share_machine(count)]

    def test_cores_and_threads(self, monkeypatch):
        assert [share.cores for share in workers.share_machine(2)] == [[2, 3], [4, 5, 9]]
        assert [share.cores for share in workers.share_machine(10)] == [
            [core] for core in (2, 2, 3, 3, 4, 4, 5, 5, 9, 9)
        ]
        assert self.values(10, "OMP_NUM_THREADS") == ["1"] * 10
        for chosen, given in (("64", "2"), ("1", "1")):
            monkeypatch.setenv("OMP_NUM_THREADS", chosen)
            assert self.values(2, "OMP_NUM_THREADS") == [given] * 2

    def test_gpus(self, monkeypatch, tmp_path):
        assert self.values(2, "CUDA_VISIBLE_DEVICES") == [None, None]
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        assert self.values(3, "CUDA_VISIBLE_DEVICES") == ["GPU-a", "GPU-b", "GPU-a"]
        assert self.values(3, "XLA_PYTHON_CLIENT_PREALLOCATE") == ["false", None, "false"]
        assert self.values(3, "XLA_PYTHON_CLIENT_MEM_FRACTION") == ["0.375", None, "0.375"]
        assert self.values(2, "XLA_PYTHON_CLIENT_PREALLOCATE") == [None] * 2
        for listed, given in (("5, 7,1", ["5", "7"]), ("", [None, None]), ("-1", [None, None])):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
            assert self.values(2, "CUDA_VISIBLE_DEVICES") == given


@linux_only
class TestLocalWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
            with open_engine("local", 2, {}, "unused") as engine:
                yield engine

    def test_each_has_its_share_and_is_kept(self, engine, tmp_path):
        def report():
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
            names = ("CUDA_VISIBLE_DEVICES", "JAXGATE_WORKER", "OMP_NUM_THREADS")
            note(
                tmp_path / "seen", ":".join([*(os.environ[name] for name in names), cores, str(os.getpid())])
            )

        before = os.sched_getaffinity(0)
        for _ in range(2):
            jobs = [task(report) for _ in range(3)]
            assert sorted(map(id, ran(engine, jobs))) == sorted(map(id, jobs))
        seen = sorted(line.split(":")[:4] for line in set(notes(tmp_path / "seen")))
        assert seen == [
            [gpu, "1", share.variables["OMP_NUM_THREADS"], ",".join(map(str, share.cores))]
            for gpu, share in zip("57", workers.share_machine(2), strict=True)
        ]
        assert os.sched_getaffinity(0) == before and "JAXGATE_WORKER" not in os.environ

    def test_the_path_and_working_folder_follow_the_parent(self, engine, tmp_path, monkeypatch):
        (tmp_path / "code").mkdir()
        (tmp_path / "code" / "own_module.py").write_text("def work():\n    open('made', 'w').close()\n")
        monkeypatch.syspath_prepend(tmp_path / "code")
        monkeypatch.chdir(tmp_path)
        list(engine.run([task(__import__("own_module").work)]))
        assert (tmp_path / "made").exists()

    @pytest.mark.parametrize("error", [InputError("100% wrong"), RunError("disk full")])
    def test_an_error_keeps_its_type_and_message(self, engine, error):
        with pytest.raises(type(error)) as caught:
            list(engine.run([raiser(error)]))
        assert str(caught.value) == str(error) and ", in work\n" in str(caught.value.__cause__)

    def test_what_cannot_be_pickled(self, engine):
        class OddError(Exception):
            def __init__(self, first, second):
                super().__init__(f"{first} and {second}")

        def work():
            raise OddError(1, 2)

        with pytest.raises(RunError, match=r"^OddError: 1 and 2$"):
            list(engine.run([task(work)]))
        with pytest.raises(InputError, match=r"iebn, seed 3.* cannot be sent"):
            list(engine.run([task(threading.Lock().acquire)]))

    def test_after_an_error_jobs_in_flight_finish_and_no_other_starts(self, engine, tmp_path, monkeypatch):
        monkeypatch.setattr(workers.Workers, "withdraw", lambda *_: note(tmp_path / "failed"))
        slow, ended = task(lambda: wait_for((tmp_path / "failed").exists)), []
        with pytest.raises(InputError, match="first"):
            for job, _ in engine.run(
                [slow, raiser(InputError("first")), task(lambda: note(tmp_path / "late"))]
            ):
                ended.append(job)
        assert ended == [slow] and not notes(tmp_path / "late")

    def test_a_killed_job_starts_again_and_its_children_end(self, engine, tmp_path):
        def victim():
            if notes(tmp_path / "child"):
                return note(tmp_path / "resumed")
            note(tmp_path / "child", subprocess.Popen(["sleep", "600"], close_fds=False).pid)
            os.kill(os.getpid(), signal.SIGKILL)

        def bystander():
            note(tmp_path / "bystander")
            wait_for((tmp_path / "resumed").exists)

        assert len(list(engine.run([task(victim), task(bystander)]))) == 2
        assert len(notes(tmp_path / "bystander")) == 1
        wait_for(lambda: is_gone(*notes(tmp_path / "child")))

    def test_three_deaths_are_an_error(self, engine, tmp_path):
        with pytest.raises(RunError, match=r"iebn, seed 3.* 3 tries.* signal 9"):
            list(engine.run([dies(tmp_path / "tries", 9)]))
        assert len(notes(tmp_path / "tries")) == 3

    def test_closing_a_batch_stops_its_jobs_even_if_it_ignores_sigterm(self, engine, tmp_path, monkeypatch):
        def deaf():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            note(tmp_path / "pid", os.getpid())
            time.sleep(600)

        monkeypatch.setattr(workers, "GRACE_SECONDS", 0.05)
        abandoned = engine.run([task(lambda: wait_for(lambda: notes(tmp_path / "pid"))), task(deaf)])
        next(abandoned)
        abandoned.close()
        assert len(list(engine.run([task(int)]))) == 1
        assert is_gone(*notes(tmp_path / "pid"))

    def test_a_time_limit_ends_a_job_with_its_children(self, engine, tmp_path):
        def hangs():
            note(tmp_path / "child", subprocess.Popen(["sleep", "600"]).pid)
            time.sleep(600)

        ((_, ending),) = engine.run([task(hangs, timeout=2)])
        assert ending.how == "timeout"
        wait_for(lambda: is_gone(*notes(tmp_path / "child")))

    def test_a_job_that_may_fail_may_also_keep_dying(self, engine, tmp_path):
        job = dies(tmp_path / "tries", 9)
        job.may_fail = True
        assert [ending.how for _, ending in engine.run([job])] == ["TrialError"]

    def test_jobs_of_one_run_never_overlap_and_another_run_fills_the_gap(self, engine, tmp_path):
        def first():
            wait_for((tmp_path / "other").exists)
            note(tmp_path / "order", "first")

        jobs = [task(first, run="a"), task(lambda: note(tmp_path / "order", "second"), run="a")]
        ran(engine, [*jobs, task(lambda: note(tmp_path / "other"), run="b")])
        assert notes(tmp_path / "order") == ["first", "second"]


SCRIPT = """
import os, signal, sys, time
from jaxgate.errors import Interrupted
from jaxgate.study.engines import Job, open_engine

def save(number, frame):
    open("saved", "w").close()
    raise Interrupted(number)

class Work:
    def __init__(self, saves):
        self.saves = saves
    def __call__(self):
        if self.saves:
            signal.signal(signal.SIGTERM, save)
        os.write(1, f"{os.getpid()}\\n".encode())
        for step in range(6000):  # Python would miss a signal that came just as one long sleep began
            time.sleep(0.1)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with open_engine("local", 2, {}, "unused") as engine:
        list(engine.run([Job("a", Work(True)), Job("b", Work(False))]))
except KeyboardInterrupt:
    sys.exit(130)
"""


@contextmanager
def running_script(folder):
    (folder / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "script.py"], cwd=folder, process_group=0, **pipes) as parent:
        try:
            yield parent, [int(parent.stdout.readline()) for _ in range(2)]
        finally:
            parent.kill()


@linux_only
def test_ctrl_c_lets_workers_save_and_prints_nothing(tmp_path):
    with running_script(tmp_path) as (parent, workers):
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate(timeout=120) == ("", "")
    assert parent.returncode == 130 and (tmp_path / "saved").exists() and all(map(is_gone, workers))


@linux_only
def test_workers_end_with_a_killed_parent(tmp_path):
    with running_script(tmp_path) as (parent, workers):
        parent.kill()
        wait_for(lambda: all(map(is_gone, workers)))


# Slurm's commands for one machine. submitit's real job script runs, and a job's id is its process id.
STAND_INS = {
    "sbatch": """
        if [ -e "$JOBS.busy" ]; then rm "$JOBS.busy"; echo "Socket timed out" >&2; exit 1; fi
        if grep -q partition=missing "$1"; then echo "invalid partition" >&2; exit 1; fi
        script=$(cat "$1")
        setsid bash -c "export SLURM_JOB_ID=\\$\\$; $script" >/dev/null 2>&1 &
        echo $! >>"$JOBS"; echo "Submitted batch job $!"
    """,
    "srun": 'shift 5; exec "$@"',
    "squeue": """
        echo "$@" >"$JOBS.words"
        if [ -e "$JOBS.down" ]; then echo "no controller" >&2; exit 1; fi
        if [ ! -e "$JOBS.asked" ]; then touch "$JOBS.asked"; exit 1; fi
        for id in $(cat "$JOBS"); do
            grep -qs '^State:.[^Z]' /proc/$id/status && echo "$id RUNNING" || echo "$id PREEMPTED"
        done
    """,
    "scancel": '[ "$1" = --state=PENDING ] || for id; do kill -TERM -- -$id; done',
}


@linux_only
class TestSlurm:
    @pytest.fixture(autouse=True)
    def cluster(self, tmp_path_factory, monkeypatch):
        pytest.importorskip("submitit")
        folder = tmp_path_factory.mktemp("bin")
        for name, text in STAND_INS.items():
            (folder / name).write_text(f"#!/bin/bash\n{text}\n")
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        monkeypatch.setenv("JOBS", str(folder / "jobs"))
        monkeypatch.setattr(slurm, "SQUEUE_SECONDS", 0.1)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"partiton": "a"}, "Did you mean 'partition'"),
            ({"nodes": 2}, "must be 1"),
            ({"setup": "module load cuda"}, "must be a list"),
            ({"setup": [1]}, "cannot use"),
            ({"gpus": 1, "gpus_per_node": 2}, "set one"),
            ({"additional_parameters": 1}, "must be a table"),
        ],
    )
    def test_wrong_options(self, options, message):
        with pytest.raises(InputError, match=message):
            check_engine("slurm", None, options)

    @pytest.mark.parametrize(
        ("folder", "message"), [("gs://bucket/study", "all nodes can see"), ("top 5%j", "'%' in a path")]
    )
    def test_wrong_folders(self, folder, message):
        with pytest.raises(InputError, match=message), open_engine("slurm", 1, {}, epath.Path(folder)):
            pass

    def test_what_is_missing_is_named_and_nothing_is_written(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        check_engine("slurm", 2, {"time": 5}, tmp_path / "logs")
        monkeypatch.setenv("PATH", str(tmp_path))
        with pytest.raises(InputError, match="sbatch"):
            check_engine("slurm", 2, {})
        monkeypatch.setitem(sys.modules, "submitit", None)
        with pytest.raises(InputError, match="'slurm' extra"):
            check_engine("slurm", 2, {})
        assert not list(tmp_path.iterdir())

    def test_a_refused_submission(self, tmp_path):
        with (
            open_engine("slurm", 2, {"partition": "missing"}, tmp_path) as engine,
            pytest.raises(RunError, match=r"iebn, seed 3.*invalid partition"),
        ):
            list(engine.run([task(int)]))

    def test_a_lost_job_is_submitted_again_and_an_error_comes_back(self, tmp_path):
        def work():
            raise InputError(f"worker {os.environ['JAXGATE_WORKER']}")

        logs = tmp_path / "my study's logs"
        with open_engine("slurm", None, {"gpus": 1, "time": 30}, epath.Path(logs)) as engine:
            job = dies(tmp_path / "tries", 1)
            assert ran(engine, [job]) == [job]
            with pytest.raises(InputError, match=r"^worker 1$"):
                list(engine.run([task(work)]))
        scripts = [path.read_text() for path in logs.glob("*/*_submission.sh")]
        assert len(scripts) == 3 and not any(
            "iebn" in text for text in [*scripts, *map(str, logs.rglob("*"))]
        )
        assert all(
            f"#SBATCH --{flag}\n" in scripts[0] for flag in ("gpus-per-node=1", "time=30", "no-requeue")
        )

    def test_an_interrupt_cancels_the_jobs(self, tmp_path):
        jobs = [task(lambda: wait_for(lambda: notes(tmp_path / "started"))), saves_on_sigterm(tmp_path)]
        with pytest.raises(Interrupted), open_engine("slurm", 2, {}, tmp_path / "logs") as engine:
            for _ in engine.run(jobs):
                raise Interrupted(signal.SIGTERM)
        wait_for(lambda: is_gone(*notes(tmp_path / "started")))
        assert notes(tmp_path / "saved") and (tmp_path / "logs").stat().st_mode & 0o077 == 0
        assert not list(tmp_path.rglob("*_submitted.pkl"))

    def test_a_busy_controller_is_asked_again_on_the_jobs_own_cluster(self, tmp_path):
        jobs = Path(os.environ["JOBS"])
        jobs.with_suffix(".busy").touch()
        with open_engine("slurm", 1, {"additional_parameters": {"clusters": "big"}}, tmp_path) as engine:
            assert len(ran(engine, [task(lambda: wait_for(jobs.with_suffix(".words").exists))])) == 1
        assert "--clusters=big" in notes(jobs.with_suffix(".words"))

    @pytest.mark.slow
    def test_preemptions_do_not_count_while_a_job_saves_progress(self, tmp_path):
        job = dies(tmp_path / "tries", 3)
        job.saved = lambda: notes(tmp_path / "tries")
        with open_engine("slurm", 1, {}, tmp_path / "logs") as engine:
            assert ran(engine, [job]) == [job]

    def test_a_failing_squeue_stops_the_study_and_the_next_one_waits_for_its_live_job(self, tmp_path):
        jobs = Path(os.environ["JOBS"])
        job = task(lambda: wait_for(jobs.with_suffix(".asked").exists) or time.sleep(1), key="same")
        jobs.with_suffix(".down").touch()
        with open_engine("slurm", 1, {}, tmp_path) as engine, pytest.raises(RunError, match="no controller"):
            ran(engine, [job])
        jobs.with_suffix(".down").unlink()
        with open_engine("slurm", 1, {}, tmp_path) as engine:
            assert ran(engine, [job]) == [job] and len(notes(jobs)) == 1
