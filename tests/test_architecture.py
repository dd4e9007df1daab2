import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxgate

PACKAGE = Path(jaxgate.__file__).parent
SHARED = (
    *("__version__", "_native", "config", "config_files", "console"),
    *("errors", "locking", "runtime", "storage"),
)
LEVELS = [
    ("layers", *SHARED),
    ("models", "data", "testing"),
    ("probes", "interop"),
    ("training",),
    ("study",),
    ("commands",),
    ("cli",),
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", [name for name in LEVEL if name != "__version__"])
def test_imports_point_one_way(part):
    files = list((PACKAGE / part).glob("*.py")) or [PACKAGE / f"{part}.py"]
    names = [name.split(".") for file in files for name in imported(file)]
    others = {name[1] for name in names if name[0] == "jaxgate" and name[1:]} - {part}
    assert all(LEVEL[other] < LEVEL[part] or other in SHARED for other in others), others
    if part == "layers":
        assert not others
        assert {name[0] for name in names} - sys.stdlib_module_names <= {"jax", "flax", "chex", "jaxgate"}


def test_a_layer_loads_no_trainer_data_or_plotting_library():
    code = "import sys; from jaxgate import IEBN, CBAM, QuotientBlock; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {
        "optax",
        "orbax.checkpoint",
        "tensorflow_datasets",
        "matplotlib",
        "sklearn",
        "PIL",
        "pydantic",
        "grain",
    }
    assert "jaxgate.layers" in loaded and not loaded & heavy
