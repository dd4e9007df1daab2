"""Stores PyTorch weights, or an export, as an ordinary run."""

import logging
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256

import jax
from etils import epath

from jaxgate._io.locking import sole_writer
from jaxgate._io.storage import Location, as_path
from jaxgate._types import Variables
from jaxgate.config import Config, DataConfig, load_config
from jaxgate.config.tables import Overrides, Table, flatten
from jaxgate.config.validation import validate
from jaxgate.data import Preprocessing
from jaxgate.data.images import Resizing
from jaxgate.errors import InputError
from jaxgate.interop.checkpoint_files import read_checkpoint
from jaxgate.interop.conversion import Converted, convert, with_two_logits
from jaxgate.interop.networks import list_some
from jaxgate.interop.published import Published
from jaxgate.interop.weight_files import WeightFiles, locate
from jaxgate.models import check_model, count_parameters
from jaxgate.runs.checkpoints import SeedCheckpoints, restore_into
from jaxgate.runs.claims import RunIdentity, check_claim, claim
from jaxgate.runs.exporting import Export, is_export, load_export
from jaxgate.runs.ledger import Ledger
from jaxgate.runs.records import SeedRecord
from jaxgate.runs.stored_run import StoredRun, open_run

NO_HEAD = "(no head: fine-tune this network)"
"""The only class of a network that came without a classifier. It is what `predict` then prints."""

_DATA_KEYS = ("mean", "std", "image_size", *Resizing._fields)
_SETTABLE = ("model.alpha", "model.num_heads", *(f"data.{key}" for key in _DATA_KEYS))
_IMAGENET_MOMENTS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

log = logging.getLogger(__name__)


def data_settings(preprocessing: Preprocessing) -> Table:
    """The `data.*` settings that prepare images as `preprocessing` does."""
    settings = preprocessing.model_dump(include=set(_DATA_KEYS))
    height, width, _ = preprocessing.image_shape
    if height == width:
        settings["image_size"] = height
    return settings


def _changed(preprocessing: Preprocessing, data: Table) -> Preprocessing:
    """The preprocessing with some `data.*` settings laid over it."""
    fields = preprocessing.model_dump() | data
    channels = preprocessing.image_shape[2]
    if "image_size" in data:
        side = fields.pop("image_size")
        fields["image_shape"] = (side, side, channels)
    if not {len(fields["mean"] or ()), len(fields["std"] or ())} <= {1, channels}:
        raise InputError(f"data.mean and data.std need 1 or {channels} values")
    return validate(Preprocessing, fields)


def _usual_preprocessing(converted: Converted) -> Preprocessing:
    """What most such networks were trained with, and numbers for classes."""
    params = converted.variables["params"]
    channels, classes = params["stem_conv"]["kernel"].shape[2], len(params["head"]["bias"])
    side, crop_fraction = (224, 0.875) if converted.model.stem == "imagenet" else (32, 1.0)
    moments = _IMAGENET_MOMENTS if channels == 3 else {"mean": (0.5,), "std": (0.5,)}
    class_names = tuple(map(str, range(classes))) if converted.has_head else (NO_HEAD,)
    fields = {
        "image_shape": (side, side, channels),
        "crop_fraction": crop_fraction,
        "class_names": class_names,
    }
    return validate(Preprocessing, fields | moments)


def _published_preprocessing(usual: Preprocessing, published: Published, has_head: bool) -> Table:
    """What the publisher says, less what cannot be about this network."""
    fields = dict(published.data)
    for key in ("mean", "std"):
        # timm leaves its three values in the config of a network that was rebuilt for grey images.
        if key in fields and len(fields[key]) not in (1, usual.image_shape[2]):
            del fields[key]
    names, classes = published.class_names, len(usual.class_names)
    if names and has_head and len(names) == classes:
        fields["class_names"] = names
    elif names and has_head:
        log.warning(
            "Warning: ignored %d class names that came with a head of %d classes", len(names), classes
        )
    return fields


def _say_guesses(converted: Converted, published: Published, assumed: Table, asked: Config) -> None:
    if published.depth not in (None, converted.depth):
        log.warning(
            "Warning: %s describes a network of depth %d, and these weights have depth %d. If it is another "
            "model's config, move it away",
            *(published.origin, published.depth, converted.depth),
        )
    if published.depth is None and not published.strides:
        stem = (
            "a stem with no stride and no max pool"
            if converted.model.stem == "cifar"
            else "torchvision's strides"
        )
        log.info("Weights do not show how they were used. Assumed %s, ReLUs and an average pool", stem)
    if converted.config.attention == "mha" and "num_heads" not in asked.model.model_fields_set:
        assumed = assumed | {"model.num_heads": asked.model.num_heads}
    if assumed:
        settings = " ".join(f"{key}={value}".replace(" ", "") for key, value in assumed.items())
        log.info("Assumed %s. If it was trained otherwise, import it with your own values", settings)


def _as_classifier(converted: Converted, class_names: Sequence[str] | None) -> Converted:
    """A head with one logit may tell two classes apart, or estimate a number. Two names settle which."""
    if not converted.has_head or len(converted.variables["params"]["head"]["bias"]) != 1:
        return converted
    if class_names is not None and len(class_names) == 2:
        log.info("The head has one logit. Took its sigmoid as the probability of %r", class_names[1])
        return with_two_logits(converted)
    log.warning(
        "Warning: the head has one logit, so predict will give one class a probability of 1. If its sigmoid "
        "tells two classes apart, name them with --classes, the negative one first"
    )
    return converted


def _from_pytorch(
    files: WeightFiles, asked: Config, weights: str | None, class_names: Sequence[str] | None
) -> Export:
    """Converts PyTorch weights to all that an export holds, so that both are stored in one way."""
    checkpoint = read_checkpoint(files.weights)
    published = files.published(checkpoint)
    if published.unmatched and "stretch" not in asked.data.model_fields_set:
        raise InputError(
            f"{published.origin} says that {published.unmatched}. jaxgate cannot do the same, so its "
            "predictions would differ. To import it all the same, add data.stretch=true to stretch each "
            "image to a square, or data.stretch=false to crop it"
        )
    alpha = asked.model.alpha if "alpha" in asked.model.model_fields_set else None
    converted = convert(checkpoint, alpha, asked.model.num_heads, published.strides, weights)
    converted = _as_classifier(converted, class_names or published.class_names)
    usual = _usual_preprocessing(converted)
    known = _published_preprocessing(usual, published, converted.has_head)
    assumed = {
        f"data.{key}": list(value) if isinstance(value, tuple) else value
        for key, value in data_settings(usual).items()
        if key not in {"stretch", *known, *asked.data.model_fields_set}
    }
    _say_guesses(converted, published, assumed, asked)
    return Export(converted.model, converted.variables, _changed(usual, known), converted.config)


def _from_export(files: WeightFiles, asked: Config, weights: str | None, trust_code: bool) -> Export:
    if asked.model.model_fields_set or weights is not None:
        raise InputError(f"{files.weights} is an export, which fixes its one model; only data.* can be set")
    return load_export(files.weights, trust_code=trust_code)


def _with_class_names(preprocessing: Preprocessing, names: Sequence[str]) -> Preprocessing:
    classes = len(preprocessing.class_names)
    if preprocessing.class_names == (NO_HEAD,):
        raise InputError("the network has no head, so it has no classes to name")
    if len(names) != classes:
        raise InputError(f"the network needs {classes} class names; got {len(names)}")
    if repeated := [repr(name) for name, count in Counter(names).items() if count > 1]:
        log.info("Several classes share a name, and each keeps its place: %s", list_some(repeated))
    return _changed(preprocessing, {"class_names": names})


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
    source: str,
    out: Location,
    overrides: Overrides = (),
    class_names: Sequence[str] | None = None,
    *,
    weights: str | None = None,
    trust_code: bool = False,
) -> StoredRun:
    """Stores PyTorch weights or an export as a run, which `eval`, `predict` and `load_run` then open.

    It logs which weights it took, and each setting that it had to assume.

    Args:
      source: a file of weights, its folder, or a Hugging Face name.
      out: the new run's folder.
      overrides: what weights cannot say, such as `data.mean`. `model.alpha` makes it a quotient network.
      class_names: one for each logit, or two for a single logit under a sigmoid. By default they are the
        source's, or else numbers.
      weights: which of a checkpoint's networks to take, such as "state_dict". By default, the averaged one.
      trust_code: whether to import and call the parts of your own that an export names.

    Returns:
      The run.

    Raises:
      InputError: if the source cannot be read, or holds a network that jaxgate cannot build.
    """
    asked = load_config({}, overrides)
    others = flatten(asked.model_dump(exclude_unset=True)).keys() - set(_SETTABLE)
    if others:
        raise InputError(f"import cannot set {min(others)}; it takes {', '.join(_SETTABLE)}")
    files = locate(source)
    if is_export(files.weights):
        network = _from_export(files, asked, weights, trust_code)
    else:
        network = _from_pytorch(files, asked, weights, class_names)
    preprocessing = _changed(network.preprocessing, asked.data.model_dump(exclude_unset=True))
    if class_names is not None:
        preprocessing = _with_class_names(preprocessing, class_names)
    variables = jax.device_get(network.variables)
    if preprocessing.image_shape != network.preprocessing.image_shape:
        restore_into(check_model(network.model, preprocessing.image_shape), variables)  # they must still fit

    data = validate(DataConfig, data_settings(preprocessing), prefix="data.")
    config = validate(Config, {"model": network.config, "data": data, "train": {"batch_size": 32}})
    content = sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(variables))).hexdigest()[:16]
    run = RunIdentity(config, preprocessing, {"imported": content}, {}, count_parameters(variables["params"]))
    _store(as_path(out), run, variables)
    return open_run(out)
