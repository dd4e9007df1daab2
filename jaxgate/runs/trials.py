"""The trainer's runs as a study's trials: which studies it can score, and what a run tells. No JAX."""

import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from etils import epath

from jaxgate._types import Json
from jaxgate.config import Config
from jaxgate.config.code import change_warnings
from jaxgate.config.tables import flatten
from jaxgate.errors import InputError, suggestion
from jaxgate.report.methods import code
from jaxgate.report.metrics import direction_of
from jaxgate.report.record import Cost, Setup, TrialResult, arms_in
from jaxgate.report.wording import counted, series
from jaxgate.runs.reading import read_description, read_ended_seeds
from jaxgate.runs.records import EndedSeed

if TYPE_CHECKING:
    from jaxgate.study.plan import Plan

METRICS = ("accuracy", "loss", "top5_accuracy", "balanced_accuracy")
_DEFINE_THE_TEST_SPLIT = ("source", "test_fraction", "test_limit", "split_seed")
_DEFINE_THE_SPLITS = (*_DEFINE_THE_TEST_SPLIT, "validation_fraction", "train_limit")
# The settings that methods.md states even at their defaults.
_ALWAYS_STATED = {
    "data.source": "Source",
    "model.name": "Network",
    "model.norm": "Normalisation",
    "train.epochs": "Epochs",
    "train.batch_size": "Batch size",
    "train.loss": "Loss",
    "train.dtype": "Arithmetic",
    "optimizer.name": "Optimizer",
    "optimizer.learning_rate": "Learning rate",
    "optimizer.schedule": "Schedule",
}
_OF_BUNDLED_OPTIMIZERS = {"optimizer.momentum": "Momentum", "optimizer.weight_decay": "Weight decay"}
# By a pattern for the whole of "key=value", the work behind it. A path says nothing sure of the data in it.
_WORKS = {
    "data.source=digits": "Alpaydin and Kaynak, 1998",
    "data.source=tfds:cifar100?": "Krizhevsky, 2009",
    "data.augment=mixup": "Zhang et al., 2018",
    "data.augment=cutout": "DeVries and Taylor, 2017",
    r"model.name=(cifar_)?resnet\d+": "He et al., 2016a",
    r"model.name=preresnet\d+": "He et al., 2016b",
    r"model.name=resnext\d+": "Xie et al., 2017",
    r"model.name=densenet\d+": "Huang et al., 2017",
    "model.norm=bn": "Ioffe and Szegedy, 2015",
    "model.norm=(iebn|gated_group|gated_layer)": "Liang et al., 2020",
    "model.attention=(self|mha)": "Kapila et al., 2024",
    "model.attention=cbam": "Woo et al., 2018",
    "model.attention=se": "Hu et al., 2018",
    "model.block=quotient": "Quotient Network, 2025",
    "optimizer.name=adam": "Kingma and Ba, 2015",
    "optimizer.name=adamw": "Loshchilov and Hutter, 2019",
    "optimizer.name=muon": "Jordan et al., 2024",
}


def check_plan(plan: "Plan") -> None:
    """The arms must be tuned on one validation split, and scored on one test split."""
    file, guardable = plan.file, (*METRICS, "images_per_second")
    for name, known in ((file.metric, METRICS), *((name, guardable) for name in file.guards)):
        if name not in known:
            raise InputError(f"the trainer has no metric {name!r}. {suggestion(name, known)}")
    if file.direction not in (None, direction_of(file.metric)):
        raise InputError(f"the trainer's {file.metric} needs direction = {direction_of(file.metric)!r}")
    if file.metric != "loss" and (file.margin or 0) >= 1:
        raise InputError(
            f"margin is a share, so half a point is 0.005; it must be less than 1 (got {file.margin})"
        )
    if file.trial.timeout:
        raise InputError("trial.timeout is for an objective: the trainer's time is set by its epochs")
    data = {}
    for arm in plan.arms:
        data[arm.name], *_ = [arm.config(values, file.seeds).data for values in arm.trials]
        for key in _DEFINE_THE_SPLITS:
            if f"data.{key}" in arm.trials[0]:
                raise InputError(f"data.{key} cannot be tuned: trials must share one validation split")
        if plan.is_tuned and not data[arm.name].validation_fraction:
            raise InputError("tuning needs a validation split: set data.validation_fraction above 0")
    for ours, theirs in (names for pair in plan.comparisons for names in arms_in(pair)):
        for key in _DEFINE_THE_TEST_SPLIT:
            if getattr(data[ours], key) != getattr(data[theirs], key):
                raise InputError(
                    f"arms {ours!r} and {theirs!r} differ in data.{key}, so they cannot be paired"
                )


def _curves(ended: EndedSeed, metric: str) -> dict[str, list[list[Json]]]:
    """Gates and noise are averaged over the layers, and given by layer at the end of training."""
    curves: dict[str, list[list[Json]]] = defaultdict(list)
    for epoch in ended.epochs:
        values: Json = epoch
        for name in dict.fromkeys(("train_loss", "validation_accuracy", f"validation_{metric}")):
            curves["curves"] += [[name, epoch["epoch"], values[name]]] if values.get(name) is not None else []
        layers = epoch.get("gates", {})
        for name in sorted({name for measured in layers.values() for name in measured}):
            by_layer = {layer: measured[name] for layer, measured in layers.items() if name in measured}
            curves["gates"].append([name, epoch["epoch"], statistics.mean(by_layer.values())])
            if epoch is ended.epochs[-1] and ended.summary["status"] == "finished":
                curves["gates_by_layer"] += [[name, *item] for item in by_layer.items()]
    for kind in ("activation", "gradient"):
        rows: Json = ended.summary["noise"] or ()
        noise: Json = [
            [kind, row["batch_size"], row["layer"], row[kind]] for row in rows if row[kind] is not None
        ]
        curves["noise_by_layer"] += noise
        for size in sorted({row[1] for row in noise}):
            curves["noise"].append([kind, size, statistics.mean(row[-1] for row in noise if row[1] == size)])
    return {figure: rows for figure, rows in curves.items() if rows}


def read_trials(
    study: epath.Path, run: str, seeds: Sequence[int], split: str, metric: str
) -> list[TrialResult]:
    """Those of the seeds that have ended. `run` is their folder within the study's."""
    batch_size = read_description(study / run)["config"]["train"]["batch_size"]
    ended, results = read_ended_seeds(study / run, seeds, batch_size), []
    for seed in filter(ended.__contains__, seeds):
        summary: Json = ended[seed].summary
        finished, speed = summary["status"] == "finished", summary["images_per_second"]
        metrics = {name: summary[f"{split}_{name}"] if finished else None for name in METRICS}
        if finished and metrics[metric] is None and metric != "loss":
            raise InputError(
                f"{study / run} was stored without its {metric}; choose another metric, or another --out"
            )
        result = TrialResult(seed=seed, metrics=metrics)
        if split == "test":
            metrics["images_per_second"] = speed
            epochs = [epoch for epoch in ended[seed].epochs if "validation_accuracy" in epoch]
            progress = [[epoch["seconds"], epoch["validation_accuracy"]] for epoch in epochs]
            result["cost"] = Cost(images_per_second=speed, progress=progress)
            result["curves"] = _curves(ended[seed], metric)
            result["details"] = {key: value for key, value in summary.items() if key != "noise"}
            result["predictions"] = f"{run}/records/{seed}.predictions.npz"
        results.append(result)
    return results


def _stated_settings(config: Json, tuned: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each with its section of methods.md."""
    labels = _ALWAYS_STATED | (_OF_BUNDLED_OPTIMIZERS if ":" not in config["optimizer"]["name"] else {})
    defaults = flatten(Config().model_dump(mode="json"))
    sections = ("data", "model", "train", "optimizer", "pretrained")
    for key, value in flatten({section: config.get(section, {}) for section in sections}).items():
        if key not in tuned and value is not None and (key in labels or value != defaults.get(key)):
            fact = f"{labels[key]}: {code(value)}" if key in labels else f"{code(key)} = {code(value)}"
            fact += "".join(
                f" ({work})" for pattern, work in _WORKS.items() if re.fullmatch(pattern, f"{key}={value}")
            )
            yield "Data" if key.startswith("data.") else "Training", fact


def read_setup(folder: epath.Path, tuned: Collection[str]) -> Setup:
    """How a run was trained, apart from its tuned keys."""
    run: Json = read_description(folder)
    examples = {name: split["examples"] for name, split in run["inputs"].items() if isinstance(split, dict)}
    (height, width, channels), classes = (run["preprocessing"][key] for key in ("image_shape", "class_names"))
    splits = {"train": "training", "validation": "validation", "test": "test"}
    counts = series(f"{examples[key]:,} {name}" for key, name in splits.items() if key in examples)
    facts = {
        "Data": [
            f"{counts} images, of {height} x {width} pixels and {counted(channels, 'channel')}, in "
            f"{len(classes)} classes"
        ],
        "Training": [],
        "Software": ["jaxgate trained the runs in JAX (Bradbury et al., 2018)"],
        "Hardware": [],
    }
    for section, fact in _stated_settings(run["config"], tuned):
        facts[section].append(fact)
    when = "at its epoch of best validation accuracy" if "validation" in examples else "after its last epoch"
    facts["Training"] += [
        f"Each run was tested once, {when}",
        "Any other setting had jaxgate's default value",
    ]
    for each in run.get("layouts") or run["environments"]:
        fact = f"{each['devices']} x {code(each.get('device_kind') or each['device'])}"
        fact += f", in {each['processes']} processes" * (each["processes"] > 1)
        if "mesh" in each:
            fact += (
                f", with the mesh {code(each['mesh'])} and `seeds_per_device` = "
                f"{code(each['seeds_per_device'])}"
            )
        facts["Hardware"] += [fact] * (fact not in facts["Hardware"])
    setup = Setup(
        facts=facts, examples=examples, class_names=list(map(str, classes)), environments=run["environments"]
    )
    return setup | {"warnings": change_warnings(run), "parameters": run.get("parameters", 0)}
