import ast
import importlib.metadata
import itertools
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import jaxgate

PACKAGE = Path(jaxgate.__file__).parent
# From the top down. A part imports only those after it.
PARTS = (
    *(
        "cli",
        "doctor",
        "training",
        "runs",
        "devices",
        "probes",
        "interop",
        "models",
        "data",
        "testing",
        "nnx",
    ),
    *("layers", "_kernels", "study", "report", "stats", "config", "_io", "errors", "_types", "__version__"),
)


def files_of(part):
    return list((PACKAGE / part).rglob("*.py")) or [PACKAGE / f"{part}.py"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def output_of(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def test_every_part_has_a_place():
    found = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith("__")} - {"configs", "py"}
    assert found <= set(PARTS)


@pytest.mark.parametrize("part", PARTS[:-1])
def test_imports_point_one_way(part):
    names = [name.split(".") for file in files_of(part) for name in imported(file)]
    others = {name[1] for name in names if name[0] == "jaxgate" and name[1:]} - {part}
    assert others <= set(PARTS[PARTS.index(part) :])
    libraries = {name[0] for name in names} - sys.stdlib_module_names - {"jaxgate"}
    if part == "layers":
        assert others <= {"_kernels", "_types"} and libraries <= {"jax", "flax", "chex", "jaxtyping"}
    if part == "stats":
        assert others <= {"errors"} and libraries <= {"numpy", "scipy", "jaxtyping"}


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    lines = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    come_with_a_declared_one = {"array_record", "fsspec", "google", "jaxlib", "pydantic_core"}
    libraries = {name.split(".")[0] for file in PACKAGE.rglob("*.py") for name in imported(file)}
    distributions = importlib.metadata.packages_distributions()
    for library in libraries - sys.stdlib_module_names - come_with_a_declared_one - {"jaxgate"}:
        assert declared & set(map(canonicalize_name, distributions.get(library, [library]))), library


def test_a_layer_loads_no_trainer_data_or_plotting_library():
    loaded = set(
        output_of("import sys; from jaxgate import IEBN, CBAM, QuotientBlock; print(*sys.modules)").split()
    )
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


def test_packages_are_attributes_and_studies_load_no_jax():
    code = "import sys, jaxgate; jaxgate.study.run_study, jaxgate.stats.compare; print('jax' in sys.modules)"
    assert output_of(code).strip() == "False"


def test_a_study_of_an_objective_loads_nothing_of_the_trainer(tmp_path):
    study = "{'objective': lambda trial: trial.seed, 'arms': {'a': {'k': 1}, 'b': {'k': 2}}}"
    code = f"import sys, jaxgate; jaxgate.study.run_study({study}, {str(tmp_path)!r}); print(*sys.modules)"
    loaded = {".".join(name.split(".")[:2]) for name in output_of(code).split()}
    assert not loaded & {"jax", *(f"jaxgate.{part}" for part in PARTS[: PARTS.index("study")])}


def test_where_flaxs_nnx_does_not_import_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError, match=r"'nnx' extra.*jax<0\.12\.2"):
        runpy.run_path(str(PACKAGE / "nnx" / "__init__.py"))
    assert "IEBN" in dir(jaxgate) and "nnx" not in dir(jaxgate)


def test_any_is_rare():
    text = "".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    assert len(re.findall(r"\bAny\b", text)) < 20
