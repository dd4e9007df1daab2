import io
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from jaxgate import InputError
from jaxgate.data import images

# Over the size at which Pillow warns, and exactly at jaxgate's limit.
LARGE_HEADER = b"P6 10000 10000 255 "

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


def assert_pillow_still_warns():
    with pytest.raises(Image.DecompressionBombWarning):
        Image.open(io.BytesIO(LARGE_HEADER))


@pytest.fixture(autouse=True)
def size_warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        yield


def test_importing_changes_nothing_in_the_process():
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], check=True)


def test_an_image_at_the_limit_gives_no_warning():
    assert images.read_shape(io.BytesIO(LARGE_HEADER), "large") == (10000, 10000, 3)
    assert_pillow_still_warns()


def test_an_image_over_the_limit_is_refused():
    with pytest.raises(InputError, match="larger than the limit"):
        images.read_shape(io.BytesIO(b"P6 10000 10001 255 "), "larger")
    assert_pillow_still_warns()


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "tiff"])
def test_decoding_in_threads_gives_no_warning(kind, monkeypatch):
    """Pillow checks a TIFF again as it decodes it. A lower threshold lets small images stand for large."""
    file = io.BytesIO()
    Image.new("RGB", (12, 12)).save(file, kind, **({"compression": "tiff_lzw"} if kind == "tiff" else {}))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(8) as pool:
        decoded = pool.map(lambda _: images.decode(io.BytesIO(file.getvalue()), kind, 3), range(200))
        assert {image.size for image in decoded} == {(12, 12)}


def test_other_threads_keep_the_warning_while_jaxgate_reads():
    reading, checked = threading.Event(), threading.Event()

    class SlowFile(io.BytesIO):
        def read(self, size=-1):
            reading.set()
            checked.wait(30)
            return super().read(size)

    with ThreadPoolExecutor(1) as pool:
        shape = pool.submit(images.read_shape, SlowFile(LARGE_HEADER), "large")
        try:
            assert reading.wait(30)
            assert_pillow_still_warns()
        finally:
            checked.set()
        assert shape.result() == (10000, 10000, 3)


def test_reading_many_images_does_not_pile_up_filters():
    before = len(warnings.filters)
    for _ in range(10):
        images.read_shape(io.BytesIO(LARGE_HEADER), "large")
    assert len(warnings.filters) <= before + 1
