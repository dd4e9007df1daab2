"""Several processes that train together. With one process, nothing here touches the network."""

import json
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from jaxgate._io.locking import sole_writer
from jaxgate._io.machine import visible_gpus
from jaxgate._types import Json
from jaxgate.errors import InputError, RunError

Result = TypeVar("Result")


def initialize(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    detect: bool = False,
    peer_timeout: int = 60,
) -> None:
    """Joins the other processes, if there are any. `detect` asks Slurm or the TPU pod for what is missing."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if not detect and (not any(given) or num_processes == 1):
        return
    if not detect and not all(given):
        raise InputError(
            "give --coordinator, --num-processes and --process-id together, or use --distributed"
        )
    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdigit()):
        raise InputError(f"--coordinator must be HOST:PORT; got {coordinator!r}")
    # Left to itself, JAX listens on every interface, and asks nobody who they are.
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator
    if bind_address and process_id == 0:
        _check_is_own(bind_address.rpartition(":")[0])
    own_gpus = gpus_of_this_task(os.environ, len(visible_gpus()))
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=own_gpus,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=bind_address,
            heartbeat_timeout_seconds=peer_timeout,
        )
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot join the other processes: {error}") from error
    _start_devices()
    # Connects the collectives now, while every process is at the same point.
    share(np.zeros(1))


def _check_is_own(host: str) -> None:
    """Refuses an address that this machine cannot listen on, before XLA tries to."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                return probe.bind(address)
    raise InputError(
        f"process 0 cannot listen on {host}. Give --coordinator an address of its own machine, or "
        "name one in JAX_COORDINATOR_BIND_ADDRESS"
    )


def _start_devices() -> None:
    """Starts JAX's devices, unless they have been. Raises RunError if a driver or a plugin cannot."""
    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if JAX_PLATFORMS names absent hardware
        cause = (
            str(error) or f"JAX_PLATFORMS asks for {jax.config.values['jax_platforms']}, and none was found"
        )
        raise RunError(
            f"JAX cannot start its devices: {cause}. Check the driver, and that the extra for this hardware "
            "is installed: cuda13, cuda12 or tpu"
        ) from error


def is_primary() -> bool:
    """Whether this is process 0, which prints and writes the records."""
    _start_devices()  # this is the first thing that a command asks of JAX
    return jax.process_index() == 0


def share(values: np.ndarray) -> np.ndarray:
    """Every process's values, stacked in process order."""
    return values[None] if jax.process_count() == 1 else np.asarray(multihost_utils.process_allgather(values))


def largest(value: float) -> float:
    """The largest of every process's value. Between several, it keeps float32's precision."""
    return value if jax.process_count() == 1 else float(share(np.array([value], np.float32)).max())


def _from_primary(value: Json) -> Json:
    """Every process gets process 0's value."""
    message = json.dumps(value).encode()
    length = int(share(np.array([len(message)]))[0, 0])
    padded_length = max(1024, 1 << length.bit_length())  # each new length costs a compilation
    padded = np.frombuffer(message.ljust(padded_length), np.uint8)
    return json.loads(share(padded)[0].tobytes())


def on_primary(action: Callable[[], Result]) -> Result:
    """Runs `action` in process 0. Every process gets its JSON-able result, or raises its error.

    In the other processes, an error that is no InputError arrives as a RunError.
    """
    if jax.process_count() == 1:
        return action()
    try:
        result = action() if is_primary() else None
    except Exception as error:  # of any kind, since the other processes are waiting for an answer
        _from_primary({"error": str(error) or repr(error), "bad_input": isinstance(error, InputError)})
        raise
    answer = _from_primary({"result": result})
    if "error" in answer:
        raise (InputError if answer["bad_input"] else RunError)(answer["error"])
    return answer["result"]


@contextmanager
def primary_holds(folder: epath.Path) -> Iterator[None]:
    """Process 0 holds the folder's lock for them all."""
    with ExitStack() as stack:
        on_primary(lambda: stack.enter_context(sole_writer(folder)))
        yield


def is_lost_peer(error: BaseException) -> bool:
    """Whether the error says that another process has died. JAX has no type for that."""
    signs = ("gloo", "nccl", "heartbeat", "barrier", "connection", "unavailable", "deadline")
    return jax.distributed.is_initialized() and any(sign in str(error).lower() for sign in signs)


def leave_at_once(status: int) -> None:
    """A normal exit would wait at JAX's shutdown barrier for processes that will never reach it."""
    if jax.distributed.is_initialized():
        os._exit(status)


def gpus_of_this_task(variables: Mapping[str, str], visible: int) -> list[int] | None:
    """This Slurm task's even share of the visible GPUs. None leaves the choice to JAX.

    Left to itself, JAX gives each task one GPU. That wastes the others where a node has a single task, and
    fails where Slurm has already hidden the other tasks' GPUs.

    >>> task = {"SLURM_STEP_TASKS_PER_NODE": "2(x4)", "SLURM_NODEID": "3", "SLURM_LOCALID": "1"}
    >>> gpus_of_this_task(task, visible=8)
    [4, 5, 6, 7]
    """
    if "SLURM_STEP_TASKS_PER_NODE" not in variables or not visible or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    asked_per_task = "SLURM_GPUS_PER_TASK" in variables or "gpu" in variables.get("SLURM_TRES_PER_TASK", "")
    sees_a_part = visible < int(variables.get("SLURM_GPUS_ON_NODE", 0))
    binding = variables.get("SLURM_GPU_BIND")
    if binding != "none" and (asked_per_task or sees_a_part or binding is not None):
        return list(range(visible))  # Slurm shows this task only its own
    by_node = []  # Slurm writes "2(x3),1" for three nodes with two tasks each, and then a node with one
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", variables["SLURM_STEP_TASKS_PER_NODE"]):
        by_node += [int(count)] * int(repeats or 1)
    tasks = by_node[int(variables["SLURM_NODEID"])]
    each, left_over = divmod(visible, tasks)
    if left_over:
        raise InputError(
            f"{tasks} Slurm tasks on this node cannot share {visible} GPUs evenly; "
            "start one task for each node, or one for each GPU"
        )
    first = int(variables["SLURM_LOCALID"]) * each
    return list(range(first, first + each))
