"""A study's results as tables of text. A table that does not apply has no rows."""

import math

import numpy as np

from jaxgate._types import Json
from jaxgate.report.markup import Table
from jaxgate.report.metrics import Units
from jaxgate.report.record import LoggedVerdict, Pair, TuningTrial
from jaxgate.report.results import ComparisonResult, StudyResults
from jaxgate.report.wording import MOST_CLASSES_SHOWN, differing_classes, list_numbers, name_pair, on_task
from jaxgate.stats import mean_interval

_MOST_SEEDS_SHOWN = 30
_PAIR = ("candidate", "against")


def _number(value: float | None, spec: str, scale: float = 1) -> str:
    return "-" if value is None else format(scale * value, "z" + spec)


def _pair(pair: Pair) -> list[str]:
    return [pair["candidate"], f"{pair['reference']} ({pair['kind']}){on_task(pair)}"]


def _point(values: dict[str, Json]) -> str:
    return ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items()) or "-"


def _plus_or_minus(units: Units, mean: float | None, spread: float | None) -> str:
    return units.score(mean) + f" ± {units.score(spread)}" * (spread is not None)


def arms(results: StudyResults, for_paper: bool = False) -> Table:
    """Each arm's scores. A paper gets their count in place of their list."""
    units, rows = Units.of(results), []
    for arm in results["arms"]:
        seeds = [
            "failed" if seed["replaced"] else units.score(seed["score"])
            for seed in arm["seeds"][:_MOST_SEEDS_SHOWN]
        ]
        seeds += [f"and {arm['seeds_run'] - len(seeds)} more"] * (arm["seeds_run"] > len(seeds))
        if for_paper:
            seeds = [str(arm["seeds_run"])] + [f"({len(arm['diverged'])} failed)"] * bool(arm["diverged"])
        mean = _plus_or_minus(units, arm["mean"], arm["spread"])
        rows.append([arm["name"], arm["role"], mean, " ".join(seeds), _point(arm["chosen"])])
    header = [
        "arm",
        "role",
        f"mean ± sd{' (%)' * units.percent}",
        "seeds" if for_paper else "each seed",
        "tuned",
    ]
    shown = len(header) - (not any(arm["chosen"] for arm in results["arms"]))
    return Table(f"Scores: {units.name}", header[:shown], [row[:shown] for row in rows])


def metrics(results: StudyResults) -> Table:
    """The other metrics that the trials gave."""
    rows = []
    names = dict.fromkeys(
        name for arm in results["arms"] for seed in arm["seeds"] for name in seed["metrics"]
    )
    names.pop(results["protocol"]["metric"], None)
    for name in names:
        for arm in results["arms"]:
            if values := [value for seed in arm["seeds"] if (value := seed["metrics"].get(name)) is not None]:
                mean, spread, _ = mean_interval([min(max(value, -1e150), 1e150) for value in values])
                rows.append(
                    [
                        name,
                        arm["name"],
                        f"{mean:z.5g}" + (f" ± {spread:.2g}" if spread else ""),
                        str(len(values)),
                    ]
                )
    return Table("Other metrics", ("metric", "arm", "mean ± sd", "seeds"), rows)


def _verdict_cell(row: ComparisonResult) -> str:
    if row["note"]:
        return f"{row['verdict']}: {row['note']}"
    if row["seeds_needed"]:
        return f"{row['verdict']}: about {row['seeds_needed']} fresh seeds have an 80% chance to settle it"
    return row["verdict"] + ", but within the margin" * (
        row["within_margin"] and row["verdict"] != "equivalent"
    )


def comparisons(results: StudyResults, for_paper: bool = False) -> Table:
    """Each comparison's interval and verdict. A paper's line has no room for more."""
    units, rows = Units.of(results), []
    for row in results["comparisons"]:
        cells = [
            *_pair(row),
            units.interval(row["low"], row["high"]),
            units.difference(row["mean"]),
            str(row["seeds"]),
        ]
        wins = f"{row['wins']}-{row['losses']}" if results["protocol"]["paired"] else "-"
        rows.append(
            cells
            + (
                [row["verdict"]]
                if for_paper
                else [wins, _number(row["correlation"], ".2f"), _verdict_cell(row)]
            )
        )
    header = [*_PAIR, "interval", "points" if units.percent else "difference", "seeds"]
    return Table("Differences", [*header, *([] if for_paper else ["won-lost", "corr."]), "verdict"], rows)


def guards(results: StudyResults) -> Table:
    """Each guarded metric's difference, against its limit."""
    rows = []
    for row in results["comparisons"]:
        for guard in row["guards"]:
            interval = "-" if guard["low"] is None else f"{guard['low']:+z.3g} to {guard['high']:+z.3g}"
            size = [f"{guard['limit']:+g}", interval, _number(guard["mean"], ".3g")]
            rows.append([*_pair(row), guard["metric"], *size, guard["verdict"]])
    return Table("Guards", (*_PAIR, "metric", "limit", "interval", "difference", "verdict"), rows)


def standard_error(trial: TuningTrial) -> float | None:
    """Of a point's mean validation score, from its own seeds."""
    scores = trial.get("scores", [])
    spread = mean_interval(np.array(scores))[1] if scores and None not in scores else None
    return spread and spread / math.sqrt(len(scores))


def tuning(results: StudyResults) -> Table:
    """Each point that each arm tried, and what became of it."""
    units, rows = Units.of(results), []
    for arm in results["arms"]:
        for trial in arm["trials"]:
            fate = "ruled out" if results["protocol"]["tuning"].get("race") else "not chosen"
            for rival in arm["rivals"]:
                if rival["values"] == trial["values"]:
                    fate = f"in doubt, {len(rival['scores'])} test seeds"
            fate = "chosen" if trial["values"] == arm["chosen"] else fate
            fate += f", {trial['diverged']} failed" * bool(trial["diverged"])
            seeds = len(trial.get("scores", results["tuning_seeds"]))
            score = _plus_or_minus(units, trial["score"], standard_error(trial))
            rows.append([arm["name"], _point(trial["values"]), score, str(seeds), fate])
    return Table(
        f"Tuning: validation {units.name}", ("arm", "point", "mean ± s.e.", "seeds", "outcome"), rows
    )


def images(results: StudyResults) -> Table:
    """The intervals that also cover the choice of test images."""
    units = Units.of(results)
    rows = [
        [
            *_pair(row),
            units.interval(row["low"], row["high"]),
            units.interval(row["images_low"], row["images_high"]),
        ]
        for row in results["comparisons"]
        if row["images_low"] is not None
    ]
    header = (*_PAIR, "over seeds", "over seeds and test images")
    return Table("Intervals with the test images as a sample", header, rows)


def classes(results: StudyResults) -> Table:
    """For each comparison, the classes on which its arms differ most."""
    units, rows = Units.for_metric("accuracy", shares=True, resolution=1), []
    for row in results["comparisons"]:
        for entry in differing_classes(row)[:MOST_CLASSES_SHOWN]:
            size = [units.difference(entry["mean"]), units.interval(entry["low"], entry["high"])]
            rows.append([*_pair(row), entry["name"], *size, _number(entry["p_holm"], ".2g")])
    return Table(
        "Classes on which the arms differ", (*_PAIR, "class", "points", "95% interval", "Holm p"), rows
    )


def looks(results: StudyResults) -> Table:
    """Each comparison's interval at each look, where there are several."""
    units = Units.of(results)
    rows = [
        [
            *_pair(row),
            str(look["seeds"]),
            units.interval(look["low"], look["high"]),
            units.difference(look["mean"]),
        ]
        for row in results["comparisons"]
        for look in row["intervals"]
        if len(results["protocol"]["looks"]) > 1
    ]
    header = (*_PAIR, "seeds", "interval", "points" if units.percent else "difference")
    rivals_ran = any(rival["scores"] for arm in results["arms"] for rival in arm["rivals"])
    return Table("Intervals at each look" + ", given the rivals' later runs too" * rivals_ran, header, rows)


def cost(results: StudyResults) -> Table:
    """Each arm's size and speed."""
    rows = []
    for arm in results["arms"]:
        if arm["parameters"] is not None:
            times = [_number(arm["images_per_second"], ",.0f"), _number(arm["seconds_to_target"], ",.1f")]
            rows.append(
                [
                    arm["name"],
                    f"{arm['parameters']:,}",
                    *times,
                    f"{arm['seeds_reaching_target']}/{arm['seeds_run']}",
                ]
            )
    target = f"seconds to {_number(results['target_accuracy'], '.1f', 100)}% on validation"
    return Table("Cost", ("arm", "parameters", "images/s", target, "seeds that got there"), rows)


def noise(results: StudyResults) -> Table:
    """Batch noise, averaged over layers."""
    rows = []
    for arm in results["arms"]:
        for row in arm["noise"]:
            interval = "-" if row["low"] is None else f"{row['low']:z.3g} to {row['high']:z.3g}"
            rows.append([arm["name"], row["metric"], str(row["batch_size"]), f"{row['mean']:.3g}", interval])
    return Table("Batch noise", ("arm", "of the", "batch size", "noise / signal", "95% interval"), rows)


def _logged(verdict: LoggedVerdict, units: Units) -> list[str]:
    return [
        *_pair(verdict),
        units.interval(verdict["low"], verdict["high"]),
        str(verdict["seeds"]),
        verdict["verdict"],
    ]


def first_verdicts(results: StudyResults) -> Table:
    """Where the result is exploratory, the verdicts under the first protocol beside the present ones."""
    now, rows = {name_pair(row): row["verdict"] for row in results["comparisons"]}, []
    for first in results["first_verdicts"]:
        units = Units.of(results, results["registrations"][0]["protocol"]["metric"])
        rows.append([*_logged(first, units), now.get(name_pair(first), "dropped")])
    header = (*_PAIR, "first interval", "seeds", "first verdict", "verdict now")
    return Table("Verdicts under the first protocol", header, rows)


def protocol(results: StudyResults) -> Table:
    """The protocol in force."""
    units, settings = Units.of(results), results["protocol"]
    dates = [entry["date"] for entry in results["registrations"] if entry["protocol"] == settings]
    rows = [
        ("metric", f"{units.name} ({settings['direction']})"),
        ("margin", units.margin(results["margin"])),
        ("seeds", list_numbers(settings["seeds"]) if settings["paired"] else "not paired"),
        ("looks", f"after {list_numbers(settings['looks'])} seeds"),
        (
            "comparisons",
            "; ".join(name_pair(pair) for pair in settings["comparisons"] if pair["task"] is None) or "-",
        ),
        ("recorded", dates[0] if dates and dates[0] else "not recorded"),
    ]
    return Table("Protocol", ("setting", "value"), rows)


def log_of_looks(results: StudyResults) -> Table:
    """Each comparison at each look under every protocol, unless it repeats the look before."""
    rows = []
    for number, registration in enumerate(results["registrations"], 1):
        units = Units.of(results, registration["protocol"]["metric"])
        before: list[LoggedVerdict] = []
        for look in registration["looks"]:
            changed = (verdict for verdict in look["verdicts"] if verdict not in before)
            rows += [[str(number), look["date"] or "-", *_logged(verdict, units)] for verdict in changed]
            before = look["verdicts"]
    return Table("Looks", ("protocol", "date", *_PAIR, "interval", "seeds", "verdict"), rows)
