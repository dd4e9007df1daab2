"""The report's figures."""

import base64
import io
import warnings
from typing import Literal

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxgate._types import Json
from jaxgate.report.markup import one_line
from jaxgate.report.panels import WIDTH, Point, arm_colour, draw_panels
from jaxgate.report.shapes import StudyResults
from jaxgate.report.units import Units

Results = StudyResults

_STYLE: Json = {
    "text.parse_math": False,  # an arm may be called "$5"
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxgate",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_VERDICT_COLOURS = {
    "better": "#14753c",
    "worse": "#b3261e",
    "equivalent": "#1a5fb4",
    "inconclusive": "#5c6370",
}
_MOST_SEEDS_DRAWN = 200


def _rows(labels: list[str]) -> tuple[Figure, Axes]:
    """A figure with one row for each label."""
    figure = Figure((WIDTH, 0.8 + 0.32 * len(labels)), layout="constrained")
    axes = figure.add_subplot()
    axes.set_yticks(range(len(labels)), [one_line(label)[:80] for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure, axes


def _metric_label(results: StudyResults, units: Units) -> str:
    name = one_line(units.name)[:40]
    return f"test {name}" if results["scored_by"] == "trainer" else name


def forest(results: StudyResults) -> Figure | None:
    """Each comparison's mean and interval, against the margin.

    Args:
      results: the study's results.

    Returns:
      The figure, or None if nothing has been compared.
    """
    rows = [row for row in results["comparisons"] if row["mean"] is not None]
    if not rows:
        return None
    units = Units.of(results)
    margin = units.scale * results["margin"]
    figure, axes = _rows([f"{row['candidate']} vs {row['reference']}" for row in rows])
    axes.axvspan(-margin, margin, color="#e6ebf2")
    axes.axvline(0, color="black", linewidth=0.7)
    for place, row in enumerate(rows):
        mean = units.scale * (row["mean"] or 0)
        half_width = None if row["high"] is None else units.scale * row["high"] - mean
        axes.errorbar(
            mean, place, xerr=half_width, fmt="o", capsize=3, color=_VERDICT_COLOURS[row["verdict"]]
        )

    metric = _metric_label(results, units) + (" (points)" if units.percent else "")
    better = "higher" if results["protocol"]["direction"] == "maximize" else "lower"
    axes.set_xlabel(f"paired difference in {metric}; {better} is better, and the margin is shaded")
    return figure


def seeds(results: StudyResults) -> Figure:
    """Each arm's score on each of the first 200 seeds.

    Args:
      results: the study's results.

    Returns:
      The figure.
    """
    units, arms = Units.of(results), results["arms"]
    figure, axes = _rows([arm["name"] for arm in arms])
    drawn = min(max(len(arm["seeds"]) for arm in arms), _MOST_SEEDS_DRAWN)
    scores = np.full((len(arms), drawn), np.nan)  # NaN, where an arm stopped early, is not drawn
    for place, arm in enumerate(arms):
        own_seeds = arm["seeds"][:drawn]
        own_scores = units.scale * np.array([seed["score"] for seed in own_seeds], float)
        replaced = np.array([seed["replaced"] for seed in own_seeds], bool)
        scores[place, : len(own_seeds)] = own_scores
        places = np.full(len(own_seeds), place)
        axes.plot(own_scores[~replaced], places[~replaced], "o", color=arm_colour(place), alpha=0.75)
        axes.plot(own_scores[replaced], places[replaced], "x", color="black")  # it may lie on a real score
        if arm["mean"] is not None:
            axes.plot(units.scale * arm["mean"], place, "|", color="black", markersize=15)
    if drawn:
        axes.plot(scores, range(len(arms)), color="#d5d9e0", linewidth=0.7, zorder=0)

    metric = _metric_label(results, units) + (" (%)" if units.percent else "")
    axes.set_xlabel(f"{metric}; a line joins one seed, a bar is the mean, and a cross diverged")
    return figure


def _summary_panels(
    results: StudyResults,
    key: Literal["curves", "gates", "gates_by_layer", "noise", "noise_by_layer"],
    x: Literal["epoch", "layer", "batch_size"],
) -> Figure | None:
    points_by_arm: dict[str, list[Point]] = {}
    for arm in results["arms"]:
        points = points_by_arm.setdefault(arm["name"], [])
        for row in arm[key]:
            title = row["metric"].replace("_", " ")
            if key == "noise_by_layer":
                title += f" noise at batch {row['batch_size']}"
            points.append(Point(title, row[x], row["mean"], row["low"], row["high"]))
    return draw_panels(points_by_arm, x.replace("_", " "), log_x=x == "batch_size")


def _keys_with_text(results: StudyResults) -> set[str]:
    """The tuned keys that some trial gives a value other than a number."""
    trials = [trial for arm in results["arms"] for trial in arm["trials"]]
    return {
        key for trial in trials for key, value in trial["values"].items() if type(value) not in (int, float)
    }


def _tuning_panels(results: StudyResults) -> Figure | None:
    """For each value of each tuned key, the best trial that has it."""
    metric = Units.of(results).name
    better_of = max if results["protocol"]["direction"] == "maximize" else min
    keys_with_text = _keys_with_text(results)
    points_by_arm = {}
    for arm in results["arms"]:
        best: dict[tuple[str, float | str], float] = {}
        for trial in arm["trials"]:
            if (score := trial["score"]) is None:
                continue
            for key, value in trial["values"].items():
                place = (key, one_line(str(value))[:40] if key in keys_with_text else value)
                best[place] = better_of(best.get(place, score), score)
        points_by_arm[arm["name"]] = [
            Point(f"validation {metric} by {key}", value, score)
            for (key, value), score in sorted(best.items())
        ]
    return draw_panels(points_by_arm, "value tried", log_x=True)


def _data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def draw_all(results: StudyResults) -> dict[str, str]:
    """Draws the figures that apply to a study.

    Args:
      results: the study's results.

    Returns:
      Each figure by name, as the data URI of an SVG image.
    """
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figures = {
            "forest": forest(results),
            "seeds": seeds(results),
            "curves": _summary_panels(results, "curves", "epoch"),
            "tuning": _tuning_panels(results),
            "gates": _summary_panels(results, "gates", "epoch"),
            "gates_by_layer": _summary_panels(results, "gates_by_layer", "layer"),
            "noise": _summary_panels(results, "noise", "batch_size"),
            "noise_by_layer": _summary_panels(results, "noise_by_layer", "layer"),
        }
        return {name: _data_uri(figure) for name, figure in figures.items() if figure is not None}
