"""Stores PyTorch weights as an ordinary run."""

from collections.abc import Mapping, Sequence
from hashlib import sha256

import flax.linen as nn
import jax
from etils import epath

from jaxgate._io.locking import sole_writer
from jaxgate._io.storage import Location, as_path
from jaxgate._types import Json, Variables
from jaxgate.config import Config, DataConfig, load_config
from jaxgate.config.tables import Overrides, Table, flatten, merge
from jaxgate.config.validation import validate
from jaxgate.data import Preprocessing
from jaxgate.errors import InputError
from jaxgate.interop.torch_names import read_state_dict
from jaxgate.interop.weight_files import read_weights
from jaxgate.models import count_parameters
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.runs.claims import RunIdentity, check_claim, claim
from jaxgate.runs.ledger import Ledger
from jaxgate.runs.records import SeedRecord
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


def _data_settings(model: nn.Module, channels: int, published: Mapping[str, Json]) -> Table:
    """Weights do not say how images were prepared. Unless timm says, torchvision's way is assumed."""
    large = model.stem == "imagenet"
    usual = _IMAGENET_MOMENTS if channels == 3 else {"mean": (0.5,), "std": (0.5,)}
    return {
        **{key: published.get(key, value) for key, value in usual.items()},
        "image_size": published.get("input_size", [224 if large else 32])[-1],
        "crop_fraction": published.get("crop_pct", 0.875 if large else 1.0),
    }


def _preprocessing(data: DataConfig, channels: int, class_names: Sequence[str]) -> Preprocessing:
    if not {len(data.mean or ()), len(data.std or ())} <= {1, channels}:
        raise InputError(f"data.mean and data.std need 1 or {channels} values")
    fields = {
        "image_shape": (data.image_size, data.image_size, channels),
        "mean": data.mean,
        "std": data.std,
        "crop_fraction": data.crop_fraction,
        "class_names": class_names,
    }
    return validate(Preprocessing, fields)


def _store(folder: epath.Path, run: RunIdentity, variables: Variables) -> None:
    check_claim(folder, run)
    with sole_writer(folder):
        claim(folder, run)
        record = SeedRecord(0, status="finished")
        checkpoints = SeedCheckpoints(folder, record.seed)
        if checkpoints.recover().record is None:
            checkpoints.save({"best": variables}, record, run.config.checkpoint.keep)
        Ledger(folder, run.config.train.batch_size, run.parameters).open([record.seed], wanted=())


def import_run(
    source: str, out: Location, overrides: Overrides = (), class_names: Sequence[str] | None = None
) -> StoredRun:
    """Stores PyTorch weights as a run, which `eval`, `predict` and `load_run` then open.

    Args:
      source: a weights file, or a Hugging Face name.
      out: the new run's folder.
      overrides: what weights cannot say, such as `data.mean`. `model.alpha` makes it a quotient network.
      class_names: one for each logit. By default the classes are numbered.

    Returns:
      The run.
    """
    asked = load_config({}, overrides)
    given = flatten(asked.model_dump(exclude_unset=True))
    others = given.keys() - set(_SETTABLE)
    if others:
        raise InputError(f"import cannot set {min(others)}; it takes {', '.join(_SETTABLE)}")
    state_dict, published = read_weights(source)
    model_config, model, variables = read_state_dict(
        state_dict, given.get("model.alpha"), asked.model.num_heads
    )
    variables = jax.device_get(variables)
    params = variables["params"]
    channels = params["stem_conv"]["kernel"].shape[2]
    classes = len(params["head"]["bias"])
    if class_names is None:
        class_names = [str(label) for label in range(classes)]
    if not len(set(class_names)) == len(class_names) == classes:
        raise InputError(f"the network needs {classes} different class names; got {len(set(class_names))}")

    assumed = {
        "model": model_config.model_dump(),
        "data": _data_settings(model, channels, published),
        "train": {"batch_size": 32},
    }
    config = validate(Config, merge(assumed, given))
    preprocessing = _preprocessing(config.data, channels, class_names)
    content = sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(variables))).hexdigest()[:16]
    run = RunIdentity(config, preprocessing, {"imported": content}, {}, count_parameters(params))
    _store(as_path(out), run, variables)
    return open_run(out)
