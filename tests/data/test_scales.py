"""Pixel values reach the network on one scale, unclipped."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxgate import InputError
from jaxgate.config import DataConfig
from jaxgate.data import images
from jaxgate.data.formats.folders import encoded_files
from jaxgate.data.images import Planes
from jaxgate.data.loading import load_again, load_unlabelled
from tests.data.reading import read, read_for, with_classes, write_tree
from tests.helpers import pixels

PLACES = ("train/a", "train/b", "test/a", "test/b")


def shares(channels):
    """Four images from 0 to 1. The second is dim, so a scale of its own would show."""
    values = np.random.RandomState(0).rand(4, 6, 8, channels)
    values[0, 0, :2] = [[0], [1]]
    values[1] *= 0.1
    return values


def tiff(**options):
    def write(path, values):
        photometric = "rgb" if values.shape[-1] >= 3 else "minisblack"
        if options.get("planarconfig") == "separate":
            values = np.moveaxis(values, -1, 0)
        tifffile.imwrite(path.with_suffix(".tif"), values.squeeze(), photometric=photometric, **options)

    return write


def png(path, values):
    path.with_suffix(".png").write_bytes(imagecodecs.png_encode(values))


def pgm(path, values):
    Image.fromarray(values[..., 0]).save(path.with_suffix(".pgm"))


def write_set(root, values, write=None):
    for place, image in zip(PLACES, values, strict=True):
        (root / place).mkdir(parents=True)
        (write or tiff())(root / place / "scan", image)
    return root


def both(found):
    return np.concatenate([found.train.images(), found.test.images()])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("dtype", "low", "high", "channels", "write"),
    [
        ("uint16", 0, 4095, 3, tiff(compression="lzw")),
        ("uint16", 0, 4095, 3, tiff(planarconfig="separate", byteorder=">")),
        ("uint16", 0, 4095, 1, tiff(bitspersample=12)),
        ("uint16", 0, 4095, 3, png),
        ("uint16", 0, 65535, 1, png),
        ("uint16", 0, 4095, 1, pgm),
        ("int8", -128, 127, 1, tiff()),
        ("int16", -1024, 3071, 1, tiff(compression="zlib")),
        ("uint32", 0, 4e9, 1, tiff(bigtiff=True)),
        ("float16", -1, 1, 1, tiff()),
        ("float32", 0, 255, 3, tiff()),
        ("float32", 0, 1e-6, 1, tiff()),
        ("float64", 1e9, 1e9 + 1, 1, tiff()),
    ],
)
def test_deep_files_keep_their_values(tmp_path, dtype, low, high, channels, write, stream):
    values = (low + (high - low) * shares(channels)).astype(dtype)
    found = read(write_set(tmp_path, values, write), stream=stream)
    expected = (values.astype(float) - low) / (high - low)
    np.testing.assert_allclose(found.preprocessing.value_range, (low, high), rtol=1e-6)
    np.testing.assert_allclose(both(found), expected, atol=1e-6)
    assert "as black" in found.guesses and not found.warnings

    dim = encoded_files(list((tmp_path / "train/b").iterdir()))  # as `predict` reads it
    np.testing.assert_allclose(
        load_unlabelled(dim, found.preprocessing, DataConfig()).images(), expected[1:2], atol=1e-6
    )


def test_a_hot_pixel_and_a_brighter_test_image_lose_nothing(tmp_path):
    values = (200 * shares(1)).astype(np.uint16)
    values[2, 0, 0] = 60000
    np.testing.assert_allclose(both(read(write_set(tmp_path, values))), values / 255, rtol=1e-6)


@pytest.mark.parametrize("missing", [np.nan, np.inf, np.finfo(np.float32).min])
def test_missing_pixels_are_black_and_named(tmp_path, missing):
    values = (900 * shares(1) - 300).astype(np.float32)
    expected = (values + 300) / 900
    values[1, 2, 3], expected[1, 2, 3] = missing, 0
    found = read(write_set(tmp_path, values))
    np.testing.assert_allclose(both(found), expected, atol=1e-6)
    assert "train/b/scan.tif" in found.warnings


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_further_pages_are_named(tmp_path, dtype):
    write_set(tmp_path, (255 * shares(1)).astype(dtype))
    tifffile.imwrite(tmp_path / "test/b/scan.tif", np.ones((6, 8), dtype), append=True)
    assert "first page" in read(tmp_path).warnings


def test_deep_files_are_turned_upright_resized_and_laid_on_white(tmp_path):
    colour = (65535 * shares(3)).astype(np.uint16)
    opacity = np.full((4, 6, 8, 1), 65535, np.uint16)
    opacity[:, 1] = 0
    turned = np.rot90(np.concatenate([colour, opacity], -1), axes=(1, 2))
    write_set(tmp_path, turned, tiff(extrasamples=["unassalpha"], extratags=[(274, "H", 1, 6)]))
    expected = np.where(opacity, colour / 65535, 1)
    np.testing.assert_allclose(both(read(tmp_path)), expected, atol=1e-6)
    grey = both(read(tmp_path, image_size=3, channels=1, interpolation="box"))
    boxes = expected[:, :, 1:7].reshape(4, 3, 2, 3, 2, 3).mean((2, 4))
    np.testing.assert_allclose(grey[..., 0], boxes @ [0.299, 0.587, 0.114], atol=1e-6)


def test_a_random_crop_of_floats_is_that_of_bytes():
    image = Image.fromarray(pixels(1, 16)[0])
    crops = [
        images.random_resized_crop(picture, (8, 8, 3), np.random.RandomState(0), "nearest")
        for picture in (image, Planes.of(np.asarray(image, float)))
    ]
    np.testing.assert_array_equal(*crops)


def test_the_user_can_give_the_range_and_floats_may_be_mixed_in(tmp_path):
    values = (1023 * shares(3)).astype(np.uint16)
    foreign = write_tree(tmp_path / "photos", {"x": 1, "y": 1})
    found = read(
        write_set(tmp_path / "a", values), value_range=(0, 1023), mix_source=str(foreign), mix_ratio=1
    )
    np.testing.assert_allclose(both(found), values / 1023, atol=1e-6)
    photo = np.asarray(Image.open(foreign / "x/0.png"))
    np.testing.assert_allclose(found.foreign.images()[0], photo[1:7] / 255, atol=1e-3)


def test_twelve_bit_test_files_beside_eight_bit_training_files(tmp_path):
    write_tree(tmp_path, with_classes({"train": 3}))
    (tmp_path / "test/cat").mkdir(parents=True)
    png(tmp_path / "test/cat/scan", np.rint(pixels(1, seed=5)[0] * (4095 / 255)).astype(np.uint16))
    found = read(tmp_path)
    np.testing.assert_array_equal(found.test.images(), pixels(1, seed=5))
    assert "mixes deep images" in found.warnings
    again = load_again(DataConfig(source=str(tmp_path), validation_fraction=0), found.preprocessing, ())
    assert again.describe() == found.dataset.describe()


def test_files_on_two_scales_give_a_warning(tmp_path):
    values = shares(1).astype(np.float32)
    values[2:] *= 255
    assert "test is not on the training images' scale" in read(write_set(tmp_path, values)).warnings


X, Y = pixels(40), np.arange(20) % 2
FORMS = {
    "bytes": lambda x: x,
    "unit": lambda x: x / 255,
    "signed": lambda x: x / 127.5 - 1,
    "standard": lambda x: (x - 127.5) / 50,
    "12 bits": lambda x: x.astype(np.uint16) * 16,
    "16 bits": lambda x: x.astype(np.uint16) * 257,
}


def save(path, train, test):
    np.savez(path, x_train=FORMS[train](X[:20]), y_train=Y, x_test=FORMS[test](X[20:]), y_test=Y)
    return path


@pytest.mark.parametrize("train", FORMS)
@pytest.mark.parametrize("test", FORMS)
def test_arrays_reach_the_network_alike_or_something_is_said(tmp_path, train, test):
    def is_alike(split, known):
        seen = known.normalise(split.images())
        return abs(seen.mean()) < 0.1 and abs(seen.std() - 1) < 0.1

    alone = read(save(tmp_path / "alone.npz", train, train))
    assert is_alike(alone.test, alone.preprocessing) and not alone.warnings
    mixed = save(tmp_path / "mixed.npz", train, test)
    scored = read_for(alone.preprocessing, mixed)
    assert is_alike(scored.split, alone.preprocessing) or scored.warnings
    try:
        found = read(mixed)
    except InputError as error:
        assert "scale" in str(error)
    else:
        assert is_alike(found.test, found.preprocessing) != bool(found.warnings)


def test_tiny_values_in_arrays_are_not_rounded_away(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X[:20] * 1e-9, y_train=Y, x_test=X[20:] * 1e-9, y_test=Y)
    np.testing.assert_allclose(read(tmp_path / "a.npz").test.images(), X[20:] * 1e-9, rtol=1e-6)


def test_dim_arrays_are_scored_on_the_runs_scale(tmp_path):
    known = read(save(tmp_path / "a.npz", "16 bits", "16 bits")).preprocessing
    np.savez(tmp_path / "dim.npz", x_test=X[20:].astype(np.uint16), y_test=Y)
    np.testing.assert_allclose(
        read_for(known, tmp_path / "dim.npz").split.images(), X[20:] / 65535, rtol=1e-6
    )


@pytest.mark.parametrize(("dtype", "no_data"), [("float32", -9999), ("int16", -32768), ("uint16", 65535)])
def test_a_maps_declared_no_data_value_does_not_set_the_scale(tmp_path, dtype, no_data):
    values = (shares(1) * 4095).astype(dtype)
    marked = values.copy()
    marked[:, -1, -1], values[:, -1, -1] = no_data, 0
    found = read(write_set(tmp_path, marked, tiff(extratags=[("GDAL_NODATA", "s", 0, str(no_data))])))
    np.testing.assert_allclose(both(found), values / 4095, atol=1e-6)
    assert "no-data" in found.warnings


@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
def test_eight_bit_bands_past_the_third_are_named(tmp_path, photometric):
    def write(path, bands):
        extra = ["unspecified"] * (1 if photometric == "rgb" else 3)
        tifffile.imwrite(path.with_suffix(".tif"), bands, photometric=photometric, extrasamples=extra)

    values = (shares(4) * 255).astype(np.uint8)
    found = read(write_set(tmp_path, values, write))
    seen = both(found)
    np.testing.assert_allclose(seen * (1 if seen.dtype == np.uint8 else 255), values[..., :3], atol=1e-3)
    assert "at most three bands" in found.warnings


def test_eight_bit_splits_on_two_scales_are_noticed(tmp_path):
    images, labels = pixels(8, 8), np.arange(8) % 2
    np.savez(tmp_path / "a.npz", x_train=images, y_train=labels, x_test=images // 128, y_test=labels)
    found = read(tmp_path / "a.npz")
    assert "Its pixels reach 1, and theirs reach 255" in found.warnings
    assert "all 0 or 1" in read_for(found.preprocessing, tmp_path / "a.npz").warnings
