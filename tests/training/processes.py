"""Starts real jaxgate processes."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager


@contextmanager
def started(*arguments, processes=1, devices=1):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    running = []
    try:
        for index in range(processes):
            flags = ["--coordinator", address, "--num-processes", processes, "--process-id", index]
            command = [
                sys.executable,
                "-m",
                "tests.training.launch",
                *arguments,
                *(flags if processes > 1 else []),
            ]
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            running.append(subprocess.Popen(list(map(str, command)), env=environment, **pipes))
        yield running
    finally:
        for process in running:
            process.kill()
            process.wait()
            process.stdout.close()


def finish(process, status=0):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == status, output
    return output


def run(*arguments, processes=1, status=0):
    with started(*arguments, processes=processes) as running:
        return [finish(process, status) for process in running]


def wait_for_checkpoint(folder, running, after=()):
    deadline = time.monotonic() + 400
    while not set(folder.glob("seeds/*/step_*/manifest.json")) - set(after):
        for process in running:
            assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
