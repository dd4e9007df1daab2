"""Stores PyTorch weights as an ordinary run."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import jax

from jaxgate.config import Config
from jaxgate.config.files import Overrides, flatten, load_config, merge, validate
from jaxgate.data import Preprocessing
from jaxgate.errors import InputError
from jaxgate.interop.torch_names import read_state_dict
from jaxgate.interop.weight_files import read_weights
from jaxgate._io.locking import sole_writer
from jaxgate.models import count_parameters
from jaxgate._io.storage import Location, as_path
from jaxgate.runs import records
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.runs.stored_run import StoredRun, open_run

_SETTABLE = (
    "model.alpha",
    "model.num_heads",
    "data.mean",
    "data.std",
    "data.image_size",
    "data.crop_fraction",
)
_IMAGENET_MOMENTS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def _data_settings(model: Any, channels: int, published: dict[str, Any]) -> dict[str, Any]:
    """Weights do not say how images were prepared. Unless timm says, torchvision's way is assumed."""
    large = model.stem == "imagenet"
    usual = _IMAGENET_MOMENTS if channels == 3 else {"mean": (0.5,), "std": (0.5,)}
    return {
        **{key: published.get(key, value) for key, value in usual.items()},
        "image_size": published.get("input_size", [224 if large else 32])[-1],
        "crop_fraction": published.get("crop_pct", 0.875 if large else 1.0),
    }


def import_run(
    source: str, out: Location, overrides: Overrides = (), class_names: Sequence[str] | None = None
) -> StoredRun:
    """Reads a weights file or a Hugging Face name. `model.alpha` makes it a quotient network."""
    asked = load_config({}, overrides)
    given = flatten(asked.model_dump(exclude_unset=True))
    if others := given.keys() - set(_SETTABLE):
        raise InputError(f"import cannot set {min(others)}; it takes {', '.join(_SETTABLE)}")
    state_dict, published = read_weights(source)
    model_config, model, variables = read_state_dict(
        state_dict, given.get("model.alpha"), asked.model.num_heads
    )
    variables = jax.device_get(variables)
    channels, classes = (
        variables["params"]["stem_conv"]["kernel"].shape[2],
        len(variables["params"]["head"]["bias"]),
    )
    if class_names is not None and not len(set(class_names)) == len(class_names) == classes:
        raise InputError(f"the network needs {classes} different class names; got {len(set(class_names))}")

    document = {"model": model_config.model_dump(), "data": _data_settings(model, channels, published)}
    config = validate(Config, merge(document | {"train": {"batch_size": 32}}, given))
    data = config.data
    if not {len(data.mean or ()), len(data.std or ())} <= {1, channels}:
        raise InputError(f"data.mean and data.std need 1 or {channels} values")
    preprocessing = validate(
        Preprocessing,
        data.model_dump(include={"mean", "std", "crop_fraction"})
        | {"image_shape": (data.image_size, data.image_size, channels)}
        | {"class_names": class_names or list(map(str, range(classes)))},
    )
    content = sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(variables))).hexdigest()[:16]
    folder, record = as_path(out), records.SeedRecord(0, status="finished")
    with sole_writer(folder):
        records.claim(folder, config, preprocessing, {"imported": content})
        checkpoints = SeedCheckpoints(folder, record.seed)
        if checkpoints.recover() is None:
            checkpoints.save({"best": variables}, record.to_json(), config.checkpoint.keep)
        records.publish(folder, [record], config.train.batch_size, count_parameters(variables["params"]))
    return open_run(folder)
