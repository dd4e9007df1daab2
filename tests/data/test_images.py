import io
import subprocess
import sys
import warnings

import pytest
from PIL import Image

from jaxgate import InputError
from jaxgate.data import images

IMPORT_EVERYTHING = """
import importlib, logging, os, pkgutil, warnings
import chex, etils.epath, flax.linen, jaxtyping, PIL.Image, pydantic  # their own effects are not jaxgate's

def state():
    root = logging.getLogger()
    return list(warnings.filters), dict(os.environ), PIL.Image.MAX_IMAGE_PIXELS, root.level, root.handlers[:]

before = state()
for name in ("jaxgate.data", "jaxgate.interop"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)
assert state() == before
"""


def test_importing_changes_nothing_in_the_process():
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], check=True)


def test_an_image_at_the_limit_gives_no_warning_unless_the_program_asks_for_one():
    header = b"P6 10000 10000 255 "
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        for _ in range(3):
            assert images.read_shape(io.BytesIO(header), "large") == (10000, 10000, 3)
        assert not caught and len(warnings.filters) == 1
    with pytest.warns(Image.DecompressionBombWarning):
        images.read_shape(io.BytesIO(header), "large")


@pytest.mark.parametrize("height", [10001, 20000])
def test_an_image_over_the_limit_is_refused(height):
    with pytest.raises(InputError, match="larger than the limit"):
        images.read_shape(io.BytesIO(b"P6 10000 %d 255 " % height), "larger")
