"""Starts a run from another run's network."""

from collections.abc import Callable

import flax.linen as nn
import jax

from jaxgate._io.storage import digest
from jaxgate._types import Variables
from jaxgate.config import Config, PretrainedConfig
from jaxgate.config.validation import validate
from jaxgate.data import Preprocessing
from jaxgate.errors import InputError
from jaxgate.interop.retrofitting import transplant
from jaxgate.models import Backbone
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.runs.stored_run import open_run

Starter = Callable[[Variables], Variables]
"""Lays the pretrained variables over a seed's fresh ones."""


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
    data: dict[str, object] = {"mean": known.mean, "std": known.std, "crop_fraction": known.crop_fraction}
    if height == width:
        data["image_size"] = height
    if channels in (1, 3):
        data["channels"] = channels
    return validate(Config, given | {"model": model, "data": data | given.get("data", {})})


def identify(config: PretrainedConfig) -> dict[str, str]:
    """A hash of the pretrained weights under the key "pretrained", or nothing if there are none."""
    if config.run is None:
        return {}
    run = open_run(config.run)
    checkpoint = SeedCheckpoints(run.folder, config.seed).path(run.latest_record(config.seed)["step"])
    return {"pretrained": digest((checkpoint / "manifest.json").read_text())[:16]}


def make_starter(config: PretrainedConfig, model: nn.Module, preprocessing: Preprocessing) -> Starter | None:
    """Checks that the pretrained weights fit `model`. Returns None if the config names none."""
    if config.run is None:
        return None
    source = open_run(config.run)
    same_width = len(source.preprocessing.class_names) == len(preprocessing.class_names)
    if config.keep_head and not same_width:
        raise InputError("pretrained.keep_head needs data with as many classes as the pretrained network has")
    trained = jax.device_get(source.variables(config.seed))
    has_head = isinstance(model, Backbone) or "head" in trained["params"]
    if not config.keep_head and not has_head:
        raise InputError("name your model's last layer 'head', or set pretrained.keep_head=true")
    example = jax.ShapeDtypeStruct((2, *preprocessing.image_shape), "float32")
    return transplant(model, trained, example, fresh=() if config.keep_head else ("head",))
