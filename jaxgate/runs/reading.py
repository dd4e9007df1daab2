"""Reads a run from whichever of its records are intact. It changes no file, and needs no JAX."""

from collections.abc import Iterable
from contextlib import suppress

from etils import epath
from pydantic import BaseModel, TypeAdapter, ValidationError

from jaxgate._io.storage import Damaged, read_record
from jaxgate._types import Json
from jaxgate.errors import InputError
from jaxgate.runs.records import EndedSeed, Predictions, SeedFiles, SeedRecord, read_manifest, read_metrics
from jaxgate.runs.shapes import Environment, RunDescription, RunResults

DESCRIPTION_FILES = ("run.json", "records/run.json")  # the second is a spare copy
_UNUSABLE = (FileNotFoundError, Damaged, ValidationError)
_RESULTS = TypeAdapter(RunResults)


class _EveryDescription(BaseModel):
    config: dict[str, Json]
    preprocessing: dict[str, Json]
    inputs: dict[str, Json]
    environments: list[Environment]


def _migrated_description(stored: Json, folder: epath.Path) -> RunDescription:
    """Format 1 counted the parameters in results.json alone. In format 2, Muon left dense layers to Adam."""
    optimizer = stored["config"].get("optimizer", {})
    if optimizer.get("name") == "muon" and "accumulate" not in optimizer:  # a key that came with that change
        optimizer["options"]["dense"] = False
    if "parameters" not in stored and (results := _read_results(folder)):
        stored["parameters"] = results["parameters"]
    return stored


def _migrated_results(stored: Json) -> Json:
    """Format 1 had no top-5 or balanced accuracy."""
    added = [f"{split}_{kind}_accuracy" for split in ("test", "validation") for kind in ("top5", "balanced")]
    with suppress(KeyError, TypeError):  # the check that follows refuses such a file
        stored["seeds"] = [dict.fromkeys(added) | summary for summary in stored["seeds"]]
    return stored


def has_earlier_reader(stored: RunDescription) -> bool:
    """Whether the run was started before runs kept their scale, when some data was also read otherwise."""
    return "value_range" not in stored["preprocessing"]


def is_run(folder: epath.Path) -> bool:
    """Whether a run has been started in `folder`."""
    return any((folder / name).exists() for name in DESCRIPTION_FILES)


def read_description(folder: epath.Path) -> RunDescription:
    """A run's run.json, or else its spare copy. Raises InputError if neither is intact."""
    if not is_run(folder):
        hint = ""
        if folder.exists() and not folder.is_dir():
            hint = " If it is a file of weights, 'jaxgate import' makes a run of it."
        elif (folder / "study.json").exists():
            hint = " It is a study, whose runs lie under arms/."
        raise InputError(f"{folder} is not a jaxgate run: it has no run.json.{hint}")
    for name in DESCRIPTION_FILES:
        with suppress(*_UNUSABLE):
            stored = read_record(folder / name)
            _EveryDescription.model_validate(stored)
            return _migrated_description(stored, folder)
    raise InputError(
        f"{folder / 'run.json'} is damaged, or was not written by jaxgate, and the run has no intact copy of "
        "it. Restore it from a backup, or train again with another --out"
    )


def _read_results(folder: epath.Path) -> RunResults | None:
    with suppress(*_UNUSABLE):
        return _RESULTS.validate_python(_migrated_results(read_record(folder / "results.json")))
    return None


def _result_in_checkpoint(files: SeedFiles, batch_size: int) -> EndedSeed | None:
    for checkpoint in reversed(files.checkpoints()):
        with suppress(*_UNUSABLE):
            record = SeedRecord(**read_manifest(checkpoint)["record"])
            if record.status != "running":
                return EndedSeed(record.summary(batch_size), record.epochs)
    return None


def read_ended_seeds(folder: epath.Path, seeds: Iterable[int], batch_size: int) -> dict[int, EndedSeed]:
    """Those of `seeds` that have ended: by their records, their last checkpoints, or the summary files."""
    ended, not_found = {}, set()
    for seed in seeds:
        files = SeedFiles(folder, seed)
        if result := files.read_result() or _result_in_checkpoint(files, batch_size):
            ended[seed] = result
        else:
            not_found.add(seed)
    if not_found and (results := _read_results(folder)):
        epochs = read_metrics(folder)
        for summary in results["seeds"]:
            if summary["seed"] in not_found:
                ended[summary["seed"]] = EndedSeed(summary, epochs[summary["seed"]])
    return ended


def read_predictions(folder: epath.Path, seed: int) -> Predictions | None:
    """One seed's answer to each test example. None if it diverged, or if the run did not keep them."""
    return SeedFiles(folder, seed).read_predictions()
