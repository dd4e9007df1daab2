"""Runs a study: checks every arm, tunes each on validation data, then trains the paired seeds."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

from etils import epath

from jaxgate._io.storage import FORMAT, Location, as_path, digest, file_name, read_record, write_json
from jaxgate.config import Config, DataConfig
from jaxgate.config.files import Overrides
from jaxgate.data import Dataset, load_dataset
from jaxgate.devices import hosts, signals
from jaxgate.devices.mesh import Layout
from jaxgate.errors import InputError
from jaxgate.report.writing import write_report
from jaxgate.runs.records import refuse_to_overwrite
from jaxgate.study.plan import Arm, Plan, Settings, StudySource, load_study
from jaxgate.training import pretrained, train
from jaxgate.training.program import Program
from jaxgate.training.run import check_run

log = logging.getLogger(__name__)


@dataclass
class Datasets:
    """Loads each distinct data config once."""

    _loaded: dict[DataConfig, Dataset] = field(default_factory=dict)

    def __call__(self, config: Config) -> Dataset:
        data = pretrained.inherit(config).data
        key = data.model_copy(
            update={"crop_padding": 0, "flip": False, "mix_ratio": float(data.mix_ratio > 0)}
        )
        if key not in self._loaded:
            self._loaded[key] = load_dataset(data)
        return self._loaded[key]


def check_arm(
    arm: Arm, values: Settings, seeds: tuple[int, ...], datasets: Datasets
) -> tuple[Config, Program, Layout]:
    config = pretrained.inherit(arm.config(values, seeds))
    dataset = datasets(config)
    try:
        return config, *check_run(config, dataset)[:2]
    except InputError as error:
        raise InputError(f"arm {arm.name!r}: {error}") from error


def _describe(values: Settings) -> str:
    return "".join(f" {key.rpartition('.')[2]}={value}" for key, value in values.items())


def _tune(
    arm: Arm, seeds: tuple[int, ...], folder: epath.Path, data: Callable[[Config], Dataset]
) -> list[Settings]:
    """Each trial's mean validation score. A diverged seed scores 0."""
    trials = []
    for values in arm.trials:
        config, label = arm.config(values, seeds), f"{arm.name}: tuning{_describe(values)}"
        config = config.model_copy(update={"probes": Config().probes})
        results = train(config, folder / "tuning" / digest(values)[:8], data(config), label=label)["seeds"]
        results = [result for result in results if result["seed"] in seeds]
        diverged = sum(result["status"] == "diverged" for result in results)
        accuracy = mean(result["validation_accuracy"] or 0.0 for result in results)
        loss = None if diverged else mean(result["validation_loss"] for result in results)
        trials.append({"values": values, "accuracy": accuracy, "loss": loss, "diverged": diverged})
        log.info("%s: validation %.2f%%", label, 100 * accuracy)
    return trials


def _run_arm(plan: Plan, arm: Arm, root: epath.Path, datasets: Datasets) -> Settings:
    home, chosen, trials = f"arms/{file_name(arm.name)}", arm.trials[0], []
    if len(arm.trials) > 1:
        # Tuning is handed data that has no test split, so it cannot read one.
        trials = _tune(arm, plan.tuning_seeds, root / home, lambda config: datasets(config).without_test())
        chosen = max(trials, key=lambda t: (t["accuracy"], -t["diverged"], -(t["loss"] or 0)))["values"]
    # A wider grid may choose other values, and those must not displace the earlier run.
    run = f"{home}/final" + (f"-{digest(chosen)[:8]}" if chosen else "")
    config = arm.config(chosen, plan.file.seeds)
    train(config, root / run, datasets(config), label=arm.name + _describe(chosen))
    log.info("%s: %d seeds done", arm.name, len(config.seeds))
    return {
        "name": arm.name,
        "role": arm.role,
        "against": arm.against,
        "run": run,
        "trials": trials,
        "chosen": chosen,
    }


def run_study(study: StudySource | Plan, out: Location, overrides: Overrides = ()) -> dict[str, Any]:
    """Runs or resumes a study in the folder `out`, writes its report, and returns results.json's content."""
    plan = study if isinstance(study, Plan) else load_study(study, overrides)
    datasets, root = Datasets(), as_path(out)
    for arm in plan.arms:
        for values in arm.trials:
            check_arm(arm, values, plan.file.seeds, datasets)
    record: Settings = {
        "format": FORMAT,
        "name": plan.name,
        **plan.file.model_dump(mode="json", include={"description", "seeds", "margin", "target_accuracy"}),
        "tuning_seeds": plan.tuning_seeds,
        "command": plan.command,
        "config": plan.document,
        "arms": [],
    }

    def store() -> None:
        complete, path = len(record["arms"]) == len(plan.arms), root / "study.json"
        if not path.exists():
            refuse_to_overwrite(root, ("run.json", "results.json", "report.html", "config.json", "arms"))
        # While a finished study is being extended, its record stands.
        if complete or not path.exists() or not read_record(path)["complete"]:
            write_json(path, record | {"complete": complete})
            write_json(root / "config.json", plan.document)

    with signals.deferred(), hosts.primary_holds(root):
        hosts.on_primary(store)
        for arm in plan.arms:
            record["arms"].append(_run_arm(plan, arm, root, datasets))
            hosts.on_primary(store)
        return hosts.on_primary(lambda: write_report(root))
