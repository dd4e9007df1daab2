"""`jaxgate eval`."""

import json
from argparse import ArgumentParser, Namespace

from jaxgate._io.console import output, percent, print_table
from jaxgate._types import Json
from jaxgate.cli._scored_images import ScoredImages, choose_images
from jaxgate.cli._stored import add_run_arguments
from jaxgate.config.files import load_document
from jaxgate.config.tables import Table
from jaxgate.data import Split
from jaxgate.data.images import Resizing
from jaxgate.data.notes import counted
from jaxgate.devices import runtime
from jaxgate.errors import InputError
from jaxgate.runs import StoredRun, open_run

_PREPROCESSING_KEYS = {"mean", "std", "image_size", "channels", *Resizing._fields}
_NOT_SCORED = {
    "accuracy": None,
    "loss": None,
    "examples": 0,
    "top5_accuracy": None,
    "balanced_accuracy": None,
}


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    add_run_arguments(parser)
    parser.add_argument("overrides", nargs="*", default=[], metavar="data.key=value")
    parser.add_argument("--data", metavar="SOURCE", help="the same as data.source=SOURCE")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _data_changes(arguments: Namespace) -> Table:
    given = load_document({"data": {"source": arguments.data}} if arguments.data else {}, arguments.overrides)
    changes = given.pop("data", {})
    if given or not isinstance(changes, dict):
        raise InputError("eval takes only data.* overrides: the rest is fixed by the run")
    fixed = changes.keys() & _PREPROCESSING_KEYS
    if fixed:
        raise InputError(
            f"data.{min(fixed)} is part of the run's preprocessing, which is set by train or import"
        )
    return changes


def _announce(images: ScoredImages) -> None:
    which = ", the run's own test split" if images.is_runs_test_split else ""
    output.print(f"Scoring {counted(len(images.split))} of {images.source}, {images.split.origin}{which}")


def _describe(images: ScoredImages) -> dict[str, Json]:
    overlap = images.overlap
    return {
        "source": images.source,
        "origin": images.split.origin,
        "is_runs_test_split": images.is_runs_test_split,
        "training_images": overlap.identical if overlap else None,
    }


def _score_seed(stored: StoredRun, split: Split, seed: int) -> dict[str, Json]:
    status = stored.latest_record(seed)["status"]
    score = _NOT_SCORED if status == "diverged" else stored.evaluate(split, seed)
    return {"seed": seed, "status": status} | {f"test_{name}": value for name, value in score.items()}


def _row(scored: dict[str, Json]) -> tuple[object, ...]:
    loss = "-" if scored["test_loss"] is None else f"{scored['test_loss']:.4f}"
    return scored["seed"], scored["status"], percent(scored["test_accuracy"]), loss, scored["test_examples"]


def run(arguments: Namespace) -> None:
    """Scores each seed of the run, and prints the scores."""
    runtime.keep_freed_memory()
    stored = open_run(arguments.run)
    runtime.cache_compilations()
    images = choose_images(stored, _data_changes(arguments))
    seeds = stored.config.seeds if arguments.seed is None else [arguments.seed]
    scored = [_score_seed(stored, images.split, seed) for seed in seeds]
    if arguments.json:
        print(json.dumps({"seeds": scored, "data": _describe(images)}, indent=1))
    else:
        _announce(images)
        print_table(("seed", "status", "accuracy", "loss", "images"), map(_row, scored))
