"""Starts a run from another run's network."""

import logging
from collections.abc import Callable
from contextlib import suppress

import flax.linen as nn
import jax
import numpy as np
import optax

from jaxgate._io.storage import as_path, digest
from jaxgate._types import PyTree, Variables
from jaxgate.config import Config, PretrainedConfig
from jaxgate.config.validation import validate
from jaxgate.data import Preprocessing
from jaxgate.data.classes import Labelling, relabel
from jaxgate.data.notes import listed
from jaxgate.errors import InputError
from jaxgate.interop.retrofitting import transplant
from jaxgate.models import Backbone
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.runs.importing import data_settings
from jaxgate.runs.stored_run import StoredRun, open_run
from jaxgate.training.update_rules import Roles

Starter = Callable[[Variables], Variables]
"""Lays the pretrained variables over a seed's fresh ones."""

log = logging.getLogger(__name__)


def _open_source(folder: str) -> StoredRun:
    if not folder:
        raise InputError(
            "set pretrained.run to the run to start from, such as one that 'jaxgate import' made"
        )
    try:
        return open_run(folder)
    except InputError as error:
        if as_path(folder).is_dir():
            raise
        raise InputError(
            f"pretrained.run: {folder} is not a jaxgate run. To make one from a file of weights or a "
            "Hugging Face name, use 'jaxgate import'"
        ) from error


def inherit(config: Config) -> Config:
    """Fills the model and preprocessing keys that `config` leaves unset from the pretrained run."""
    if config.pretrained.run is None:
        return config
    source = _open_source(config.pretrained.run)
    given = config.model_dump(exclude_unset=True)
    model = source.config.model.model_dump(exclude_defaults=True) | given.get("model", {})
    if model.get("norm", "bn") != source.config.model.norm:
        model.setdefault("gate_bias_init", 0.0)  # a gate of exactly 1/2 is undone without rounding
    data = data_settings(source.preprocessing)
    channels = source.preprocessing.image_shape[2]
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


def _match_head(trained: Variables, known: tuple[str, ...], wanted: tuple[str, ...]) -> Variables:
    """Puts a kept head's logits in the order of the data's classes, which are matched as `eval` does."""
    if known == wanted:
        return trained
    head = trained["params"].get("head", {})
    if "kernel" in head:
        with suppress(InputError):  # the names do not match, and the user asked to keep the head anyway
            order = relabel(Labelling(np.arange(len(wanted)), wanted), known, "the data", of_a_run=True)
            reordered = {name: values[..., order] for name, values in head.items()}
            return trained | {"params": trained["params"] | {"head": reordered}}
    pairs = listed(f"{name!r} is {old_name!r}" for name, old_name in zip(wanted, known, strict=True))
    log.warning("Warning: the kept head is matched to the data's classes by position, not by name: %s", pairs)
    return trained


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
    if config.keep_head:
        trained = _match_head(trained, source.preprocessing.class_names, preprocessing.class_names)
    example = jax.ShapeDtypeStruct((2, *preprocessing.image_shape), "float32")
    return transplant(model, trained, example, fresh=() if config.keep_head else ("head",))


def fast_head_adamw(
    learning_rate: optax.ScalarOrSchedule, head_factor: float = 10.0, weight_decay: float = 0.05
) -> optax.GradientTransformation:
    """AdamW for fine-tuning, in which the layer named "head" learns faster than the rest.

    A new head starts from nothing. At one rate for all, either it is too slow, or the trained layers are
    bent to suit it while it is still wrong (Kumar et al., 2022, "Fine-Tuning can Distort Pretrained
    Features and Underperform Out-of-Distribution").

    Args:
      learning_rate: the rate of the trained layers.
      head_factor: how many times higher the head's rate is.
      weight_decay: the decoupled decay of kernels. Biases and scales do not decay.

    Returns:
      The optimizer.

    Example:
      >>> params = {"stem": {"bias": jax.numpy.ones(())}, "head": {"bias": jax.numpy.ones(())}}
      >>> optimizer = fast_head_adamw(0.01)
      >>> updates, _ = optimizer.update(params, optimizer.init(params), params)
      >>> {layer: round(float(update["bias"]), 4) for layer, update in updates.items()}
      {'head': -0.1, 'stem': -0.01}
    """

    def head(params: PyTree) -> dict[str, bool]:
        return {layer: layer == "head" for layer in params}

    adamw = optax.adamw(learning_rate, weight_decay=weight_decay, mask=Roles().decaying)
    return optax.chain(adamw, optax.masked(optax.scale(head_factor), head))
