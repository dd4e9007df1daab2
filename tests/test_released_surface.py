"""A program written against a release keeps working. Never edit a snapshot: add one for each release."""

import importlib
import json
from pathlib import Path

import pytest

import jaxgate
from jaxgate.config.tables import flatten
from tests.surface import surface

SNAPSHOTS = sorted((Path(__file__).parent / "stored").glob("surface_*.json"))
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.fixture(params=SNAPSHOTS, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def assert_takes_the_same_calls(name, before, after):
    positional = [[p for p in side if p[1] in BY_POSITION] for side in (before, after)]
    assert positional[1][: len(positional[0])] == positional[0], name
    assert all(parameter in after for parameter in before), name
    assert all(default != "required" for *_, default in (p for p in after if p not in before)), name


def test_names_and_signatures(released, today):
    for name, before in released["names"].items():
        after = today["names"][name]
        assert before.get("keys", {}).items() <= after.get("keys", {}).items(), name
        if "parameters" in before:
            assert_takes_the_same_calls(name, before["parameters"], after["parameters"])
        for member, parameters in before.get("members", {}).items():
            assert member in after["members"], f"{name}.{member}"
            if parameters is not None:
                assert_takes_the_same_calls(f"{name}.{member}", parameters, after["members"][member])


def test_flags_and_config_defaults(released, today):
    for command, flags in released["flags"].items():
        assert set(flags) <= set(today["flags"][command]), command
    assert flatten(released["config"]).items() <= flatten(today["config"]).items()


def test_every_former_module_imports():
    folder = Path(jaxgate.__file__).with_name("_released")
    former = [path.relative_to(folder).with_suffix("") for path in folder.rglob("[a-z]*.py")]
    assert len(former) > 20
    for path in former:
        module = importlib.import_module(".".join(("jaxgate", *path.parts)))
        assert [name for name in vars(module) if not name.startswith("_")]


def test_former_modules_are_attributes_of_the_package():
    assert callable(jaxgate.runtime.keep_freed_memory) and callable(jaxgate.config_files.load_config)
