"""Summarises what the built-in trainer measured: curves, gates, batch noise and cost."""

import statistics
from collections import defaultdict
from typing import cast

from jaxgate.report.scores import ArmScores
from jaxgate.report.shapes import Cost, Probes, Summary
from jaxgate.runs.reading import EndedSeed
from jaxgate.runs.shapes import Epoch
from jaxgate.stats import mean_interval

_DEFAULT_TARGET = 0.9  # of the first baseline's validation accuracy


class _Samples:
    """Gathers one value from each seed at each place, such as a metric at an epoch."""

    def __init__(self, *keys: str) -> None:
        self._keys = keys
        self._values: dict[tuple[str | int, ...], list[float]] = defaultdict(list)

    def add(self, value: object, *place: str | int) -> None:
        if isinstance(value, int | float):  # and not None, which stands for a value that is lacking
            self._values[place].append(value)

    def summaries(self) -> list[Summary]:
        summaries = []
        for place, values in self._values.items():
            mean, _, half_width = mean_interval(values)
            low, high = (None, None) if half_width is None else (mean - half_width, mean + half_width)
            named_place = dict(zip(self._keys, place, strict=True))
            summaries.append(cast(Summary, {**named_place, "mean": mean, "low": low, "high": high}))
        return summaries


def _curves(epochs: list[Epoch], metric: str) -> list[Summary]:
    names = dict.fromkeys(["train_loss", "validation_accuracy", f"validation_{metric}"])
    samples = _Samples("metric", "epoch")
    for epoch in epochs:
        for name in names:
            samples.add(epoch.get(name), name, epoch["epoch"])
    return samples.summaries()


def _gates(epochs: list[Epoch]) -> tuple[list[Summary], list[Summary]]:
    """Gate statistics over training (averaged over layers), and by layer at the last epoch."""
    over_time = _Samples("metric", "epoch")
    by_layer = _Samples("metric", "layer")
    last_epoch = max((epoch["epoch"] for epoch in epochs), default=0)
    for epoch in epochs:
        layers = epoch.get("gates", {})
        names = {name for measured in layers.values() for name in measured}
        for name in sorted(names):
            values = {layer: measured[name] for layer, measured in layers.items() if name in measured}
            over_time.add(statistics.mean(values.values()), name, epoch["epoch"])
            if epoch["epoch"] == last_epoch:
                for layer, value in values.items():
                    by_layer.add(value, name, layer)
    return over_time.summaries(), by_layer.summaries()


def _noise(seeds: list[EndedSeed]) -> tuple[list[Summary], list[Summary]]:
    """Batch noise by batch size (averaged over layers), and by layer."""
    by_size = _Samples("metric", "batch_size")
    by_layer = _Samples("metric", "batch_size", "layer")
    for seed in seeds:
        for kind in ("activation", "gradient"):
            layers_by_size = defaultdict(list)
            for row in seed.summary.get("noise") or ():
                noise = row["activation"] if kind == "activation" else row["gradient"]
                if noise is not None:
                    by_layer.add(noise, kind, row["batch_size"], row["layer"])
                    layers_by_size[row["batch_size"]].append(noise)
            for size in sorted(layers_by_size):
                by_size.add(statistics.mean(layers_by_size[size]), kind, size)
    return by_size.summaries(), by_layer.summaries()


def summarise_probes(arm: ArmScores, metric: str) -> Probes:
    """An arm's curves and probes, as means over its seeds.

    Args:
      arm: the arm.
      metric: the study's metric, whose validation curve is added to the usual two.

    Returns:
      The summaries, which are empty for an arm with no run.
    """
    seeds = arm.trained
    epochs = [epoch for seed in seeds for epoch in seed.epochs]
    gates, gates_by_layer = _gates(epochs)
    noise, noise_by_layer = _noise(seeds)
    return Probes(
        curves=_curves(epochs, metric),
        gates=gates,
        gates_by_layer=gates_by_layer,
        noise=noise,
        noise_by_layer=noise_by_layer,
    )


def default_target(arms: list[ArmScores]) -> float | None:
    """The validation accuracy that arms are timed to, where the study names none.

    Args:
      arms: the study's arms; one at least.

    Returns:
      90% of the first baseline's, or None if it has none.
    """
    baseline = next((arm for arm in arms if arm.record["role"] == "baseline"), arms[0])
    accuracies = [seed.summary["validation_accuracy"] for seed in baseline.trained]
    known = [accuracy for accuracy in accuracies if accuracy]
    return round(_DEFAULT_TARGET * statistics.mean(known), 3) if known else None


def _first_at_target(seed: EndedSeed, target: float | None) -> Epoch | None:
    for epoch in seed.epochs:
        if target is not None and epoch.get("validation_accuracy", -1) >= target:
            return epoch
    return None


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def summarise_cost(arm: ArmScores, target: float | None) -> Cost:
    """An arm's size and speed, as medians over its seeds.

    Args:
      arm: the arm.
      target: the validation accuracy that it is timed to.

    Returns:
      The cost, which is all None for an arm with no run.
    """
    if arm.run is None:
        return Cost(
            parameters=None,
            images_per_second=None,
            seeds_reaching_target=None,
            seconds_to_target=None,
            environment=None,
            examples={},
        )
    arrivals = [epoch for seed in arm.trained if (epoch := _first_at_target(seed, target))]
    inputs = arm.run.description["inputs"]
    return Cost(
        parameters=arm.run.parameters,
        images_per_second=_median([seed.summary["images_per_second"] or None for seed in arm.trained]),
        seeds_reaching_target=len(arrivals),
        seconds_to_target=_median([epoch["seconds"] for epoch in arrivals]),
        environment=arm.run.description["environments"][-1],
        examples={name: split["examples"] for name, split in inputs.items() if isinstance(split, dict)},
    )
