import numpy as np
import pytest
from PIL import Image

from jaxgate.config import DataConfig
from jaxgate.data import load_dataset, load_labelled

PIXELS = np.random.RandomState(0).randint(0, 256, (4, 12, 12, 3), np.uint8)


@pytest.mark.parametrize("form", ["files", "streamed", "arrays"])
def test_each_interpolation_gives_pillows_pixels_in_training_and_in_scoring(tmp_path, form):
    if form == "arrays":
        labels = np.arange(4) // 2
        np.savez(tmp_path / "data.npz", x_train=~PIXELS, y_train=labels, x_test=PIXELS, y_test=labels)
    else:
        for split, images in (("train", ~PIXELS), ("test", PIXELS)):
            for index, pixels in enumerate(images):
                (tmp_path / split / "ab"[index // 2]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(tmp_path / split / "ab"[index // 2] / f"{index}.png")
    source = {"source": str(tmp_path), "stream": form == "streamed"}
    for name in ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"):
        expected = [Image.fromarray(one).resize((5, 5), Image.Resampling[name.upper()]) for one in PIXELS]
        dataset = load_dataset(DataConfig(**source, image_size=5, interpolation=name))
        np.testing.assert_array_equal(dataset.test.images(), expected)
        scored = load_labelled(DataConfig(**source), dataset.preprocessing)
        np.testing.assert_array_equal(scored.images(), expected)
