"""Writes one seed of a run as a file that stands on its own, and loads such a file."""

import json
from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util

from jaxgate._io.storage import RESULTS_FORMAT, Location
from jaxgate._types import Json, Variables
from jaxgate.config import ModelConfig
from jaxgate.config.references import OBJECT_PREFIX
from jaxgate.config.tables import check_depth
from jaxgate.config.validation import validate
from jaxgate.data import Preprocessing
from jaxgate.errors import InputError
from jaxgate.interop import write_safetensors
from jaxgate.interop.checkpoint_files import read_safetensors
from jaxgate.interop.conversion import ANY_RESNET, check_values
from jaxgate.models import build_model, check_model
from jaxgate.runs.checkpoints import restore_into
from jaxgate.runs.stored_run import StoredRun

_FORMAT_KEY = "jaxgate_format"
_DESCRIPTION = {_FORMAT_KEY: int, "model": dict, "preprocessing": dict, "class_names": list}


@dataclass(frozen=True)
class Export:
    """A network as `load_export` returns it.

    Attributes:
      model: the network, to be called as `model.apply(variables, images, train=False)`.
      variables: its trained variables.
      preprocessing: how to prepare images for it, and the names of its classes.
      config: the settings that build the model.
    """

    model: nn.Module
    variables: Variables
    preprocessing: Preprocessing
    config: ModelConfig


def export_run(run: StoredRun, out: Location, seed: int) -> None:
    """Writes the seed's best variables to the safetensors file `out`, with what is needed to use them."""
    model = run.config.model
    unused = () if run.preprocessing.stretch else ("stretch",)  # earlier releases would refuse the key
    description = {
        "model": model.model_dump(mode="json", exclude_defaults=True) | {"name": model.name},
        "preprocessing": run.preprocessing.model_dump(mode="json", exclude={"class_names", *unused}),
        "class_names": run.preprocessing.class_names,
        "seed": seed,
    }
    write_safetensors(out, run.variables(seed), description)


def is_export(path: Path) -> bool:
    """Whether jaxgate wrote the file, whatever its name. Only the file's header is read."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _FORMAT_KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def _description(metadata: dict[str, str], path: Path) -> dict[str, Json]:
    description = {}
    for key, kind in _DESCRIPTION.items():
        try:
            description[key] = json.loads(metadata[key])
        except (KeyError, ValueError, RecursionError):
            description[key] = None
        if not isinstance(description[key], kind):
            raise InputError(f"{path} was not written by 'jaxgate export': it has no sound {key!r}")
        if key == _FORMAT_KEY and description[key] > RESULTS_FORMAT:
            raise InputError(
                f"{path} has format {description[key]}, and this release reads up to {RESULTS_FORMAT}: "
                "upgrade jaxgate"
            )
    check_depth(description, path)
    return description


def _objects_in(option: Json) -> list[str]:
    if isinstance(option, dict | list):
        items = option.values() if isinstance(option, dict) else option
        return [name for item in items for name in _objects_in(item)]
    return [option] if isinstance(option, str) and option.startswith(OBJECT_PREFIX) else []


def _refuse_code(config: ModelConfig, path: Path) -> None:
    """Building a model calls whatever its config names, and a file from a stranger could name anything."""
    parts = (config.name, config.norm, config.attention or "", config.block)
    names = [part for part in parts if ":" in part and part != ANY_RESNET]
    names += _objects_in(config.model_dump(mode="json"))
    if names:
        raise InputError(
            f"building the model of {path} would import and call {', '.join(names)}. If you trust that "
            "code, pass --trust-code, or trust_code=True in Python"
        )


def load_export(path: Location, *, trust_code: bool = False) -> Export:
    """Loads a file that `jaxgate export` wrote. It needs no run folder.

    Args:
      path: the file, on a local disk.
      trust_code: whether to import and call the parts of your own that the file names.

    Returns:
      The model, its variables, and the preprocessing with the class names.

    Raises:
      InputError: if the file is damaged or no export, holds values that cannot be right, or names code that
        is not trusted.

    Example:
      >>> import tempfile
      >>> from jaxgate import create_model
      >>> images = jnp.zeros((1, 8, 8, 3), jnp.uint8)
      >>> shapes = check_model(create_model("resnet8", num_classes=2, width=2), (8, 8, 3))
      >>> description = {
      ...     "model": {"name": "resnet8", "width": 2},
      ...     "preprocessing": {"image_shape": [8, 8, 3], "mean": [0.5], "std": [0.5]},
      ...     "class_names": ["cat", "dog"],
      ... }
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     file = f"{folder}/pets.safetensors"
      ...     write_safetensors(file, jax.tree.map(jnp.ones_like, shapes), description)
      ...     pets = load_export(file)
      >>> logits = pets.model.apply(pets.variables, pets.preprocessing.normalise(images), train=False)
      >>> logits.shape, pets.preprocessing.class_names
      ((1, 2), ('cat', 'dog'))
    """
    file = Path(path).expanduser()
    arrays, metadata = read_safetensors(file)
    description = _description(metadata, file)
    config = validate(ModelConfig, description["model"], prefix=f"{file}: model.")
    fields = description["preprocessing"] | {"class_names": description["class_names"]}
    preprocessing = validate(Preprocessing, fields, prefix=f"{file}: preprocessing.")
    if not (
        np.isfinite([*preprocessing.mean, *preprocessing.std]).all() and min(preprocessing.std, default=0) > 0
    ):
        raise InputError(f"{file}: preprocessing needs a finite mean, and a finite std above 0")
    if not trust_code:
        _refuse_code(config, file)
    classes = len(preprocessing.class_names)
    model = build_model(config, classes)
    shapes = check_model(model, preprocessing.image_shape, classes)
    variables = restore_into(shapes, traverse_util.unflatten_dict(arrays, sep="/"))
    for key, array in arrays.items():
        if key.startswith(("params/", "batch_stats/")) and jnp.issubdtype(array.dtype, jnp.floating):
            check_values(f"{file}: {key}", array, key.startswith("batch_stats/") and key.endswith("/var"))
    return Export(model, jax.tree.map(jnp.asarray, variables), preprocessing, config)
