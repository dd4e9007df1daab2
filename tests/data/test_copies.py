"""Validation and test images that are also training images."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxgate import InputError
from jaxgate.config import DataConfig
from jaxgate.data import Split, load_dataset, notes, overlap
from jaxgate.data.loading import load_again
from tests.data.reading import read, with_classes, write_tree
from tests.helpers import pixels, write_folders

POOL = np.random.RandomState(0).randint(256, size=(400, 8, 8, 3), dtype=np.uint8)


def contents(split):
    return {image.tobytes() for image in split.images()}


def leaky(folder):
    write_tree(folder, with_classes({"train": 10, "val": 2, "test": 4}))
    Image.open(folder / "train/cat/3.png").save(folder / "test/dog/renamed.bmp")
    shutil.copy(folder / "train/dog/0.png", folder / "val/dog/copy.png")
    return folder


@pytest.mark.parametrize("stream", [False, True])
def test_copies_are_left_out_of_training_and_the_scored_splits_stay_whole(tmp_path, stream):
    data = read(leaky(tmp_path), stream=stream, validation_fraction=0.1)
    assert (len(data.train), len(data.validation), len(data.test)) == (18, 5, 9)
    assert not contents(data.train) & (contents(data.test) | contents(data.validation))
    assert "leaving 2 images out of training" in data.warnings and "overstates" not in data.warnings
    assert data.preprocessing.mean == pytest.approx(data.train.images().mean((0, 1, 2)) / 255)


def test_a_held_out_image_takes_its_twins_out_of_training(tmp_path):
    np.savez(tmp_path / "twice.npz", x=np.tile(POOL[:50], (2, 1, 1, 1)), y=np.arange(100) % 2)
    data = read(tmp_path / "twice.npz", validation_fraction=0.1)
    assert len(data.test) == 20 and 0 < len(data.train) < 72
    assert not contents(data.train) & (contents(data.test) | contents(data.validation))


@pytest.mark.parametrize(("copies", "kept"), [(0, 100), (2, 100), (3, 97)])
def test_the_few_that_public_sets_have_stay_with_a_warning(tmp_path, copies, kept):
    test = POOL[100 - copies :][:200]
    labels = np.arange(200) % 2
    np.savez(tmp_path / "a.npz", x_train=POOL[:100], y_train=labels[:100], x_test=test, y_test=labels)
    data = read(tmp_path / "a.npz")
    assert len(data.train) == kept
    assert ("2 of 200 test images are also training images" in data.warnings) == (copies == 2)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=40), st.lists(st.integers(0, 30), min_size=1))
def test_exactly_the_copies_are_left_out(training, scored):
    train, test = (Split(POOL, np.array(rows), np.zeros(len(rows), np.int32)) for rows in (training, scored))
    assert overlap.without_copies(train, [test]).rows.tolist() == [n for n in training if n not in scored]


def test_a_stream_is_searched_whole_once_its_sample_shows_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "MAX_STREAMED", 20)
    write_tree(tmp_path, with_classes({"train": 20}))
    write_tree(tmp_path, {"test/cat": 20})  # the same seed, and so the same images
    write_tree(tmp_path, {"train/cat/more": 2}, seed=1)
    data = read(tmp_path, stream=True)
    assert len(data.train) == 22 and not contents(data.train) & contents(data.test)


def test_the_originals_of_resized_jpeg_copies_are_left_out(tmp_path):
    smooth = [Image.fromarray(small).resize((32, 32)) for small in pixels(70, 6)]
    write_folders(tmp_path / "train", np.array(smooth[:30]), np.arange(30) % 2)
    write_folders(tmp_path / "test", np.array(smooth[30:]), np.arange(40) % 2)
    assert not read(tmp_path).warnings
    for index in range(10):
        smooth[2 * index].resize((48, 48)).save(tmp_path / f"test/cat/copy{index}.jpg", quality=75)
        if index == 1:
            few = read(tmp_path)
            assert len(few.train) == 30 and "about 5% of the test images are near copies" in few.warnings
    others = [image for index, image in enumerate(smooth[:30]) if index % 2 or index >= 20]
    assert contents(read(tmp_path).train) == {image.tobytes() for image in others}
    shutil.copytree(tmp_path / "train/cat", tmp_path / "train/cat/oversampled")
    assert contents(read(tmp_path).train) == {image.tobytes() for image in others}


def test_a_class_that_has_only_copies_is_refused(tmp_path):
    write_tree(tmp_path, with_classes({"train": 4}))
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(InputError, match="every training image of the class 'cat', 'dog' is also a"):
        read(tmp_path)


def test_a_run_gets_the_images_that_it_was_started_on(tmp_path):
    config = DataConfig(source=str(leaky(tmp_path)))
    today = load_dataset(config)
    with_copies = Split.whole(today.train.store, np.arange(20) // 10).fingerprint
    with notes.held_back() as said:
        assert load_dataset(config, [with_copies]).train.fingerprint == with_copies
    assert "1 of 9 test images are also training images" in said.warnings[-1]
    for started_on in (with_copies, today.train.fingerprint):
        assert load_again(config, today.preprocessing, [started_on]).train.fingerprint == started_on
    assert load_dataset(config, ["another run's"]).describe() == today.describe()
