import gc
import ipaddress
import json
import os
import socket
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

# Set before JAX loads. Subprocesses inherit them.
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["NO_GCE_CHECK"] = "true"
# The tests count on those 8 devices and on their exact arithmetic, so a GPU is not used unless JAX_PLATFORMS
# asks for it.
if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    # The tests' time goes on compiling. The older emitters take a third as long, where JAX still has them.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")])
)
_scratch = tempfile.TemporaryDirectory(prefix="jaxgate-tests-")
os.environ["JAXGATE_CACHE"] = _scratch.name
os.environ["TFDS_DATA_DIR"] = os.path.join(_scratch.name, "tfds")

gc.set_threshold(50_000)  # tracing makes many objects, and collecting them often took 7% of the time
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


TRIAL = [Path(__file__).with_name(name) for name in ("stats", "report", "study")]


class NoJax:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "jax":
            raise ModuleNotFoundError("the trial must not import JAX", name=name)


def pytest_addoption(parser):
    parser.addoption("--trial", action="store_true", help="run only the trial's quick tests, with no JAX")


def pytest_configure(config):
    if config.getoption("--trial"):
        sys.meta_path.insert(0, NoJax)
        config.args, config.option.markexpr = list(map(str, TRIAL)), "not slow"


@pytest.fixture(autouse=True, scope="session")
def loopback_only():
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host not in (None, "localhost", socket.gethostname()):
            assert host[0].isdigit() and ipaddress.ip_address(host).is_loopback, f"a test reached for {host}"
        return resolve(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield


@pytest.fixture(scope="session")
def fixtures():
    if not os.environ.get("JAXGATE_FIXTURES"):
        pytest.skip("JAXGATE_FIXTURES does not name the folder of reference outputs and data")
    return Path(os.environ["JAXGATE_FIXTURES"])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns its output; `status` is the exit status that it must give."""
    from jaxgate.cli import main

    def run(*arguments, status=0, as_json=False):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert returned == status, err
        if status == 2:
            assert err.splitlines()[-1].startswith("jaxgate: error: ") and "Traceback" not in err
        return json.loads(out) if as_json else out + err

    return run
