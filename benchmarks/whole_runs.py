"""Times `train` itself: against its bare step, and as the seeds or the images grow."""

import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import workers
from benchmarks.networks import NETWORKS
from benchmarks.ours import UNCHANGED, config_for
from jaxgate.config import Config, load_config
from jaxgate.data import Dataset, Split
from jaxgate.devices import runtime
from jaxgate.training import train

_ONE_EPOCH = {"model": {"name": "resnet20"}, "train": {"epochs": 1, "batch_size": 128}}


def _dataset(count: int) -> Dataset:
    random = np.random.default_rng(0)
    images = random.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    return Dataset(Split.whole(images, random.integers(10, size=count)), None, None, UNCHANGED)


def _seconds(config: Config, dataset: Dataset | None) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        train(config, folder, dataset)
        return time.perf_counter() - started


def loop_share(weights: dict[str, Any], rounds: int, steps: int = 90) -> list[float]:
    """Bare time over whole-run time. A run includes initialisation, augmentation, logs and a checkpoint."""
    workers.prepare("jaxgate", "bn", weights)
    config = config_for(NETWORKS["bn"])
    config = config.model_copy(
        update={"data": config.data.model_copy(update={"crop_padding": 4, "flip": True})}
    )
    dataset = _dataset(steps * config.train.batch_size)
    _seconds(config, dataset)  # compiles

    def bare() -> float:
        return 2 * workers.seconds_for(steps // 2)

    shares, before = [], bare()
    for _ in range(rounds):
        whole, after = _seconds(config, dataset), bare()
        shares.append((before + after) / 2 / whole)
        before = after
    return shares


@cache
def _warmed_up(images: int) -> Dataset:
    runtime.keep_freed_memory()
    dataset = _dataset(images)
    _seconds(load_config(_ONE_EPOCH), dataset)  # compiles
    return dataset


def scaled_run(seeds: int, images: int) -> tuple[float, float]:
    """Seconds after compilation, and peak gigabytes, for one epoch of ResNet-20."""
    return _seconds(load_config(_ONE_EPOCH, {"seeds": seeds}), _warmed_up(images)), workers.peak_gigabytes()


def streamed_run(images: int) -> float:
    """Peak gigabytes for one epoch streamed from JPEG files, of which 10,000 would decode to 0.5 GB."""
    runtime.keep_freed_memory()
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for index in range(images):
            path = Path(folder, str(index % 10), f"{index}.jpg")
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((160, 160)).save(
                path
            )
        data = {"source": folder, "image_size": 128, "stream": True, "random_resized_crop": True}
        settings = {"model": {"name": "resnet18", "width": 2}, "train": {"epochs": 1, "batch_size": 32}}
        _seconds(load_config(settings | {"data": data}), None)
    return workers.peak_gigabytes()
