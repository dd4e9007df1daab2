"""Finds the files of some weights, on disk or on Hugging Face, and reads and writes plain state dicts."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from jaxgate._io.storage import RESULTS_FORMAT, Location, write_file
from jaxgate._types import Json, PyTree
from jaxgate.config.files import read_text
from jaxgate.data.source import check_link
from jaxgate.errors import InputError, require
from jaxgate.interop.checkpoint_files import USUAL_KEYS, Arrays, Checkpoint, read_checkpoint
from jaxgate.interop.conversion import StateDict
from jaxgate.interop.networks import choose_network, list_some, unwrapped
from jaxgate.interop.published import (
    Published,
    check_file_name,
    from_checkpoint,
    from_config,
    in_label_order,
    names_in,
)

_CONFIG = "config.json"
_PROCESSOR = "preprocessor_config.json"
_USUAL_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".pth", ".th", ".pt", ".bin", ".tar", ".ckpt", ".npz", ".safetensors")
_SUFFIXES_OF_NAMES = (".txt", ".json", ".csv", ".names")

log = logging.getLogger(__name__)


def _read_json(path: Path) -> Json:
    """Reads a small JSON file. Raises InputError if it is too large or cannot be parsed."""
    text = read_text(path)
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be parsed") from None
    except ValueError as error:
        raise InputError(f"{path} cannot be parsed: {error}") from None


@dataclass(frozen=True)
class WeightFiles:
    """A local file of weights, with the config.json and preprocessor_config.json beside it, if any."""

    weights: Path
    config: Path | None = None
    processor: Path | None = None

    @cached_property
    def settings(self) -> Json:
        return _read_json(self.config) if self.config else None

    def published(self, checkpoint: Checkpoint) -> Published:
        """What the config says about the weights, and where it is silent, what the checkpoint says."""
        saved = from_checkpoint(checkpoint.entries)
        processor = _read_json(self.processor) if self.processor else None
        described = from_config(self.settings, processor, str(self.config))
        if described is None:
            if self.config:
                log.warning(
                    "Warning: ignored %s, as it is no ResNet's config from timm or transformers", self.config
                )
            check_file_name(self.weights.name)
            return saved
        read = " and ".join(path.name for path in (self.config, self.processor) if path)
        log.info("Read %s beside the weights", read)
        # A training script's own classes belong to these very weights, whichever config lies beside them.
        class_names = saved.class_names or described.class_names
        data, strides = saved.data | described.data, saved.strides | described.strides
        unmatched = described.unmatched or (None if "stretch" in described.data else saved.unmatched)
        return replace(described, data=data, class_names=class_names, strides=strides, unmatched=unmatched)


def _file_in(folder: Path) -> Path:
    names = [path.name for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and path.is_file()]
    usual = [name for name in _USUAL_FILES if name in names]
    if not usual and len(names) != 1:
        found = (
            f"several files of weights, so name one: {list_some(names)}" if names else "no file of weights"
        )
        raise InputError(f"the folder {folder} holds {found}")
    weights = folder / (usual or names)[0]
    log.info("Took %s", weights)
    return weights


def _hub_name(source: str) -> str | None:
    """The repository that some text names. None if it looks like a file, which is never sought online."""
    name = re.sub(r"^hf([-_]hub)?:", "", source)
    is_file_name = name.lower().endswith(_SUFFIXES + _SUFFIXES_OF_NAMES)
    return name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not is_file_name else None


def _fetch(repository: str, *alternatives: str) -> Path:
    """Downloads the first of some files that a repository on Hugging Face has."""
    hub = require("huggingface_hub", "hub", "importing by name")
    errors = []
    for file in alternatives:
        try:
            return Path(hub.hf_hub_download(repository, file))
        except Exception as error:  # the client's errors have no common class
            errors.append(error)
    cause = str(errors[0]).strip().partition("\n")[0]
    raise InputError(f"cannot fetch {repository} from Hugging Face: {cause} A downloaded file works too")


def locate(source: str) -> WeightFiles:
    """The files of a file of weights, of its folder, or of a repository such as `timm/resnet18.a1_in1k`."""
    path = Path(source).expanduser()
    check_link(path)
    if path.is_file() or path.is_dir():
        folder = path if path.is_dir() else path.parent
        for name in (_CONFIG, _PROCESSOR, *(_USUAL_FILES if path.is_dir() else ())):
            check_link(
                folder / name
            )  # as Hugging Face's cache leaves them when it is copied without its blobs
        beside = (file if file.is_file() else None for file in (folder / _CONFIG, folder / _PROCESSOR))
        return WeightFiles(path if path.is_file() else _file_in(path), *beside)
    repository = _hub_name(source)
    if repository is None:
        raise InputError(
            f"{source!r} is neither a file nor a Hugging Face name such as timm/resnet18.a1_in1k"
        )
    files = WeightFiles(config=_fetch(repository, _CONFIG), weights=_fetch(repository, *_USUAL_FILES))
    if isinstance(files.settings, dict) and "model_type" in files.settings:
        with suppress(InputError):  # without it, the import says which settings it assumed
            return replace(files, processor=_fetch(repository, _PROCESSOR))
    return files


def locate_class_names(source: str) -> Path:
    """The file that `--classes` means: a local one, or the config.json of a repository on Hugging Face."""
    path, repository = Path(source).expanduser(), _hub_name(source)
    if repository is None or path.parent.is_dir():
        return path
    return _fetch(repository, _CONFIG)


def read_class_names(path: Path) -> list[str]:
    """Reads a name from each line, or a .json list, table or config. A name may occur twice."""
    if not path.is_file():
        raise InputError(f"--classes: {path} is not a file")
    if path.suffix.lower() != ".json":
        return [line.strip() for line in read_text(path).split("\n") if line.strip()]
    document = _read_json(path)
    names = names_in(document) or in_label_order(document)
    if names is None:
        raise InputError(f"{path} must hold a list of class names, or a table that numbers them from 0")
    return names


def _main_state_dict(checkpoint: Checkpoint) -> Arrays:
    """The state dict with the ResNet that an import would take, or else the one under a usual key."""
    state_dicts = checkpoint.state_dicts
    if len(state_dicts) > 1 and (network := choose_network(checkpoint)):
        enclosing = [prefix for prefix in state_dicts if network.prefix.startswith(unwrapped(prefix))]
        return state_dicts[max(enclosing or state_dicts, key=len)]
    usual = [f"{key}." for key in USUAL_KEYS if f"{key}." in state_dicts]
    return state_dicts[usual[0] if usual else next(iter(state_dicts))]


def read_weights(source: str) -> tuple[StateDict, dict[str, Json]]:
    """Reads a state dict from a file, a folder or Hugging Face. Pickled code is never run.

    Of several ResNets in one checkpoint, it takes the one that `jaxgate import` would, and logs which.

    Args:
      source: A PyTorch, .safetensors or .npz file, its folder, or a name such as `timm/resnet18.a1_in1k`.

    Returns:
      The state dict as NumPy arrays, and timm's `pretrained_cfg`, which says how to prepare images. That is
      empty unless timm's config.json lies beside the weights.

    Raises:
      InputError: The source cannot be found or read, or holds no state dict.
    """
    files = locate(source)
    checkpoint = read_checkpoint(files.weights)
    state_dict = _main_state_dict(checkpoint)
    try:
        if files.published(checkpoint).strides:
            log.warning(
                "Warning: its strides lie in unusual places. import_run keeps them, from_torch cannot"
            )
    except InputError as error:  # the weights are sound, and the caller may have a model of their own
        log.warning("Warning: %s", error)
        return state_dict, {}
    settings = files.settings if isinstance(files.settings, dict) else {}
    return state_dict, settings.get("pretrained_cfg", {})


def write_safetensors(
    path: Location, variables: Mapping[str, PyTree], description: Mapping[str, object]
) -> None:
    """Writes a model's variables to a safetensors file, under Flax paths such as `params/head/kernel`.

    Args:
      path: The file to write. It may be on `gs://`.
      variables: The model's collections, by name.
      description: The file's metadata. Each value is stored as JSON.

    Example:
      >>> import tempfile
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     file = f"{folder}/model.safetensors"
      ...     write_safetensors(file, {"params": {"head": {"bias": np.zeros(3, np.float32)}}}, {"seed": 0})
      ...     weights, _ = read_weights(file)
      >>> list(weights)
      ['params/head/bias']
    """
    leaves = traverse_util.flatten_dict(dict(variables), sep="/")
    arrays = {name: np.array(leaf, order="C") for name, leaf in leaves.items()}
    entries = {"jaxgate_format": RESULTS_FORMAT, **description}
    metadata = {key: json.dumps(value) for key, value in entries.items()}
    write_file(path, safetensors.numpy.save(arrays, metadata))
