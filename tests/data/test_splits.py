"""Which images are which split, and that none is dropped without a word."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import InputError
from jaxgate.config import DataConfig
from jaxgate.data import Split, load_dataset
from jaxgate.data.loading import at_most, hold_out
from jaxgate.data.summary import summarise, validation_warnings
from tests.data import writers
from tests.data.reading import read, read_for, with_classes, write_tree
from tests.helpers import pixels

X, Y = pixels(30, 32), np.arange(30) % 10
TRAIN, TEST, OTHER = (X[:10], Y[:10]), (X[10:16], Y[:6]), (X[16:20], Y[:4])


@pytest.mark.parametrize(
    ("train", "test", "is_warned"),
    [
        ("TrainSet", "TestSet", False),
        ("01 Training Data", "02 Testing Data", False),
        ("trainval", "held-out", False),
        ("trainset", "dev", False),
        ("train2017", "val2017", False),
        ("seg_train/seg_train", "seg_test/seg_test", False),
        ("train/images", "test/images", False),
        ("train", "examen", True),
        ("apprentissage", "test", True),
        ("apprentissage", "examen", True),
    ],
)
def test_split_folders_by_name_and_by_structure(tmp_path, train, test, is_warned):
    found = read(write_tree(tmp_path, with_classes({train: 4, test: 2})))
    assert (found.names, len(found.train), len(found.test)) == (("cat", "dog"), 8, 4)
    assert bool(found.warnings) == is_warned
    assert test in found.test.origin and train in found.train.origin


def test_splits_within_each_class(tmp_path):
    found = read(write_tree(tmp_path, {"cat/train": 4, "cat/test": 1, "dog/train": 3, "dog/test": 2}))
    assert (found.names, len(found.train), found.test.labels.tolist()) == (("cat", "dog"), 7, [0, 1, 1])


@pytest.mark.parametrize(
    ("folders", "is_warned"),
    [
        (["car", "test_tube", "train"], False),
        (["invalid", "valid"], False),
        (["bullet_train/images", "car/images", "cup/images", "fox/images", "test_tube/images"], False),
        (["car/red", "train/steam", "train/diesel"], True),
        (["bus", "car", "train/steam", "train/diesel"], True),
        (list(with_classes({"bus": 0, "car": 0, "train": 0}, ("red", "blue"))), True),
        (list(with_classes({"cat": 0, "dog": 0}, ("indoor", "outdoor"))), True),
    ],
)
def test_classes_that_look_like_splits_are_all_used(tmp_path, folders, is_warned):
    found = read(write_tree(tmp_path, dict.fromkeys(folders, 10)))
    assert set(found.names) == {folder.split("/")[0] for folder in folders}
    assert len(found.train) + len(found.test) == 10 * len(folders)
    assert bool(found.warnings) == is_warned
    assert not read(tmp_path, splits={"train": "."}).warnings


def test_the_user_can_name_the_splits(tmp_path):
    write_tree(tmp_path, with_classes({"2019": 2, "2020": 3, "2021": 1}))
    found = read(tmp_path, splits={"train": "2019", "test": "2020"})
    assert (len(found.train), len(found.test)) == (4, 6) and "2021 (2 images)" in found.warnings
    with pytest.raises(InputError, match=r"data\.splits\.test.*no split '2022'"):
        read(tmp_path, splits={"train": "2019", "test": "2022"})


@pytest.mark.parametrize(
    "left_out", ["extra/cat", "test_hard/dog", "unlabeled", "val", "val/images", "train", "."]
)
def test_images_that_are_left_out_are_named(tmp_path, left_out):
    found = read(write_tree(tmp_path, with_classes({"train": 3, "test": 2}) | {left_out: 1}))
    assert (len(found.train), len(found.test)) == (6, 4)
    assert "1 image" in found.warnings and left_out.split("/")[0] in found.warnings


def test_images_that_cannot_be_read_are_named(tmp_path):
    write_tree(tmp_path, {"cat": 5, "dog": 5})
    (tmp_path / "cat" / "phone.HEIC").write_bytes(b"\0")
    (tmp_path / "cat" / "README").write_text("cats")
    (tmp_path / "dog" / "0.png").rename(tmp_path / "dog" / "download")
    warnings = read(tmp_path).warnings
    assert "cat/phone.HEIC, dog/download" in warnings and "README" not in warnings


@pytest.mark.parametrize(
    "keys",
    [
        "X_train Y_train X_test Y_test",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "xtrain ytrain xdev ydev",
        "train_set_x train_set_y test_set_x test_set_y",
        "x y x_test y_test",
    ],
)
def test_npz_keys(tmp_path, keys):
    np.savez(tmp_path / "a.npz", **dict(zip(keys.split(), (*TRAIN, *TEST), strict=True)))
    found = read(tmp_path / "a.npz")
    np.testing.assert_array_equal(found.train.images(), TRAIN[0])
    np.testing.assert_array_equal(found.test.images(), TEST[0])


@pytest.mark.parametrize("name", ["npz", "svhn", "parquet", "folders.zip", "tfds_array_record"])
def test_every_format_names_a_split_that_it_leaves_out(tmp_path, name):
    source = writers.WRITERS[name](tmp_path, {"train": TRAIN, "test": TEST, "extra": OTHER})
    for _ in ("afresh", "from the cache"):
        found = read(source)
        assert (len(found.train), len(found.test)) == (10, 6) and "extra" in found.warnings
    assert len(read(source, splits={"test": "extra"}).test) == 4


def test_parquet_in_a_hidden_folder_with_an_unlike_split_first(tmp_path):
    folder = writers.parquet(tmp_path, {"training_set": TRAIN, "holdout": TEST}) / "plain_text"
    writers.pq.write_table(writers.pa.table({"note": ["no images"]}), folder / "extra.parquet")
    (folder / "holdout-00000-of-00001.parquet").rename(folder / "holdout-00000-of-00002.parquet")
    found = read(folder.rename(tmp_path / ".hidden"))
    assert (len(found.train), len(found.test)) == (10, 6)
    assert "extra.parquet" in found.warnings and "only 1 of the 2" in found.warnings


def test_a_missing_cifar_batch_is_named(tmp_path):
    folder = writers.cifar_binary(tmp_path, {"train": (X[:20], Y[:20]), "test": (X[20:], Y[20:])})
    (folder / "data_batch_3.bin").unlink()
    assert "lacks data_batch_3" in read(folder).warnings


def test_scoring_says_when_a_source_has_only_training_images(tmp_path):
    known = read(write_tree(tmp_path, with_classes({"train": 5}) | {"val": 3})).preprocessing
    scored = read_for(known, tmp_path)
    assert "val has no class folders" in scored.warnings and "no labelled test" in scored.guesses


def labelled(labels):
    return Split.whole(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)


@given(st.integers(8, 99), st.integers(1, 4), st.integers(0, 2**32 - 1))
def test_a_subset_smaller_than_the_classes_draws_from_all_along_them(count, size, seed):
    split = labelled(np.repeat(np.arange(100), size))
    for chosen in (at_most(split, count, seed), hold_out(split, count / len(split), seed)[0]):
        assert len(set(chosen.labels)) == len(chosen) == count
        assert np.ptp(np.bincount(chosen.labels // 25, minlength=4)) <= 1


def test_every_class_can_be_drawn_when_their_sizes_differ():
    split = labelled(np.repeat(np.arange(20), np.arange(30, 10, -1)))
    assert {label for seed in range(60) for label in at_most(split, 5, seed).labels} == set(range(20))


def test_ordinary_subsets_are_those_of_the_first_release():
    described = load_dataset(DataConfig(train_limit=205, test_limit=33)).describe()
    assert [split["fingerprint"] for split in described.values()] == [
        "0cc2f20232fff9be",
        "20781697157f53a8",
        "7d29f3e78a277982",
    ]


def test_the_summary(tmp_path):
    write_tree(tmp_path, with_classes({"seg_train": 10, "seg_test": 3}))
    dataset = read(tmp_path, validation_fraction=0.1, test_limit=4).dataset
    assert summarise(dataset, "photos").splitlines() == [
        "Data: photos",
        "  train       18 images from the folder seg_train",
        "  validation  2 images held out of the folder seg_train",
        "  test        4 images from the folder seg_test (a sample of 6)",
        "  classes     2, with 9 training images each: cat, dog",
        "  images      8x8 with 3 channels; values from 0 to 255, where 0 is black and 255 is white",
    ]
    assert "only 2 images" in validation_warnings(dataset)[0]
    assert not validation_warnings(load_dataset(DataConfig()))


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ({"dog/test": 2}, ""),
        ({"dog/testing": 2}, ""),
        ({"dog/test": 2, "dog": 1}, "dog: not using 1 image"),
        ({"dog/test": 2, "dog/blurry": 1}, "not using the folder blurry"),
    ],
)
def test_an_odd_folder_does_not_merge_the_splits_within_classes(tmp_path, odd, said):
    found = read(write_tree(tmp_path, {"cat/train": 4, "cat/test": 1, "dog/train": 3} | odd))
    assert (found.names, len(found.train), found.test.labels.tolist()) == (("cat", "dog"), 7, [0, 1, 1])
    assert said in found.warnings and bool(said) == bool(found.warnings)


def test_a_test_folder_among_the_classes_that_it_repeats(tmp_path):
    found = read(write_tree(tmp_path, {"bird": 3, "cat": 3, "dog": 3} | with_classes({"test": 2})))
    assert (found.names, len(found.train)) == (("bird", "cat", "dog"), 9)
    assert found.test.labels.tolist() == [1, 1, 2, 2] and "beside test" in found.warnings


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_classes_that_may_lie_further_down_are_named(tmp_path, layout):
    places = [layout.format(kind=kind, split=split) for kind in ("a", "b") for split in ("train", "test")]
    found = read(write_tree(tmp_path, with_classes(dict.fromkeys(places, 2))))
    assert "each holds the folders cat, dog" in found.warnings


@pytest.mark.parametrize(
    ("file", "is_named"),
    [
        ("labels.csv", True),
        ("metadata.parquet", True),
        ("meta/test.txt", True),
        ("bird.zip", True),
        ("extra.npz", True),
        ("photos.zip", False),
        ("README.txt", False),
        ("dataset_info.json", False),
    ],
)
@pytest.mark.parametrize("holder", [".", "images"])
def test_files_beside_the_folders_are_named_if_they_may_hold_data(tmp_path, holder, file, is_named):
    root = tmp_path / "photos"
    write_tree(root / holder, {"cat": 5, "dog": 5})
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text("not read")
    found = read(root)
    assert found.names == ("cat", "dog")
    assert file in found.warnings if is_named else not found.warnings


def test_images_beside_data_files_are_named(tmp_path):
    folder = writers.cifar_binary(tmp_path, {"train": (X[:20], Y[:20]), "test": (X[20:], Y[20:])})
    assert "not the images in more" in read(write_tree(folder, {"more/cat": 1})).warnings


@pytest.mark.parametrize(
    "unused", [{"split": np.arange(10) > 7}, {"test_idx": np.arange(2)}, {"x_extra": np.ones((2, 3072))}]
)
def test_arrays_that_may_be_images_or_splits_are_named(tmp_path, unused):
    np.savez(tmp_path / "a.npz", x=TRAIN[0], y=TRAIN[1], **unused)
    assert f"not using {next(iter(unused))}" in read(tmp_path / "a.npz").warnings
