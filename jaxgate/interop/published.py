"""What the publisher of some weights says about them, in a config.json or in the checkpoint itself.

Keys and shapes do not show strides, activations, pooling, classes or how images were prepared. So a config
can reveal that weights with a plain ResNet's keys belong to a network that computes something else.
"""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from jaxgate._types import Json
from jaxgate.config import DataConfig
from jaxgate.config.tables import Table
from jaxgate.config.validation import validate
from jaxgate.errors import InputError
from jaxgate.interop.checkpoint_files import nested_dicts
from jaxgate.interop.networks import words_of

_PLAIN_IN_TIMM = re.compile(
    r"((tv|ssl|swsl|ig|gluon)_)?(wide_)?resnex?t(?P<depth>\d+)(_2|_v1b|_\d+x\d+d)?(\.[\w.-]+)?"
)
_ANTI_ALIASED = re.compile(r"resnex?t_?(blur|aa(?![a-z]))", re.IGNORECASE)
# The values with which timm's arguments leave a ResNet as it is. None stands for an argument's default.
_PLAIN_ARGUMENTS: dict[str, tuple[object, ...]] = {
    "global_pool": (None, "", "avg", "fast", "fastavg"),
    "output_stride": (None, 32),
    "act_layer": (None, "relu"),
    "norm_layer": (None, "batchnorm", "batchnorm2d"),
    "aa_layer": (None,),
    "bn_eps": (None, 1e-5),
    "block_args": (None, {}),
}
# A training script's own config.json may have an "architecture" too, but none of these.
_ALSO_IN_TIMM = {"num_features", "first_conv", "crop_pct", "model_args", "global_pool", "label_names"}
# By these, the arguments in a checkpoint are known as those of timm's or torchvision's train.py.
_IN_TRAINING_SCRIPTS = {"gp", "crop_pct", "model_kwargs", "interpolation"}
# Scripts name their network under keys such as "arch", "model_name" or "model.backbone.name".
_ABOUT_THE_NETWORK = re.compile(r"_(arch|architecture|model|net|network|backbone|encoder)_")
_ABOUT_ANOTHER_THING = re.compile(r"_(teacher|dir|folder|path)_")
_CLASS_KEYS = (
    "id2label",
    "label_names",
    "labels",
    "class_names",
    "classes",
    "CLASSES",
    "idx_to_class",
    "class_to_idx",
)
_CLASSES_NESTED_IN = (
    "pretrained_cfg",
    "meta",
    "dataset_meta",
    "hyper_parameters",
    "hparams",
    "args",
    "config",
    "cfg",
)
_NEVER_CROPPED_FROM = 384  # transformers' processor for ResNets squashes images to this size and above

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Published:
    """What is known about some weights, beyond their keys and shapes."""

    origin: str = "the checkpoint"
    data: Table = field(default_factory=dict)  # the `data.*` settings that prepare images as it does
    class_names: list[str] | None = None
    depth: int | None = None
    strides: Table = field(default_factory=dict)  # the fields of `ResNet` that put strides in unusual places
    unmatched: str | None = None  # what it does to images that jaxgate cannot


def from_config(config: Json, processor: Json, origin: str) -> Published | None:
    """Reads timm's config.json, or transformers' with its processor's. None for that of anything else."""
    config = _table(config)
    _refuse_anti_aliasing(config, origin)
    try:
        if "pretrained_cfg" in config or ("architecture" in config and config.keys() & _ALSO_IN_TIMM):
            published = _from_timm(config, origin)
        elif config.get("model_type") == "resnet":
            published = _from_transformers(config, _table(processor), origin)
        else:
            return None
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, ZeroDivisionError) as error:
        raise InputError(f"{origin} has a value of the wrong kind: {error}") from error
    validate(DataConfig, published.data, prefix=f"{origin} gives an impossible data.")
    return published


def from_checkpoint(entries: Mapping[object, object]) -> Published:
    """Reads what a training script saved beside the weights, which is often nothing."""
    origin, saved = Published.origin, _table(entries)
    _refuse_anti_aliasing(saved, origin)
    data: Table = {}
    unmatched = None
    arguments, meta = _table(saved.get("args")), _table(saved.get("meta"))
    if arguments.keys() & _IN_TRAINING_SCRIPTS:
        own_flags = {"global_pool": arguments.get("gp"), "bn_eps": arguments.get("bn_eps")}
        _refuse_other_arguments(own_flags | dict(_table(arguments.get("model_kwargs"))), origin)
        data, unmatched = _training_images(arguments)
    text = meta.get("cfg", meta.get("config"))  # OpenMMLab keeps its whole config here, as text
    is_caffe_style = isinstance(text, str) and re.search(r"\bstyle\s*=\s*['\"]caffe", text)
    strides: Table = {"strides_in": "conv1x1"} if is_caffe_style else {}
    return Published(origin, data, names_in(saved), None, strides, unmatched)


def check_file_name(name: str) -> None:
    """Refuses a file that is named after an anti-aliased ResNet, when no config says what it holds."""
    if _ANTI_ALIASED.search(name):
        raise InputError(
            f"by its name, {name} is an anti-aliased ResNet. jaxgate has no such network, and as a plain "
            "ResNet these weights would give other predictions. If it is a plain one, rename the file"
        )


def _table(value: object) -> Mapping[str, Json]:
    return value if isinstance(value, Mapping) else {}


def _another_network(origin: str, fact: str) -> InputError:
    return InputError(
        f"{origin} says that {fact}. jaxgate has no such network, and as a plain ResNet these weights "
        "would give other predictions"
    )


def _refuse_anti_aliasing(settings: Mapping[str, Json], origin: str) -> None:
    """An anti-aliased ResNet has a plain one's keys, so only its name, at any depth, gives it away."""
    for prefix, table in nested_dicts(settings):
        for key, name in table.items():
            if not (isinstance(name, str) and _ANTI_ALIASED.search(name)):
                continue
            words = words_of(f"{prefix}{key}")
            if _ABOUT_THE_NETWORK.search(words) and not _ABOUT_ANOTHER_THING.search(words):
                fact = f"this is {name!r:.80}, which is anti-aliased: it blurs before a stride"
                raise _another_network(origin, fact)


def _refuse_other_arguments(arguments: Mapping[str, Json], origin: str) -> None:
    for key, plain_values in _PLAIN_ARGUMENTS.items():
        value = arguments.get(key)
        if (value.lower() if isinstance(value, str) else value) not in plain_values:
            raise _another_network(origin, f"{key} is {value!r:.80}")


def _from_timm(config: Mapping[str, Json], origin: str) -> Published:
    preparation = _table(config.get("pretrained_cfg")) or config  # older configs have one level
    architecture = config.get("architecture", preparation.get("architecture"))
    plain = _PLAIN_IN_TIMM.fullmatch(str(architecture))
    if architecture is not None and plain is None:
        raise _another_network(origin, f"the architecture is {architecture!r:.80}")
    _refuse_other_arguments(config, origin)
    _refuse_other_arguments(_table(config.get("model_args")), origin)
    depth = int(plain["depth"]) if plain else None
    return Published(origin, _timm_images(preparation), names_in(config), depth, {}, _unmatched(preparation))


def _from_transformers(config: Mapping[str, Json], processor: Mapping[str, Json], origin: str) -> Published:
    if config.get("hidden_act", "relu") != "relu":
        raise _another_network(origin, f"the activation, hidden_act, is {config['hidden_act']!r:.80}")
    strides: Table = {}
    if _flag(config, "downsample_in_first_stage"):
        strides["first_stage_strides"] = 2
    if _flag(config, "downsample_in_bottleneck"):
        strides["strides_in"] = "conv1x1"
    depths = config.get("depths")
    layers_per_block = 2 if config.get("layer_type") == "basic" else 3
    depth = sum(depths) * layers_per_block + 2 if depths else None
    return Published(
        origin, _transformers_images(processor), names_in(config), depth, strides, _unmatched(processor)
    )


def _flag(config: Mapping[str, Json], key: str) -> bool:
    value = config.get(key) or False
    if not isinstance(value, int):
        raise ValueError(f"{key} must be true or false; got {value!r:.80}")
    return bool(value)


def _training_images(arguments: Mapping[str, Json]) -> tuple[Table, str | None]:
    """The settings that the train.py of timm or of torchvision was given."""
    given = {key: value for key, value in arguments.items() if value}  # the others are None or ""
    with suppress(TypeError, ValueError, LookupError):  # another script may mean other things by these names
        if side := given.get("img_size", given.get("val_crop_size")):
            given["input_size"] = [3, side, side]
        if "val_resize_size" in given:
            given["crop_pct"] = given["val_crop_size"] / given["val_resize_size"]
        data = _timm_images(given)
        validate(DataConfig, data)
        return data, _unmatched(given)
    return {}, None


def _unmatched(preparation: Mapping[str, Json]) -> str | None:
    """Reads timm's settings, or those of transformers' processor."""
    shape = preparation.get("test_input_size") or preparation.get("input_size")
    steps = {"crop_size": preparation.get("do_center_crop"), "size": preparation.get("do_resize", True)}
    sizes = [_table(preparation.get(key)) for key, is_taken in steps.items() if is_taken]
    sides = [(size.get("height"), size.get("width")) for size in sizes]
    for height, width in [*sides, shape[1:]] if shape else sides:
        if height != width:
            return f"images are brought to {height}x{width} pixels"
    return "images are padded to a square" if preparation.get("crop_mode") == "border" else None


def _without_none(data: Table) -> Table:
    return {key: value for key, value in data.items() if value is not None}


def _timm_images(preparation: Mapping[str, Json]) -> Table:
    """Reads timm's `pretrained_cfg`. Where it has a size and a crop for testing, those are taken.

    >>> _timm_images({"input_size": [3, 224, 224], "crop_pct": 0.95, "interpolation": "bilinear"})
    {'interpolation': 'bilinear', 'crop_fraction': 0.95, 'image_size': 224}
    """
    data = {key: preparation.get(key) for key in ("mean", "std", "interpolation")}
    data["crop_fraction"] = preparation.get("test_crop_pct") or preparation.get("crop_pct")
    training_shape = preparation.get("input_size")
    shape = preparation.get("test_input_size") or training_shape
    if shape:
        _, _, data["image_size"] = shape
    if training_shape and shape != training_shape:
        log.info("timm trained it at %s pixels and tests it at %s", training_shape[-1], data["image_size"])
    data["stretch"] = {"squash": True, "center": False}.get(preparation.get("crop_mode", ""))
    return _without_none(data)


def _processor_side(size: Json) -> int:
    if not isinstance(size, Mapping):
        return size
    return size.get("shortest_edge") or size["width"]


def _processor_size(processor: Mapping[str, Json]) -> Table:
    size = processor.get("size")
    if size is None or not processor.get("do_resize", True):
        return {}
    side = _processor_side(size)
    gives_both_sides = isinstance(size, Mapping) and not size.get("shortest_edge")
    if processor.get("do_center_crop") and processor.get("crop_size"):
        cropped_side = _processor_side(processor["crop_size"])
        stretch = gives_both_sides or None
        return {"image_size": cropped_side, "crop_fraction": cropped_side / side, "stretch": stretch}
    if side >= _NEVER_CROPPED_FROM or gives_both_sides:
        return {"image_size": side, "crop_fraction": 1.0, "stretch": True}
    return {"image_size": side, "crop_fraction": processor.get("crop_pct")}


def _transformers_images(processor: Mapping[str, Json]) -> Table:
    """Reads transformers' preprocessor_config.json.

    >>> _transformers_images({"size": {"shortest_edge": 224}, "crop_pct": 0.875, "resample": 2})
    {'image_size': 224, 'crop_fraction': 0.875, 'interpolation': 'bilinear'}
    """
    data = _processor_size(processor)
    if processor.get("resample") is not None:
        data["interpolation"] = Image.Resampling(processor["resample"]).name.lower()
    moments = {"mean": processor.get("image_mean"), "std": processor.get("image_std")}
    if not processor.get("do_normalize", True):
        moments = {"mean": 0.0, "std": 1.0}
    # jaxgate's mean and std apply to pixels / 255, and the processor's to pixels * rescale_factor.
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    for key, values in _without_none(moments).items():
        data[key] = [float(value) / (255 * factor) for value in np.ravel(values)]
    return _without_none(data)


def in_label_order(names: object) -> list[str] | None:
    """Takes a list of names, a table from numbers to names, or a table from names to numbers."""
    if isinstance(names, Mapping):
        if all(isinstance(value, int) for value in names.values()):
            by_number = {str(number): name for name, number in names.items()}
        else:
            by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(label)) for label in range(len(names))]
    if not isinstance(names, list | tuple) or not names:
        return None
    # imagenet_class_index.json gives each class a pair: its WordNet ID and its name.
    names = [name[-1] if isinstance(name, list) and name else name for name in names]
    return [str(name) for name in names] if all(isinstance(name, str | int) for name in names) else None


def names_in(document: object, depth: int = 3) -> list[str] | None:
    """The class names in a config or a checkpoint, unless they are only transformers' placeholders.

    >>> names_in({"meta": {"class_to_idx": {"dog": 1, "cat": 0}}})
    ['cat', 'dog']
    """
    if not isinstance(document, Mapping) or not depth:
        return None
    for key in _CLASS_KEYS:
        names = in_label_order(document.get(key))
        if names and names != [f"LABEL_{label}" for label in range(len(names))]:
            in_words = _table(document.get("label_descriptions"))  # timm's, for IDs such as n01440764
            return [str(in_words.get(name, name)) if name[1:].isdigit() else name for name in names]
    return next(filter(None, (names_in(document.get(key), depth - 1) for key in _CLASSES_NESTED_IN)), None)
