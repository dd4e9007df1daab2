"""`jaxgate eval` and `jaxgate predict`."""

import json
from argparse import Namespace
from pathlib import Path

import numpy as np

from jaxgate._io.console import output, print_table
from jaxgate.cli.jobs import percent
from jaxgate.config import DataConfig
from jaxgate.config.files import load_document, validate
from jaxgate.data import Split, load_dataset, load_labelled
from jaxgate.data.decoding import LazyImages
from jaxgate.data.formats.folders import encoded_files, image_files
from jaxgate.devices import runtime
from jaxgate.errors import InputError
from jaxgate.training import StoredRun, open_run

_PREDICTION_BATCH = 32


def _test_split(run: StoredRun, arguments: Namespace) -> Split:
    given = load_document({"data": {"source": arguments.data}} if arguments.data else {}, arguments.overrides)
    if given.keys() - {"data"} or not isinstance(given.get("data", {}), dict):
        raise InputError("eval takes only data.* overrides: the rest is fixed by the run")
    changes = given.get("data", {})
    if fixed := changes.keys() & {"mean", "std", "image_size", "channels", "crop_fraction"}:
        raise InputError(
            f"data.{min(fixed)} is part of the run's preprocessing, which is set by train or import"
        )
    own = run.config.data.model_dump() | {"mix_ratio": 0}
    if changes.get("source", own["source"]) != own["source"] or "imported" in run.inputs:
        if "source" not in changes:
            raise InputError("an imported run has no data of its own; name some with --data")
        return load_labelled(validate(DataConfig, changes, "data."), run.preprocessing)
    test = load_dataset(validate(DataConfig, own | changes, "data.")).test
    assert test is not None
    if changes.keys() <= {"source"} and test.fingerprint != run.inputs.get("test", {}).get("fingerprint"):
        output.print(f"Warning: the test split of {own['source']} is not the one that the run was scored on")
    return test


def evaluate(arguments: Namespace) -> None:
    runtime.keep_freed_memory()
    run = open_run(arguments.run)
    runtime.cache_compilations()
    split = _test_split(run, arguments)
    rows = []
    for seed in run.config.seeds if arguments.seed is None else [arguments.seed]:
        status = run.latest_record(seed)["status"]
        unscored = {"accuracy": None, "loss": None, "examples": 0}
        score = unscored if status == "diverged" else run.evaluate(split, seed)
        rows.append({"seed": seed, "status": status} | {f"test_{key}": value for key, value in score.items()})
    if arguments.json:
        print(json.dumps({"seeds": rows}, indent=1))
        return
    print_table(
        ("seed", "status", "accuracy", "loss", "images"),
        [
            (
                r["seed"],
                r["status"],
                percent(r["test_accuracy"]),
                "-" if r["test_loss"] is None else f"{r['test_loss']:.4f}",
                r["test_examples"],
            )
            for r in rows
        ],
    )


def find_images(names: list[str]) -> list[Path]:
    files = []
    for path in map(Path, names):
        found = image_files(path) if path.is_dir() else [path] if path.is_file() else []
        if not found:
            raise InputError(f"{path} is not an image file, or a folder that holds some")
        files += found
    return files


def as_input(run: StoredRun, files: list[Path]) -> LazyImages:
    shape = run.preprocessing.image_shape
    if shape[2] not in (1, 3):
        raise InputError(f"{run.folder} takes {shape[2]} channels, which image files cannot supply")
    return LazyImages(encoded_files(files), shape, run.preprocessing.crop_fraction)


def predict(arguments: Namespace) -> None:
    if arguments.top < 1:
        raise InputError("--top must be at least 1")
    run, files = open_run(arguments.run), find_images(arguments.images)
    runtime.cache_compilations()
    images, variables, names = (
        as_input(run, files),
        run.variables(arguments.seed),
        run.preprocessing.class_names,
    )
    rows = []
    for start in range(0, len(files), _PREDICTION_BATCH):
        indices = np.arange(start, min(start + _PREDICTION_BATCH, len(files)))
        for index, chances in zip(
            indices, np.asarray(run.probabilities(variables, images[indices])), strict=True
        ):
            rows += [
                {"image": str(files[index]), "class": names[label], "probability": float(chances[label])}
                for label in np.argsort(-chances)[: arguments.top]
            ]
    if arguments.json:
        print(json.dumps(rows, indent=1))
    else:
        print_table(
            ("image", "class", "probability"),
            [(r["image"], r["class"], f"{r['probability']:.3f}") for r in rows],
        )
