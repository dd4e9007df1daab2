"""From a study's stored records to its results."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from etils import epath

from jaxgate._io.storage import FORMAT, read_record
from jaxgate.errors import InputError
from jaxgate.stats.paired import compare, judge, mean_interval

Record = dict[str, Any]
_DEFAULT_TARGET = 0.9  # of the first baseline's validation accuracy


def _summaries(
    samples: Iterable[tuple[tuple[Any, ...], float | None]], keys: tuple[str, ...]
) -> list[Record]:
    """For each key, the mean over seeds with its 95% interval."""
    grouped = defaultdict(list)
    for key, value in samples:
        if value is not None:
            grouped[key].append(value)
    rows = []
    for key, values in grouped.items():
        mean, _, half = mean_interval(values)
        low, high = (None, None) if half is None else (mean - half, mean + half)
        rows.append(dict(zip(keys, key, strict=True)) | {"mean": mean, "low": low, "high": high})
    return rows


def _curves(epochs: list[Record]) -> list[Record]:
    metrics = ("train_loss", "validation_accuracy")
    return _summaries((((m, e["epoch"]), e.get(m)) for e in epochs for m in metrics), ("metric", "epoch"))


def _gates(epochs: list[Record]) -> tuple[list[Record], list[Record]]:
    """Gate statistics over training (averaged over layers), and by layer at the last epoch."""
    over_time, by_layer, last = [], [], max((epoch["epoch"] for epoch in epochs), default=0)
    for epoch in epochs:
        layers = epoch.get("gates", {})
        for name in sorted({name for values in layers.values() for name in values}):
            present = {layer: values[name] for layer, values in layers.items() if name in values}
            over_time.append(((name, epoch["epoch"]), statistics.mean(present.values())))
            by_layer += [((name, layer), value) for layer, value in present.items() if epoch["epoch"] == last]
    return _summaries(over_time, ("metric", "epoch")), _summaries(by_layer, ("metric", "layer"))


def _noise(seeds: list[Record]) -> tuple[list[Record], list[Record]]:
    """Batch noise by batch size (averaged over layers), and by layer."""
    by_size, by_layer = [], []
    for seed in seeds:
        for kind in ("activation", "gradient"):
            rows = [row for row in seed.get("noise") or () if row[kind] is not None]
            by_layer += [((kind, row["batch_size"], row["layer"]), row[kind]) for row in rows]
            for size in sorted({row["batch_size"] for row in rows}):
                by_size.append(
                    ((kind, size), statistics.mean(r[kind] for r in rows if r["batch_size"] == size))
                )
    return _summaries(by_size, ("metric", "batch_size")), _summaries(
        by_layer, ("metric", "batch_size", "layer")
    )


def _read_arm(root: epath.Path, entry: Record, wanted: list[int]) -> tuple[Record, list[Record]]:
    folder = root / entry["run"]
    try:
        run, results = read_record(folder / "run.json"), read_record(folder / "results.json")
        by_seed = {seed["seed"]: seed for seed in results["seeds"]}
        seeds = [by_seed[seed] for seed in wanted]
        epochs = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    except (OSError, KeyError, json.JSONDecodeError) as error:
        raise InputError(
            f"{folder} is incomplete ({error!r}); repeat the study's command to mend it"
        ) from error
    epochs = [epoch for epoch in epochs if epoch["seed"] in wanted]
    # Leaving a diverged seed out would reward an arm for being unstable.
    chance = 1 / len(run["preprocessing"]["class_names"])
    scores = [chance if seed["status"] == "diverged" else seed["test_accuracy"] for seed in seeds]
    mean, spread, _ = mean_interval(scores)
    rates = [seed["images_per_second"] for seed in seeds if seed["images_per_second"]]
    arm = entry | {
        "parameters": results["parameters"],
        "mean": mean,
        "spread": spread,
        "diverged": [seed["seed"] for seed in seeds if seed["status"] == "diverged"],
        "images_per_second": statistics.median(rates) if rates else None,
        "seeds": [
            {key: value for key, value in seed.items() if key != "noise"} | {"score": score}
            for seed, score in zip(seeds, scores, strict=True)
        ],
        "environment": run["environments"][-1],
        "examples": {
            name: split["examples"] for name, split in run["inputs"].items() if isinstance(split, dict)
        },
        "curves": _curves(epochs),
    }
    arm["gates"], arm["gates_by_layer"] = _gates(epochs)
    arm["noise"], arm["noise_by_layer"] = _noise(seeds)
    return arm, epochs


def _time_to_target(epochs: list[Record], target: float | None) -> Record:
    first: dict[int, float | None] = {}
    for epoch in epochs:
        if target is not None and epoch.get("validation_accuracy", -1) >= target:
            first.setdefault(epoch["seed"], epoch["seconds"])
    times = [seconds for seconds in first.values() if seconds is not None]
    return {
        "seeds_reaching_target": len(first),
        "seconds_to_target": statistics.median(times) if times else None,
    }


def _sentence(row: Record, margin: float) -> str:
    subject, other, within = (
        row["candidate"],
        f"{row['reference']} (its {row['kind']})",
        f"{100 * margin:g} points",
    )
    if row["verdict"] == "equivalent":
        return f"{subject} is equivalent to {other}, to within {within}."
    if row["verdict"] != "inconclusive":
        small = f", though by less than the margin of {within}" if row["equivalence_p_holm"] < 0.05 else ""
        return f"{subject} is {row['verdict']} than {other}{small}."
    needed = row["seeds_needed"]
    outlook = (
        f"about {needed} seeds would settle it" if needed else "no practical number of seeds would settle it"
    )
    return f"{subject} against {other} is inconclusive: {row['note'] or outlook}."


def _comparisons(arms: list[Record], margin: float) -> list[Record]:
    scores = {arm["name"]: [seed["score"] for seed in arm["seeds"]] for arm in arms}
    pairs = []
    for arm in (arm for arm in arms if arm["role"] == "candidate"):
        pairs += [(arm["name"], arm["against"], "baseline")] if arm["against"] in scores else []
        pairs += [
            (arm["name"], other["name"], "control") for other in arms if other["against"] == arm["name"]
        ]
    compared = [compare(scores[reference], scores[candidate]) for candidate, reference, _ in pairs]
    rows = []
    for pair, comparison, verdict in zip(pairs, compared, judge(compared, margin), strict=True):
        row = (
            dict(zip(("candidate", "reference", "kind"), pair, strict=True))
            | asdict(comparison)
            | asdict(verdict)
        )
        row["verdict"] = row.pop("word")
        rows.append(row | {"sentence": _sentence(row, margin)})
    return rows


def _warnings(arm: Record) -> Iterable[str]:
    if arm["diverged"]:
        yield f"{arm['name']}: seeds {arm['diverged']} diverged. Their test score counts as chance."
    for key, chosen in arm["chosen"].items():
        tried = [trial["values"][key] for trial in arm["trials"]]
        numeric = all(type(value) in (int, float) for value in tried) and len(set(tried)) > 1
        if numeric and chosen in (min(tried), max(tried)):
            yield f"{arm['name']}: the best {key}, {chosen}, lies at the edge of its grid. Widen the grid."


def analyse(root: epath.Path) -> Record:
    if not (root / "study.json").exists():
        raise InputError(f"{root} is not a jaxgate study: it has no study.json")
    study = read_record(root / "study.json")
    if not study["arms"]:
        raise InputError(f"no arm of {root} has finished yet; repeat the study's command")
    arms, epochs = zip(*(_read_arm(root, entry, study["seeds"]) for entry in study["arms"]), strict=True)
    target = study["target_accuracy"]
    baseline = next((arm for arm in arms if arm["role"] == "baseline"), arms[0])
    if target is None and (
        known := [s["validation_accuracy"] for s in baseline["seeds"] if s["validation_accuracy"]]
    ):
        target = round(_DEFAULT_TARGET * statistics.mean(known), 3)
    unfinished = (
        []
        if study["complete"]
        else ["The study is unfinished: more arms will change the corrected p-values."]
    )
    return study | {
        "format": FORMAT,
        "target_accuracy": target,
        "arms": [arm | _time_to_target(history, target) for arm, history in zip(arms, epochs, strict=True)],
        "comparisons": _comparisons(list(arms), study["margin"]),
        "warnings": unfinished + [warning for arm in arms for warning in _warnings(arm)],
    }
