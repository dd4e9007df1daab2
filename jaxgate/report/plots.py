"""The report's figures. They hold no captions, since a paper sets its own."""

import warnings

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from jaxgate._types import Json
from jaxgate.report import canvas
from jaxgate.report.canvas import Group, Point, Row, shorten
from jaxgate.report.details import CURVES
from jaxgate.report.metrics import Units
from jaxgate.report.record import arms_in
from jaxgate.report.results import ClassResult, ComparisonResult, LookResult, StudyResults
from jaxgate.report.tables import standard_error
from jaxgate.report.wording import MOST_CLASSES_SHOWN, differing_classes, on_task

_MOST_SEEDS_DRAWN = 200
_MOST_ARMS_DRAWN = 24
_MOST_LOOKS_DRAWN = 10
_ARM_HEIGHT = 0.32  # in inches


def _heading(row: ComparisonResult) -> str:
    return f"{shorten(row['candidate'])} vs {shorten(row['reference'] + on_task(row))}"


def _row(label: str, verdict: str, entry: ComparisonResult | LookResult | ClassResult, scale: int) -> Row:
    low, high = (None if end is None else scale * end for end in (entry["low"], entry["high"]))
    return Row(label, verdict, scale * (entry["mean"] or 0), low, high)


def _against_the_margin(results: StudyResults, groups: list[Group]) -> Figure | None:
    units = Units.of(results)
    label = (
        "difference in "
        f"{shorten(units.name)}{' (points)' * units.percent}{', exploratory' * results['exploratory']}"
    )
    return canvas.draw_intervals(groups, label, results["margin"] and units.scale * results["margin"])


def forest(results: StudyResults) -> Figure | None:
    """Each comparison's mean and interval, with a row for each of its tasks."""
    scale = Units.of(results).scale
    groups: dict[tuple[str, str], Group] = {}
    for row in results["comparisons"]:  # the overall ones come first
        group = groups.setdefault((row["candidate"], row["reference"]), Group(_heading(row), []))
        if row["mean"] is not None:
            label = row["task"] or ("overall" if "arms" in row else row["verdict"])
            group.rows.append(_row(label, row["verdict"], row, scale))
    return _against_the_margin(results, list(groups.values()))


def _looks(results: StudyResults) -> Figure | None:
    scale, groups = Units.of(results).scale, []
    for row in results["comparisons"] if len(results["protocol"]["looks"]) > 1 else ():
        rows = [
            _row(
                f"{look['seeds']} seeds",
                row["verdict"] if look["seeds"] == row["seeds"] else "inconclusive",
                look,
                scale,
            )
            for look in row["intervals"][-_MOST_LOOKS_DRAWN:]
            if look["mean"] is not None
        ]
        groups.append(Group(f"{_heading(row)}: {row['verdict']}", rows))
    return _against_the_margin(results, groups)


def _classes(results: StudyResults) -> Figure | None:
    groups = []
    for row in results["comparisons"]:
        shown = differing_classes(row)[:MOST_CLASSES_SHOWN]
        rows = [
            _row(entry["name"], "better" if entry["mean"] > 0 else "worse", entry, 100) for entry in shown
        ]
        groups.append(Group(_heading(row), rows))
    return canvas.draw_intervals(groups, "difference in accuracy (points)", margin=None)


def seeds(results: StudyResults) -> Figure:
    """Each arm's score on each seed that finished, and a bar at their mean."""
    units, arms = Units.of(results), results["arms"][:_MOST_ARMS_DRAWN]
    label = shorten(units.name) + " (%)" * units.percent
    label += f", first {len(arms)} of {len(results['arms'])} arms" * (len(arms) < len(results["arms"]))
    figure, axes = canvas.rows_of(_ARM_HEIGHT * len(arms), 0.2, label)
    for index, arm in enumerate(arms):
        name = arm["name"] + f" ({len(arm['diverged'])} failed)" * bool(arm["diverged"])
        canvas.add_lines(figure, [shorten(name)], canvas.EDGE + index * _ARM_HEIGHT)
        place = (index + 0.62) * _ARM_HEIGHT
        scores = units.scale * np.array([seed["score"] for seed in arm["seeds"][:_MOST_SEEDS_DRAWN]], float)
        places = place + np.linspace(-0.04, 0.04, len(scores))  # so that equal scores do not hide each other
        axes.axhline(place, color="0.87", linewidth=0.6, zorder=0)
        axes.plot(scores, places, "o", color=canvas.arm_colour(index), alpha=0.6, markersize=3)
        if arm["mean"] is not None:
            axes.plot(
                units.scale * arm["mean"], place, "|", color="black", markersize=12, markeredgewidth=1.4
            )
    return figure


def _curves(results: Json, figure: str) -> Figure | None:
    x = CURVES[figure][-1]
    ending = {"noise": " noise / signal", "noise_by_layer": " noise at batch {batch_size}"}.get(figure, "")
    points = {
        arm["name"]: [
            Point(
                row["metric"].replace("_", " ") + ending.format(**row),
                row[x],
                row["mean"],
                row["low"],
                row["high"],
            )
            for row in arm[figure]
        ]
        for arm in results["arms"]
    }
    return canvas.draw_panels(points, x.replace("_", " "), log_x=x == "batch_size")


def _tuning(results: StudyResults) -> Figure | None:
    """Each point's validation score and its standard error, against each tuned key."""
    units = Units.of(results)
    tried = [item for arm in results["arms"] for trial in arm["trials"] for item in trial["values"].items()]
    keys_with_text = {key for key, value in tried if type(value) not in (int, float)}
    points: dict[str, list[Point]] = {arm["name"]: [] for arm in results["arms"]}
    rows = [row for row in results["comparisons"] if row["task"] is not None]
    tasks = {name: on_task(row) for row in rows for name in arms_in(row)[0]}
    for arm in results["arms"]:
        for trial in arm["trials"]:
            if trial["score"] is not None:
                mean, error = units.scale * trial["score"], units.scale * (standard_error(trial) or 0)
                for key, value in trial["values"].items():
                    title = f"validation {shorten(units.name)}{' (%)' * units.percent} by {key}"
                    title += tasks.get(arm["name"], "")
                    x = shorten(str(value)) if key in keys_with_text else value
                    points[arm["name"]].append(Point(title, x, mean, mean - error, mean + error))
        points[arm["name"]].sort()
    one_key = all(len(arm["chosen"]) == 1 for arm in results["arms"])
    return canvas.draw_panels(points, "value tried", log_x=True, joined=one_key)


def render_all(results: StudyResults) -> dict[str, canvas.Rendered]:
    """The figures that apply to a study, by name."""
    with mpl.rc_context(canvas.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a browser has its own fonts, and a PDF shows a box
        figures = {
            draw.__name__.lstrip("_"): draw(results) for draw in (forest, _looks, _classes, seeds, _tuning)
        }
        figures |= {name: _curves(results, name) for name in CURVES}
        return {name: canvas.render(figure) for name, figure in figures.items() if figure is not None}
