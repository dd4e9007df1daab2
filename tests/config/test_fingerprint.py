import importlib
import linecache
import sys
from functools import partial

import flax.linen as nn
import numpy as np
import pytest

from jaxgate.config.code import changed_definitions, fingerprint

LAYER = '''
import flax.linen as nn
import jax
import own_helpers
from own_helpers import squash

SCALE = 2.0
TABLE = {"width": 3}
CALLS = []


def unused():
    return 1


@jax.jit
def shift(x, by=0.5):
    return x + by


class Base(nn.Module):
    def finish(self, x):
        return x * 1.5


class Gate(Base):
    """A docstring."""

    strength: float = 1.0
    LIMIT = 6

    @property
    def floor(self):
        return 0.25

    @nn.compact
    def __call__(self, x):
        from own_late import late

        CALLS.append(x)
        y = nn.Dense(TABLE["width"])(x)  # a comment
        return self.finish(SCALE * squash(shift(y)) + own_helpers.OFFSET + late() + self.floor + self.LIMIT)
'''
FILES = {
    "own_layer": LAYER,
    "own_helpers": "import jax\nOFFSET = 1\nOTHER = 1\ndef squash(x):\n    return jax.nn.sigmoid(x)\n",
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
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        forget()
        linecache.clearcache()
        importlib.invalidate_caches()
        return importlib.import_module("own_layer")

    yield run
    forget()


def definitions(value):
    return fingerprint(value, "part").definitions


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("SCALE * squash", "SCALE + squash", "own_layer:Gate.__call__"),
        ("SCALE = 2.0", "SCALE = 3.0", "own_layer:SCALE"),
        ('"width": 3', '"width": 4', "own_layer:TABLE"),
        ("x + by", "x - by", "own_layer:shift"),
        ("by=0.5", "by=0.6", "own_layer:shift"),
        ("x * 1.5", "x * 2.5", "own_layer:Base.finish"),
        ("strength: float = 1.0", "strength: float = 2.0", "own_layer:Gate (class)"),
        ("LIMIT = 6", "LIMIT = 7", "own_layer:Gate.LIMIT"),
        ("return 0.25", "return 0.75", "own_layer:Gate.floor"),
        ("sigmoid", "tanh", "own_helpers:squash"),
        ("OFFSET = 1", "OFFSET = 2", "own_helpers:OFFSET"),
        ("return 7", "return 8", "own_late:late"),
    ],
)
def test_an_edit_to_anything_that_the_part_uses_is_named(load, old, new, changed):
    before = definitions(load().Gate)
    assert changed in changed_definitions(before, definitions(load(old, new).Gate))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "# another"),
        ("A docstring.", "Other words."),
        ("    return x + by", '    """Now documented."""\n\n    return (\n        x\n        + by\n    )'),
        ('TABLE["width"]', "TABLE[ 'width' ]"),
        ("import flax.linen as nn\n", "# Licence\n\n\nimport flax.linen as nn\n"),
        ("def finish(self, x):", "def finish(self, x: jax.Array) -> jax.Array:"),
        ("return 1\n", "return 2\n"),
        ("OTHER = 1", "OTHER = 2"),
        ("CALLS = []", "CALLS = [1]"),
    ],
)
def test_remarks_layout_state_and_unused_code_do_not_count(load, old, new):
    before = definitions(load().Gate)
    assert changed_definitions(before, definitions(load(old, new).Gate)) == []


def test_the_code_that_runs_counts_and_not_the_file_as_it_is_now(load, tmp_path):
    gate = load().Gate
    before = definitions(gate)
    (tmp_path / "own_layer.py").write_text(LAYER.replace("SCALE * squash", "SCALE ** squash"))
    stale = definitions(gate)
    assert changed_definitions(before, stale) == []
    assert changed_definitions(stale, definitions(load("SCALE * squash", "SCALE ** squash").Gate))


def test_another_pythons_bytecode_is_no_change(load):
    before = definitions(load().Gate)
    other = {name: h | {"running": "other"} if h["source"] else h for name, h in before.items()}
    assert other != before and changed_definitions(before, other) == []


def test_the_sources_are_those_of_the_users_modules(load):
    assert fingerprint(load().Gate, "part").sources == FILES


def test_code_without_a_file():
    def typed(text):
        names = {"__name__": "__main__"}
        exec(text, names)
        return definitions(names["f"])

    first = typed("def f(x):\n    return 2 * x if x else 1")
    assert not changed_definitions(
        first, typed("def f(x):\n    'Doubles.'\n    return 2*x if x else 1  # a remark")
    )
    assert changed_definitions(first, typed("def f(x):\n    return 2 + x if x else 1")) == ["__main__:f"]


def scaled_by(factor):
    return lambda x: factor * x


@pytest.mark.parametrize(
    "make",
    [
        scaled_by,
        nn.initializers.normal,
        partial(partial, nn.leaky_relu),
        lambda n: np.full(2000, n),
        nn.Dense,
    ],
)
def test_values_that_an_object_holds_count(make):
    one, same, other = (fingerprint(make(number), "part").identity for number in (2, 2, 3))
    assert one == same != other


@pytest.mark.parametrize(
    "code",
    [
        "C = SimpleNamespace(model=SimpleNamespace(k=VALUE))\ndef f(x): return C.model.k",
        "C = Namespace(k=VALUE)\ndef g(a): return a.k\ndef f(x): return g(C)",
        "C = Namespace(k=VALUE)\ndef f(x): return dict(**vars(C))",
        "def f(x, c=Namespace(k=VALUE)): return c.k",
        "T = optax.scale_by_adam(b1=VALUE / 10)\ndef f(g, s): return T.update(g, s)",
        "C = {'k': VALUE}\ndef f(x): return C.setdefault('b', 1)",
        "K = VALUE\ndef f(x):\n    global K\n    return K",
        "scale = VALUE\ndef f(x):\n    x.scale += 1\n    return scale",
        "def g(x, k): return k * VALUE\nh = jax.jit(partial(g, k=3))\ndef f(x): return h(x)",
        "def g(x, k): return k\nf = jax.jit(jax.jit(partial(g, k=VALUE)))",
        "class f(nn.Module):\n    _k = VALUE\n    def __call__(self, x): return self._k",
        "class P(NamedTuple):\n    a: int\n    def m(self): return VALUE\nC = P(1)\ndef f(x): return C.m()",
        "class P:\n    __slots__ = ('k',)\nC = P()\nC.k = VALUE\ndef f(x): return C.k",
    ],
)
def test_values_are_found_in_ordinary_styles_of_code(load, tmp_path, code):
    imports = (
        "import jax, optax, flax.linen as nn\nfrom argparse import Namespace\nfrom functools import partial\n"
        "from types import SimpleNamespace\nfrom typing import NamedTuple\n"
    )
    one, same, other = (definitions(load(LAYER, imports + code.replace("VALUE", value)).f) for value in "223")
    assert not changed_definitions(one, same) and changed_definitions(one, other)


def test_a_scripts_other_arguments_and_a_counter_do_not_count(load):
    code = "from argparse import Namespace\nA = Namespace(k=1, out='a', n=0)\n"
    code += "def f():\n    A.n += 1\n    return A.k"
    module = load(LAYER, code)
    before = definitions(module.f)
    module.f()
    module.A.out = "b"
    assert changed_definitions(before, definitions(module.f)) == []
