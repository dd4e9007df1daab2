"""Starts a run in a folder, or checks that the run already there is the same one."""

import io
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from zipfile import BadZipFile

import jax
import numpy as np
from etils import epath

import jaxgate
from jaxgate._io.storage import FORMAT, as_path, json_text, refuse_to_overwrite, write_file, write_if_changed
from jaxgate._types import Json
from jaxgate.config import Config
from jaxgate.config.code import Code, CodeRecord, record_code, refuse_changes
from jaxgate.config.tables import differences
from jaxgate.config.validation import validate
from jaxgate.data import Preprocessing, Split
from jaxgate.data.classes import number_names
from jaxgate.data.notes import listed
from jaxgate.data.overlap import ImageIndex
from jaxgate.errors import InputError
from jaxgate.runs.reading import (
    DESCRIPTION_FILES,
    has_earlier_reader,
    is_run,
    read_description,
    read_ended_seeds,
)
from jaxgate.runs.records import SeedFiles
from jaxgate.runs.shapes import Environment, LayoutRecord, RunDescription

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "chex", "numpy", "pillow")
# These change where or how fast a run goes, never its result. The data is compared by content.
_FREE_TO_CHANGE = (
    *("description", "seeds", "mesh.", "checkpoint.", "log.", "train.fast_paths", "train.eval_batch_size"),
    *("data.source", "data.splits", "data.mix_source", "data.max_unpacked_gb", "pretrained.run"),
    "data.stream_processes",
)
_FILES_OF_OTHERS = ("study.json", "results.json", "metrics.jsonl", "config.json", "seeds")
GIVEN_IN_PYTHON = "(arrays given in Python)"  # the `data.source` of a dataset that was read from nowhere
_INDEX_FILE = "records/training_images.npz"

# By folder, the configs that this process has trained. They still hold the objects that were given from
# Python, such as a lambda, which the stored names alone could not bring back.
configs_trained_here: dict[str, Config] = {}


@dataclass(frozen=True)
class RunIdentity:
    """All that makes two runs the same, so that their seeds can be pooled."""

    config: Config
    preprocessing: Preprocessing
    inputs: Mapping[str, Json]  # hashes of the data, and of any weights that the run starts from
    code: Code  # of the user's own parts
    parameters: int


def describe_environment() -> Environment:
    """The libraries and devices of this process."""
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return Environment(
        versions={"python": platform.python_version(), "jaxgate": jaxgate.__version__, **libraries},
        device=jax.devices()[0].device_kind,
        devices=jax.device_count(),
        processes=jax.process_count(),
    )


def _seeds_begun(folder: epath.Path, stored: RunDescription) -> list[int]:
    seeds = stored["config"]["seeds"]
    ended = read_ended_seeds(folder, seeds, stored["config"]["train"]["batch_size"])
    return [seed for seed in seeds if seed in ended or SeedFiles(folder, seed).checkpoints()]


def training_fingerprints(folder: epath.Path) -> list[str]:
    """That of the training images of the run in `folder`, if there is one, as `load_dataset` takes it."""
    inputs = read_description(folder)["inputs"] if is_run(folder) else {}
    return [inputs["train"]["fingerprint"]] if "train" in inputs else []


def keeps_muon_off_dense(folder: epath.Path, config: Config) -> bool:
    """Whether `config` leaves Muon's `dense` open, and the run in `folder` was started without it."""
    if config.optimizer.name != "muon" or "dense" in config.optimizer.options or not is_run(folder):
        return False
    return read_description(folder)["config"]["optimizer"].get("options", {}).get("dense") is False


def without_dense(config: Config) -> Config:
    """The config under which such a run goes on, so that all its seeds are trained by one rule."""
    options = {**config.optimizer.options, "dense": False}
    return config.model_copy(update={"optimizer": config.optimizer.model_copy(update={"options": options})})


def check_folder_name(folder: epath.Path) -> None:
    """Raises InputError for a path under which checkpoints could not be read back."""
    if re.search(r"\[.+\]", str(folder)):
        raise InputError(
            f"Orbax cannot store checkpoints under {folder}, whose path has [ ]; choose another --out"
        )


def check_claim(folder: epath.Path, run: RunIdentity, accept_code_change: bool = False) -> None:
    """Raises InputError if `folder` holds another run, or the files of something else. It changes no file."""
    check_folder_name(folder)
    if not is_run(folder):
        refuse_to_overwrite(folder, _FILES_OF_OTHERS)
        return

    def refuse(what: str, changes: list[str], why: str = "") -> None:
        if changes:
            raise InputError(
                f"{folder} holds a run with {what}: {'; '.join(changes)}{why}. Choose another --out"
            )

    stored = read_description(folder)
    old = validate(Config, stored["config"]).model_dump(mode="json")  # keys added since take their defaults
    config = without_dense(run.config) if keeps_muon_off_dense(folder, run.config) else run.config
    refuse("another config", differences(old, config.model_dump(mode="json"), ignore=_FREE_TO_CHANGE))
    old_names, names = list(stored["preprocessing"]["class_names"]), list(run.preprocessing.class_names)
    same_classes = old_names in (names, list(number_names(len(names))))  # numbered classes may gain names
    why = ""
    if has_earlier_reader(stored) and "imported" not in stored["inputs"]:
        how = f": it took the classes to be {listed(old_names)}, and they are {listed(names)}"
        why = (
            ". If the files have not changed, the cause is that an earlier release of jaxgate read them less "
            f"correctly{'' if same_classes else how}. The run still opens, but cannot resume"
        )
    refuse("other data", differences(stored["inputs"], run.inputs), why)
    if not same_classes:
        refuse("other classes", differences({"names": old_names}, {"names": names}), why)
    if run.code and not accept_code_change and _seeds_begun(folder, stored):
        refuse_changes(folder, stored, run.code)


def _write_description(folder: epath.Path, description: Mapping[str, Json]) -> None:
    for name in DESCRIPTION_FILES:
        write_if_changed(folder / name, json_text(description))


def claim(folder: epath.Path, run: RunIdentity, accept_code_change: bool = False) -> list[int]:
    """Describes `run` in a folder whose lock the caller holds. Returns every seed it has been asked for."""
    check_claim(folder, run, accept_code_change)
    config = run.config.model_dump(mode="json")
    source = config["data"]["source"]
    if source not in ("digits", GIVEN_IN_PYTHON) and not source.startswith("tfds:"):
        config["data"]["source"] = str(as_path(source))  # so that eval finds it from any folder
    environments = [describe_environment()]
    layouts = {}
    if is_run(folder):
        stored = read_description(folder)
        config["seeds"] = list(dict.fromkeys([*stored["config"]["seeds"], *config["seeds"]]))
        ended = read_ended_seeds(folder, run.config.seeds, run.config.train.batch_size)
        if environments[0] in stored["environments"] or len(ended) == len(run.config.seeds):
            environments = []
        environments = stored["environments"] + environments
        layouts = {"layouts": stored["layouts"]} if "layouts" in stored else {}
        code = record_code(folder, stored, run.code, _seeds_begun(folder, stored) if run.code else [])
    else:
        code = record_code(folder, CodeRecord(), run.code, [])
    description = {
        "format": FORMAT,
        "config": config,
        "preprocessing": run.preprocessing.model_dump(mode="json"),
        "inputs": run.inputs,
        "environments": environments,
        "parameters": run.parameters,
        **code,
        **layouts,
    }
    _write_description(folder, description)
    write_if_changed(folder / "config.json", json_text(config))
    configs_trained_here[str(folder)] = run.config
    return config["seeds"]


def record_layout(folder: epath.Path, layout: LayoutRecord) -> None:
    """Adds a layout to the description of the run in `folder`. The caller holds its lock."""
    stored = read_description(folder)
    _write_description(folder, {**stored, "layouts": [*stored.get("layouts", []), layout]})


def read_index(folder: epath.Path) -> ImageIndex | None:
    """The index by which `eval` knows a run's training images again, or None if it has none intact."""
    damage = (OSError, ValueError, KeyError, EOFError, RuntimeError, BadZipFile)
    with suppress(*damage), np.load(io.BytesIO((folder / _INDEX_FILE).read_bytes())) as arrays:
        return ImageIndex(int(arrays["examples"]), arrays["hashes"], arrays["sketches"])
    return None


def keep_index(folder: epath.Path, train: Split) -> None:
    """Writes the index of `train` into a run's folder, unless it is there. The caller holds the lock."""
    if read_index(folder) is None:
        index, content = train.index, io.BytesIO()
        np.savez(content, examples=index.examples, hashes=index.hashes, sketches=index.sketches)
        write_file(folder / _INDEX_FILE, content.getvalue())
