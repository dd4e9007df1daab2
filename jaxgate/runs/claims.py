"""Starts a run in a folder, or checks that the run already there is the same one."""

import platform
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata

import jax
from etils import epath

import jaxgate
from jaxgate._io.storage import FORMAT, as_path, json_text, refuse_to_overwrite, write_if_changed
from jaxgate._types import Json
from jaxgate.config import Config
from jaxgate.config.code import Code, CodeRecord, record_code, refuse_changes
from jaxgate.config.tables import differences
from jaxgate.config.validation import validate
from jaxgate.data import Preprocessing
from jaxgate.errors import InputError
from jaxgate.runs.data_changes import has_same_classes, why_it_cannot_resume
from jaxgate.runs.manifests import checkpoint_folders
from jaxgate.runs.reading import DESCRIPTION_FILES, is_run, read_description, read_ended_seeds
from jaxgate.runs.shapes import Environment, LayoutRecord, RunDescription

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "chex", "numpy", "pillow")
# These change where or how fast a run goes, never its result. The data is compared by content.
_FREE_TO_CHANGE = (
    *("description", "seeds", "mesh.", "checkpoint.", "log.", "train.fast_paths", "train.eval_batch_size"),
    *("data.source", "data.splits", "data.mix_source", "data.max_unpacked_gb", "pretrained.run"),
    "data.stream_processes",
)
_FILES_OF_OTHERS = ("study.json", "results.json", "metrics.jsonl", "config.json", "seeds")

# By folder, the configs that this process has trained. They still hold the objects that were given from
# Python, such as a lambda, which the stored names alone could not bring back.
configs_trained_here: dict[str, Config] = {}


@dataclass(frozen=True)
class RunIdentity:
    """All that makes two runs the same, so that their seeds can be pooled.

    Attributes:
      config: the settings.
      preprocessing: the images' shape and normalisation, and the classes.
      inputs: fingerprints of the data, and of any weights that the run starts from.
      code: fingerprints of the user's own parts.
      parameters: the number of values that it trains.
    """

    config: Config
    preprocessing: Preprocessing
    inputs: Mapping[str, Json]
    code: Code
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
    return [seed for seed in seeds if seed in ended or checkpoint_folders(folder, seed)]


def _refuse(folder: epath.Path, what: str, changes: Iterable[str], why: str = "") -> None:
    listed = "; ".join(changes)
    if listed:
        raise InputError(f"{folder} holds a run with {what}: {listed}{why}. Choose another --out")


def check_folder_name(folder: epath.Path) -> None:
    """Raises InputError for a path under which checkpoints could not be read back."""
    if re.search(r"\[.+\]", str(folder)):
        raise InputError(
            f"Orbax cannot store checkpoints under {folder}, whose path has [ ]; choose another --out"
        )


def check_claim(folder: epath.Path, run: RunIdentity, accept_code_change: bool = False) -> None:
    """Checks that `run` may go into `folder`. It changes no file.

    Raises:
      InputError: if the folder holds another run, or the files of something else.
    """
    check_folder_name(folder)
    if not is_run(folder):
        refuse_to_overwrite(folder, _FILES_OF_OTHERS)
        return
    stored = read_description(folder)
    old_config = validate(Config, stored["config"])  # keys added since then take their defaults
    old, new = old_config.model_dump(mode="json"), run.config.model_dump(mode="json")
    _refuse(folder, "another config", differences(old, new, ignore=_FREE_TO_CHANGE))
    why = why_it_cannot_resume(stored, run.preprocessing, run.inputs)
    _refuse(folder, "other data", differences(stored["inputs"], run.inputs), why)
    if not has_same_classes(stored, run.preprocessing):
        old_names, new_names = stored["preprocessing"]["class_names"], list(run.preprocessing.class_names)
        _refuse(folder, "other classes", differences({"names": old_names}, {"names": new_names}), why)
    if run.code and not accept_code_change and _seeds_begun(folder, stored):
        refuse_changes(folder, stored, run.code)


def _write_description(folder: epath.Path, description: Mapping[str, Json]) -> None:
    for name in DESCRIPTION_FILES:
        write_if_changed(folder / name, json_text(description))


def claim(folder: epath.Path, run: RunIdentity, accept_code_change: bool = False) -> list[int]:
    """Checks as `check_claim` does, and then describes `run` in the folder. The caller holds its lock.

    Returns:
      Every seed that the run has been asked for, now or before.
    """
    check_claim(folder, run, accept_code_change)
    config = run.config.model_dump(mode="json")
    source = config["data"]["source"]
    if source != "digits" and not source.startswith("tfds:"):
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
