import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import InputError
from jaxgate.config import DataConfig
from jaxgate.data import load_dataset
from tests.helpers import normal, pixels

X, Y = pixels(20), np.arange(20) % 4


def load(folder, x=X, y=Y, settings=None, **arrays):
    splits = {"x_train": x, "y_train": y, "x_test": np.flip(x), "y_test": y}
    np.savez(folder / "data.npz", **splits | arrays)
    return load_dataset(DataConfig(source=str(folder / "data.npz"), **(settings or {})))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.transpose(0, 3, 1, 2), Y[:, None]),
        (X / 255, np.eye(4)[Y]),
        (X.astype(np.float32), Y.astype(float)),
        (X.astype(np.uint16) * 257, np.array(list("abcd"))[Y]),
        (np.asfortranarray(X.astype(int)), Y.astype(np.uint8)),
    ],
)
def test_arrays_as_people_save_them(tmp_path, x, y):
    assert load(tmp_path, x, y).describe() == load(tmp_path).describe()


def test_standardised_floats_are_kept_as_they_are(tmp_path):
    x = normal(20, 8, 8)
    np.testing.assert_array_equal(load(tmp_path, x).test.images(), np.flip(x)[..., None])


def test_normalisation_comes_from_the_training_images(tmp_path):
    dataset = load(tmp_path, x_test=0 * X)
    normalised = dataset.preprocessing.normalise(dataset.train.images())
    np.testing.assert_allclose(
        [normalised.mean((0, 1, 2)), normalised.std((0, 1, 2))], [[0] * 3, [1] * 3], atol=1e-4
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X[:, :3]}, "both of axes 1 and 3.*data.layout"),
        ({"x": X.reshape(20, -1)}, r"shape \(N, H, W\)"),
        ({"x": X * np.nan}, "NaN"),
        ({"x": X / 255, "x_test": X.astype(float)}, "not the training images' scale"),
        ({"y": Y[:19]}, "20 images and 19 labels"),
        ({"y": Y + 0.5}, "whole numbers"),
        ({"y": np.full((20, 4), 0.25)}, "not one-hot"),
        ({"y": Y - 1}, "label -1"),
        ({"y": 0 * Y}, "one class"),
        ({"y_test": Y + 1}, "test has the label 4"),
        ({"x_val": X}, "no y_val"),
    ],
)
def test_bad_arrays_say_why(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, **arrays)


def test_layout_settles_an_ambiguous_shape(tmp_path):
    assert load(tmp_path, X[:, :3], settings={"layout": "NCHW"}).preprocessing.image_shape == (8, 3, 3)


@given(st.floats(0.05, 0.5), st.integers(0, 2**32 - 1))
def test_splits_are_disjoint_complete_and_stratified(fraction, seed):
    dataset = load_dataset(DataConfig(validation_fraction=fraction, split_seed=seed))
    splits = dataset.train, dataset.validation, dataset.test
    assert sorted(np.concatenate([split.rows for split in splits])) == list(range(1797))
    assert all(np.ptp(np.bincount(split.labels, minlength=10)) <= 2 + 0.006 * len(split) for split in splits)
