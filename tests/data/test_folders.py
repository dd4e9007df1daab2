import unicodedata

import numpy as np
import pytest
from PIL import Image

from jaxgate import InputError
from jaxgate.config import DataConfig
from jaxgate.data import images, load_dataset, load_labelled
from jaxgate.data.formats import read_source
from tests.helpers import pixels, write_folders


def load(source, **settings):
    return load_dataset(DataConfig(source=str(source), **settings))


def write(root, count=20, **options):
    return write_folders(root, pixels(count, seed=count), np.arange(count) % 2, **options)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.PNG", Image.new("L", (9, 7), 100), (100, 100, 100)),
        ("bilevel.bmp", Image.new("1", (9, 7), 1), (255, 255, 255)),
        ("palette.gif", Image.new("RGB", (9, 7), (10, 20, 30)).quantize(), (10, 20, 30)),
        ("opaque.png", Image.new("RGBA", (9, 7), (10, 20, 30, 255)), (10, 20, 30)),
        ("clear.png", Image.new("RGBA", (9, 7), (10, 20, 30, 0)), (255, 255, 255)),
        ("cmyk.JPG", Image.new("CMYK", (9, 7), (255, 0, 255, 0)), (0, 255, 0)),
        ("deep.png", Image.fromarray(np.full((7, 9), 100 * 257, np.uint16)), (100, 100, 100)),
        ("float.tiff", Image.fromarray(np.full((7, 9), 0.2, np.float32)), (51, 51, 51)),
    ],
)
def test_every_kind_of_image_joins_an_rgb_set(tmp_path, name, image, expected):
    write(tmp_path / "train")
    (tmp_path / "test" / "dog").mkdir(parents=True)
    image.save(tmp_path / "test" / "dog" / name)
    test = load(tmp_path).test
    np.testing.assert_allclose(test.images(), np.broadcast_to(expected, (1, 8, 8, 3)), atol=1)
    assert test.labels.tolist() == [1]  # the training classes are reused


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_exif_rotation(tmp_path, suffix):
    upright = pixels(1)[0, :5]
    path = tmp_path / f"turned.{suffix}"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(path, exif=exif, lossless=True)
    assert images.read_shape(path, "") == (5, 8, 3)
    np.testing.assert_array_equal(images.decode(path, "", 3), upright)


def test_stray_files_and_accents_change_nothing(tmp_path):
    clean = load(write(tmp_path / "clean", names=("café", "train")))
    messy = write(tmp_path / "messy", names=(unicodedata.normalize("NFD", "café"), "train"))
    for name in (
        ".ipynb_checkpoints/a.png",
        "__MACOSX/b.png",
        "train/._c.png",
        "train/Thumbs.db",
        "docs/a.txt",
        "a.csv",
    ):
        (messy / name).parent.mkdir(exist_ok=True)
        (messy / name).write_text("junk")
    assert load(messy).describe() == clean.describe()
    assert load(messy).preprocessing.class_names == ("café", "train")


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ({"": 50}, (36, 4, 10)),
        ({"train": 50}, (36, 4, 10)),
        ({"Train": 20, "val": 6}, (18, 2, 6)),
        ({"wrapper/train": 20, "wrapper/valid": 4, "wrapper/test": 6}, (20, 4, 6)),
    ],
)
def test_splits(tmp_path, folders, sizes):
    for name, count in folders.items():
        write(tmp_path / name, count)
    dataset = load(tmp_path)
    assert (len(dataset.train), len(dataset.validation), len(dataset.test)) == sizes


def test_mixed_sizes_become_their_typical_square(tmp_path):
    Image.new("RGB", (40, 30)).save(write(tmp_path) / "cat" / "wide.jpeg")
    assert load(tmp_path).preprocessing.image_shape == (8, 8, 3)
    assert load(tmp_path, image_size=4, channels=1).train.images().shape[1:] == (4, 4, 1)


def test_the_cache_is_used_until_a_file_changes(tmp_path, monkeypatch):
    before = load(write(tmp_path)).describe()
    with monkeypatch.context() as patch:
        patch.setattr(images, "_opened", None)
        assert load(tmp_path).describe() == before
    Image.new("RGB", (8, 8)).save(tmp_path / "cat" / "00000.png")
    assert load(tmp_path).describe() != before


@pytest.mark.parametrize("kept", [0, 10, 100])
def test_a_corrupt_image_is_named(tmp_path, kept):
    victim = write(tmp_path) / "dog" / "00003.png"
    victim.write_bytes(victim.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"dog/00003\.png"):
        load(tmp_path)


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    (write(tmp_path) / "cat" / "huge.ppm").write_bytes(b"P6 11000 11000 255 ")
    with pytest.raises(InputError, match=r"huge\.ppm is larger than the limit"):
        load(tmp_path)


def test_bad_layouts(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no labelled data"):
        load(tmp_path)
    write(tmp_path / "train")
    write(tmp_path / "test", names=("cat", "fox"))
    with pytest.raises(InputError, match="'fox', which training lacks"):
        load(tmp_path)
    (tmp_path / "train" / "cat" / "loop").symlink_to(tmp_path / "train" / "cat")
    with pytest.raises(InputError, match="looping link"):
        load(tmp_path)


def test_other_data_is_matched_to_a_networks_classes_by_name(tmp_path):
    known = load(write(tmp_path / "a")).preprocessing.model_copy(
        update={"class_names": ("fox", "dog", "cat")}
    )
    assert load_labelled(DataConfig(source=str(tmp_path / "a")), known).labels.tolist() == [2] * 10 + [1] * 10
    write_folders(tmp_path / "dogs", pixels(2), [1, 1])
    assert load_labelled(DataConfig(source=str(tmp_path / "dogs")), known).labels.tolist() == [1, 1]
    with pytest.raises(InputError, match="'eel' is not among"):
        load_labelled(DataConfig(source=str(write(tmp_path / "b", names=("cat", "eel")))), known)


@pytest.mark.parametrize("stray", [None, "notes.txt"])
def test_a_lone_folder_of_images_is_one_class(tmp_path, stray):
    root = write_folders(tmp_path / "wrapper", pixels(3), [0, 0, 0])
    if stray:
        (root / "cat" / stray).write_text("taken in May")
    source = read_source(DataConfig(source=str(tmp_path)))
    assert source.class_names == ("cat",) and len(source.parts["train"].labels) == 3
