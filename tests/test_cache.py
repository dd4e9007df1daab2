import os
import time

import numpy as np
import pytest

from jaxgate import InputError
from jaxgate._io.cache import cached_array, mark_used, private_folder, prune_cache


def test_the_entries_that_went_unused_for_longest_are_removed_first(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGATE_CACHE", str(tmp_path))
    days_unused = {
        "arrays/mine": 99,
        "unpacked/old": 30,
        "arrays/used": 20,
        "compiled/b": 9,
        "unpacked/new": 2,
        "arrays/c": 1,
    }
    paths = {name: tmp_path / (name if "mine" in name else f"{name}-{'0' * 32}") for name in days_unused}
    for name, path in paths.items():
        file = path / "file" if name.startswith("unpacked") else path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(1000))
        os.utime(path, (time.time() - 86400 * days_unused[name],) * 2)
    mark_used(paths["arrays/used"])

    def left_under(limit):
        monkeypatch.setenv("JAXGATE_CACHE_GB", limit)
        prune_cache()
        return {name for name, path in paths.items() if path.exists()}

    assert left_under("") == set(days_unused)
    assert left_under("2.5e-6") == {"arrays/mine", "arrays/used", "unpacked/new", "arrays/c"}
    assert left_under("0") == {"arrays/mine", "unpacked/new"}
    with pytest.raises(InputError, match="JAXGATE_CACHE_GB"):
        left_under("lots")


NAME = "0" * 32
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def mode(path):
    return path.stat().st_mode & 0o7777


def test_a_new_cache_is_private_whatever_the_umask(root):
    before = os.umask(0)
    try:
        cached_array(["key"], lambda: np.arange(3))
    finally:
        os.umask(before)
    assert {mode(folder) for folder in (root, *root.iterdir())} == {0o700}


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "is_kept"),
    [(0o755, 0o644, True), (0o700, 0o666, True), (0o755, 0o666, False), (0o775, 0o644, False)],
)
def test_an_open_cache_is_closed_and_loses_what_others_could_have_changed(
    root, folder_mode, file_mode, is_kept
):
    (root / "compiled").mkdir(parents=True)
    for name in (NAME, "mine"):
        (root / "compiled" / name).touch()
        (root / "compiled" / name).chmod(file_mode)
    root.chmod(0o777)
    (root / "compiled").chmod(folder_mode)
    folder = private_folder("compiled")
    assert (mode(root), mode(folder)) == (0o755, 0o700)
    assert (folder / NAME).exists() == is_kept and (folder / "mine").exists()


@needs_root
@pytest.mark.parametrize("given_away", [".", "arrays"])
def test_nothing_is_read_from_or_left_in_another_users_cache(root, given_away, caplog):
    cached_array(["key"], lambda: np.arange(3))
    os.chown(root / given_away, 12345, -1)
    assert cached_array(["key"], lambda: np.ones(2)).tolist() == [1, 1]
    cached_array(["other"], lambda: np.ones(2))
    assert len(list((root / "arrays").iterdir())) == 1
    assert caplog.text.count("is not private to this user") == 1


@needs_root
@pytest.mark.parametrize(("section", "entry"), [("compiled", NAME), ("kernels", f"{NAME}/library.so")])
def test_another_users_entry_is_removed_before_it_can_be_loaded(root, section, entry):
    path = private_folder(section) / entry
    path.parent.mkdir(exist_ok=True)
    path.touch()
    assert (private_folder(section) / entry).exists()
    os.chown(path, 12345, -1)
    assert not (private_folder(section) / entry).exists()
