"""Data behind a link that leads nowhere is never left out in silence."""

import stat
import zipfile

import numpy as np
import pytest

from jaxgate import InputError
from tests.data.reading import read, with_classes, write_tree


@pytest.mark.parametrize("target", ["unmounted", "empty", "itself"])
@pytest.mark.parametrize("link", ["val", "train/owl", "train/cat/more", "train/cat/9.png", "test.parquet"])
def test_a_broken_link_is_refused_by_name(tmp_path, link, target):
    photos = write_tree(tmp_path / "photos", with_classes({"train": 3, "test": 1}))
    (tmp_path / "empty").mkdir()
    (photos / link).symlink_to(photos / link if target == "itself" else tmp_path / target)
    with pytest.raises(InputError, match=f"{link} is a link to"):
        read(photos)


def test_sound_and_hidden_links_are_no_trouble_and_an_empty_class_is_named(tmp_path):
    photos = write_tree(tmp_path / "photos", {"cat": 5})
    (photos / "dog").symlink_to(write_tree(tmp_path, {"disk": 5}, seed=1) / "disk")
    (photos / ".#notes").symlink_to("an editor's lock")
    assert read(photos).names == ("cat", "dog") and not read(photos).warnings
    (photos / "owl").mkdir()
    assert "not using owl, with nothing inside" in read(photos).warnings


@pytest.mark.parametrize("source", [".", "data_batch_1.bin"])
def test_a_batch_behind_a_broken_link_is_refused(tmp_path, source):
    records = np.random.RandomState(0).randint(2, size=(10, 3073), dtype=np.uint8)
    records.tofile(tmp_path / "data_batch_1.bin")
    (tmp_path / "unrelated").symlink_to("gone")
    assert len(read(tmp_path / "data_batch_1.bin").train) == 8
    (tmp_path / "test_batch.bin").symlink_to("gone")
    with pytest.raises(InputError, match=r"test_batch\.bin is a link to gone"):
        read(tmp_path / source)


def test_a_source_or_a_tfds_version_behind_a_broken_link_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    (tmp_path / "pets").mkdir()
    (tmp_path / "pets/2.0.0").symlink_to("gone")
    for source in ("tfds:pets", tmp_path / "pets", tmp_path / "pets/2.0.0"):
        with pytest.raises(InputError, match=r"2\.0\.0 is a link to gone"):
            read(source)


def test_a_link_in_a_zip_file_is_refused(tmp_path):
    photos = write_tree(tmp_path / "photos", {"cat": 5, "dog": 5})
    link = zipfile.ZipInfo("owl")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as zipped:
        for file in photos.rglob("*.png"):
            zipped.write(file, file.relative_to(photos))
        zipped.writestr(link, "../owls")
    with pytest.raises(InputError, match="holds the link 'owl'"):
        read(tmp_path / "photos.zip")
