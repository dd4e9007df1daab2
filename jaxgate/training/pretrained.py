"""Starts a run from another run's network."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaxgate._io.storage import digest
from jaxgate.config import Config
from jaxgate.config.files import validate
from jaxgate.data import Preprocessing
from jaxgate.errors import InputError
from jaxgate.interop.retrofitting import transplant
from jaxgate.models import Backbone
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.runs.stored_run import open_run


def inherit(config: Config) -> Config:
    """Fills the model and preprocessing keys that `config` leaves unset from the pretrained run."""
    if config.pretrained.run is None:
        return config
    source = open_run(config.pretrained.run)
    given = config.model_dump(exclude_unset=True)
    model = source.config.model.model_dump(exclude_defaults=True) | given.get("model", {})
    if model.get("norm", "bn") != source.config.model.norm:
        model.setdefault("gate_bias_init", 0.0)  # a gate of exactly 1/2 is undone without rounding
    known = source.preprocessing
    height, width, channels = known.image_shape
    data = {"mean": known.mean, "std": known.std, "crop_fraction": known.crop_fraction}
    data |= {"image_size": height} if height == width else {}
    data |= {"channels": channels} if channels in (1, 3) else {}
    return validate(Config, given | {"model": model, "data": data | given.get("data", {})})


def identify(config: Config) -> dict[str, str]:
    if config.pretrained.run is None:
        return {}
    run, seed = open_run(config.pretrained.run), config.pretrained.seed
    checkpoint = SeedCheckpoints(run.folder, seed).path(run.latest_record(seed)["step"])
    return {"pretrained": digest((checkpoint / "manifest.json").read_text())[:16]}


def make_starter(
    config: Config, model: nn.Module, preprocessing: Preprocessing
) -> Callable[[Any], Any] | None:
    """A function that lays the pretrained variables over a seed's fresh ones."""
    if config.pretrained.run is None:
        return None
    source = open_run(config.pretrained.run)
    if config.pretrained.keep_head and len(source.preprocessing.class_names) != len(
        preprocessing.class_names
    ):
        raise InputError("pretrained.keep_head needs data with as many classes as the pretrained network has")
    trained = jax.device_get(source.variables(config.pretrained.seed))
    if (
        not config.pretrained.keep_head
        and not isinstance(model, Backbone)
        and "head" not in trained["params"]
    ):
        raise InputError("name your model's last layer 'head', or set pretrained.keep_head=true")
    fresh = () if config.pretrained.keep_head else ("head",)
    return transplant(model, trained, jax.ShapeDtypeStruct((2, *preprocessing.image_shape), "float32"), fresh)
