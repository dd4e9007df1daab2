"""Damaged and odd archives, and a damaged cache."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from jaxgate import InputError
from jaxgate._io.cache import cached_array
from tests.data import writers
from tests.data.reading import read, write_tree
from tests.helpers import pixels

COMPRESSORS = {"tar": bytes, "tar.gz": gzip.compress, "tbz2": bz2.compress, "tar.xz": lzma.compress}


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGATE_CACHE", str(tmp_path / "cache"))
    return write_tree(tmp_path / "photos", {"a": 5, "b": 5, "c": 5})


def tar_of(folder):
    """The archive, and where its last class starts."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(folder, "photos")
    with tarfile.open(fileobj=io.BytesIO(content.getvalue())) as tar:
        return content.getvalue(), tar.getmember("photos/c").offset


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_tar_is_read_only_if_it_is_whole(photos, suffix):
    whole, start = tar_of(photos)
    path = photos.with_name(f"photos.{suffix}")
    packed = COMPRESSORS[suffix](whole)
    path.write_bytes(packed)
    assert read(path).dataset.describe() == read(photos).dataset.describe()
    damaged = [whole[:start], whole[: start + 511], whole[: start + 1100]]
    damaged += [whole[:start] + filler * 512 + whole[start + 512 :] for filler in (b"\0", b"x")]
    contents = [COMPRESSORS[suffix](content) for content in damaged]
    for content in contents if suffix == "tar" else [*contents, packed[:-4]]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"photos.{suffix}"):
            read(path)


def write_zip(path, encoding, names):
    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(encoding), self.flag_bits

    with zipfile.ZipFile(path, "w") as archive:
        for index, image in enumerate(pixels(10)):
            archive.writestr(Unflagged(f"{names[index % 2]}\\{index}.png"), writers._png(image))
    return path


def test_names_in_a_zip_that_does_not_say_their_encoding(tmp_path):
    found = read(write_zip(tmp_path / "mac.zip", "utf-8", ("cafe\u0301", "犬")))
    assert found.names == ("café", "犬") and not found.warnings
    write_zip(tmp_path / "dos.zip", "cp437", "äö")
    for _ in ("afresh", "from the cache"):
        found = read(tmp_path / "dos.zip")
        assert found.names == ("ä", "ö") and "not UTF-8" in found.warnings


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_name_that_an_archive_holds_twice(tmp_path):
    with zipfile.ZipFile(write_zip(tmp_path / "a.zip", "ascii", "ab"), "a") as archive:
        archive.writestr("a/0.png", writers._png(pixels(1, seed=3)[0]))
    assert "a/0.png more than once" in read(tmp_path / "a.zip").warnings


def test_a_gzipped_idx_file_that_fails_its_checksum(tmp_path):
    split = pixels(4), np.arange(4) % 2
    victim = writers.idx(tmp_path, {"train": split, "test": split}) / "train-labels-idx1-ubyte.gz"
    victim.write_bytes(victim.read_bytes()[:-8] + bytes(8))
    with pytest.raises(InputError, match="damaged"):
        read(tmp_path)


@pytest.mark.parametrize("damage", ["swap", "add", "remove"])
def test_an_unpacked_archive_that_has_changed_is_unpacked_again(photos, damage):
    path = photos.with_name("photos.tar")
    path.write_bytes(tar_of(photos)[0])
    before = read(path).dataset.describe()
    first, *_, last = sorted(photos.with_name("cache").rglob("*.png"))
    if damage == "swap":
        status = first.stat()
        first.write_bytes(last.read_bytes())
        os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif damage == "add":
        first.with_name("new.png").write_bytes(last.read_bytes())
    else:
        last.unlink()
    assert read(path).dataset.describe() == before


def test_any_changed_byte_of_a_cached_array_is_noticed(photos):
    array = np.arange(5, dtype=np.uint8)
    cached_array(["key"], lambda: array)
    (path,) = photos.with_name("cache").rglob("*.npy")
    whole = path.read_bytes()
    for place in (0, 22, 61, *range(len(whole) - 9, len(whole))):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(content)
            np.testing.assert_array_equal(cached_array(["key"], lambda: array), array, strict=True)
            assert path.read_bytes() == whole


def test_a_tar_whose_end_is_still_zeros_is_suspected(photos):
    content, last_class = tar_of(photos)
    archive = photos.with_name("unfinished.tar")
    archive.write_bytes(content[:last_class] + bytes(30_000))
    found = read(archive)
    assert found.names == ("a", "b") and "30,000 bytes of zeros" in found.warnings


def test_messages_name_an_archive_and_not_its_place_in_the_cache(photos):
    write_tree(photos, {".": 1})
    archive = shutil.make_archive(str(photos), "zip", photos)
    assert f"such as {archive}/0.png" in read(archive).warnings
    with pytest.raises(InputError, match=r"photos\.zip has no split 'nope'"):
        read(archive, splits={"test": "nope"})
