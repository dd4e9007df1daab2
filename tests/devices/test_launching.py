import errno
import socket
import threading
import time

import jax
import numpy as np
import pytest
from etils import epath

from jaxgate import InputError
from jaxgate._io import locking
from jaxgate._io.cache import cached_array
from jaxgate.devices import hosts, runtime
from jaxgate.devices.hosts import gpus_of_this_task
from jaxgate.errors import RunError


def task(per_node, local_id=0, node=0, **others):
    return {
        "SLURM_STEP_TASKS_PER_NODE": per_node,
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(local_id),
        **others,
    }


@pytest.mark.parametrize(
    ("variables", "visible", "own"),
    [
        (task("1(x2)", node=1), 4, [0, 1, 2, 3]),
        (task("4(x2)", 3), 4, [3]),
        (task("4(x2),2", 1, node=2), 4, [2, 3]),
        (task("4", 3, SLURM_GPUS_PER_TASK="1"), 1, [0]),
        (task("2", 1, SLURM_TRES_PER_TASK="cpu=4,gres/gpu=2"), 2, [0, 1]),
        (task("2", 1, SLURM_GPUS_ON_NODE="4"), 2, [0, 1]),
        (task("4", 2, SLURM_GPUS_PER_TASK="1", SLURM_GPU_BIND="none"), 4, [2]),
        (task("4", 2, JAX_LOCAL_DEVICE_IDS="1"), 4, None),
        (task("4", 2), 0, None),
        ({"SLURM_JOB_ID": "7"}, 4, None),
    ],
)
def test_each_slurm_task_gets_its_own_gpus(variables, visible, own):
    assert gpus_of_this_task(variables, visible) == own


def test_gpus_that_tasks_cannot_share_are_refused():
    with pytest.raises(InputError, match="3 Slurm tasks on this node cannot share 4 GPUs"):
        gpus_of_this_task(task("3"), 4)


@pytest.fixture
def joined(monkeypatch):
    """The keywords of each call to JAX, which is not made."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **keywords: calls.append(keywords))
    monkeypatch.setattr(jax.config, "update", lambda *setting: None)
    return calls


def test_the_coordinator_listens_only_where_the_user_said(joined, monkeypatch):
    hosts.initialize("127.0.0.1:1234", 2, 0)
    hosts.initialize("node0.invalid:1234", 2, 1)
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "127.0.0.3:1234")
    hosts.initialize(detect=True)
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "127.0.0.1:99")
    hosts.initialize("outside.invalid:1234", 2, 0)
    addresses = [call["coordinator_bind_address"] for call in joined]
    assert addresses == ["127.0.0.1:1234", "node0.invalid:1234", "127.0.0.3:1234", "127.0.0.1:99"]


def test_an_address_that_is_not_this_machines_is_refused(joined, monkeypatch):
    def not_available(*arguments):
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    monkeypatch.setattr(socket.socket, "bind", not_available)
    with pytest.raises(InputError, match=r"cannot listen on 127\.0\.0\.2.*JAX_COORDINATOR_BIND_ADDRESS"):
        hosts.initialize("127.0.0.2:1234", 2, 0)
    assert not joined


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_only_a_living_writer_blocks(tmp_path, monkeypatch, number):
    def no_flock(*arguments):
        raise OSError(number, "no locks here")

    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.3)
    for name in (".lock", ".lease"):
        (tmp_path / name).write_text("left by a killed writer")
    with locking.sole_writer(epath.Path(tmp_path)):
        monkeypatch.setattr(locking, "LEASE_SECONDS", 10)
        with pytest.raises(locking.Busy), locking.sole_writer(epath.Path(tmp_path)):
            pass


def test_of_two_that_write_a_lease_at_once_one_gets_it(tmp_path, monkeypatch):
    both_writing, outcomes = threading.Barrier(2), []

    def take():
        try:
            with locking.lease(epath.Path(tmp_path)):
                outcomes.append("held")
                while len(outcomes) < 2:
                    time.sleep(0.01)
        except Exception as error:
            outcomes.append(type(error).__name__)

    monkeypatch.setattr("os.fsync", lambda file: outcomes or both_writing.wait(30))
    threads = [threading.Thread(target=take) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == ["Busy", "held"] and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("raised", "arrives_as"), [(PermissionError, RunError), (InputError, InputError)])
def test_any_error_of_process_0_reaches_the_others(monkeypatch, raised, arrives_as):
    sent = []

    def fail():
        raise raised("no access")

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "share", lambda values: sent.append(values) or values[None])
    with pytest.raises(raised):
        hosts.on_primary(fail)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(hosts, "share", lambda values: sent.pop(0)[None])
    with pytest.raises(arrives_as, match="no access"):
        hosts.on_primary(fail)


@pytest.mark.parametrize("error", [AssertionError(), RuntimeError("Unable to initialize backend 'cuda'")])
def test_devices_that_cannot_start_give_one_message(cli, monkeypatch, error):
    def fail():
        raise error

    monkeypatch.setattr(jax, "devices", fail)
    assert "JAX cannot start its devices" in cli("doctor", status=1)


def test_one_process_prepares_an_array_while_the_rest_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGATE_CACHE", str(tmp_path))
    made, found = [], []

    def make():
        made.append(1)
        time.sleep(0.2)
        return np.arange(3)

    # Each opens the lock file for itself, as processes do.
    threads = [
        threading.Thread(target=lambda: found.append(cached_array(["k"], make).sum())) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert made == [1] and found == [3, 3, 3]


def test_processes_that_train_together_keep_no_cache_of_their_own(monkeypatch):
    updates = []
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    monkeypatch.setattr(jax.config, "update", lambda *setting: updates.append(setting[0]))
    runtime.cache_compilations()
    assert not updates
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: False)
    runtime.cache_compilations()
    assert "jax_compilation_cache_dir" in updates
