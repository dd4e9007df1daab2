import importlib
import sys
from functools import partial

import numpy as np
import pytest

from jaxgate.config.code import changes_in, fingerprint, record_code

FILES = {
    "own_part": """
import scipy, own_helpers
from argparse import Namespace
ARGUMENTS, SCALE, CALLS = Namespace(rate=1, out="a"), 2, 0
def part(x):
    global CALLS
    CALLS += 1
    from own_late import late
    return own_helpers.squash(x) * ARGUMENTS.rate * scaled() + late()
def scaled():
    return SCALE
""",
    "own_helpers": "def squash(x):\n    return abs(x)\n",
    "own_late": "def late():\n    return 7\n",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes the modules, with one edit, and imports them afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in FILES:
            sys.modules.pop(name, None)

    def run(old="", new=""):
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("own_part")

    yield run
    forget()


def code(value):
    return {"key": fingerprint(value)}


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("* scaled", "+ 1 * scaled", ["own_part"]),
        ("abs(x)", "-x", ["own_helpers"]),
        ("7", "10", ["own_late"]),
        ("", "", []),
    ],
)
def test_an_edit_to_any_own_module_that_is_imported_is_named(load, tmp_path, old, new, changed):
    stored = record_code(tmp_path, {}, code(load().part), [])
    assert {name: (tmp_path / copy).read_text() for name, copy in stored["sources"].items()} == FILES
    assert changes_in(stored, code(load(old, new).part)) == changed


def test_what_a_script_sets_counts_but_not_a_counter_or_an_argument_that_is_not_read(load, tmp_path):
    module = load()
    stored = record_code(tmp_path, {}, code(module.part), [])
    module.part(1)
    module.ARGUMENTS.out = "b"
    assert changes_in(stored, code(module.part)) == []
    for holder, name in ((module, "SCALE"), (module.ARGUMENTS, "rate")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(holder, name, 5)
            assert changes_in(stored, code(module.part)) == ["key"]


def test_the_versions_of_imported_libraries_are_known(load):
    assert fingerprint(load().part).libraries() == {"scipy": sys.modules["scipy"].__version__}


def test_code_without_a_file(monkeypatch):
    def typed(text):
        names = {"__name__": "__main__"}
        exec(f"def f(x):\n    return g(x)\ndef g(x):\n    return {text}", names)
        return fingerprint(names["f"])

    monkeypatch.delattr(sys.modules["__main__"], "__file__")
    assert typed("2 * x") == typed("2*x  # a remark") != typed("3 * x")


def scaled_by(factor):
    return lambda x: factor * x


@pytest.mark.parametrize("make", [scaled_by, partial(partial, max), lambda n: {"a": [np.full(2000, n)]}])
def test_values_that_an_object_holds_count(make):
    assert fingerprint(make(2)) == fingerprint(make(2)) != fingerprint(make(3))
