"""The report's figures."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Results = dict[str, Any]

_STYLE: Any = {
    "text.parse_math": False,  # an arm may be called "$5"
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxgate",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_WIDTH = 9.5
_VERDICT_COLOURS = {
    "better": "#14753c",
    "worse": "#b3261e",
    "equivalent": "#1a5fb4",
    "inconclusive": "#5c6370",
}


def _look(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def _rows(labels: list[str]) -> tuple[Figure, Any]:
    figure = Figure((_WIDTH, 0.8 + 0.32 * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(labels)), [label[:80] for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure, axes


def forest(results: Results) -> Figure | None:
    rows, margin = results["comparisons"], 100 * results["margin"]
    if not rows:
        return None
    figure, axes = _rows([f"{row['candidate']} vs {row['reference']}" for row in rows])
    axes.axvspan(-margin, margin, color="#e6ebf2")
    axes.axvline(0, color="black", linewidth=0.7)
    for place, row in enumerate(rows):
        half = None if row["high"] is None else 100 * (row["high"] - row["mean"])
        axes.errorbar(
            100 * row["mean"], place, xerr=half, fmt="o", capsize=3, color=_VERDICT_COLOURS[row["verdict"]]
        )
    axes.set_xlabel(
        "paired difference in test accuracy (points), with its 95% interval; the margin is shaded"
    )
    return figure


def seeds(results: Results) -> Figure:
    figure, axes = _rows([arm["name"] for arm in results["arms"]])
    scores = [[100 * seed["score"] for seed in arm["seeds"]] for arm in results["arms"]]
    axes.plot(scores, range(len(scores)), color="#d5d9e0", linewidth=0.7, zorder=0)
    for place, arm in enumerate(results["arms"]):
        for seed in arm["seeds"]:
            marker = "x" if seed["status"] == "diverged" else "o"
            axes.plot(100 * seed["score"], place, marker, color=_look(place)["color"], alpha=0.75)
        axes.plot(100 * arm["mean"], place, "|", color="black", markersize=15)
    axes.set_xlabel("test accuracy (%); a line joins one seed, a bar is the mean, and a cross diverged")
    return figure


def _panels(
    results: Results,
    points: Callable[[Results], list[tuple[str, Any, Results]]],
    x_label: str,
    log_x: bool = False,
) -> Figure | None:
    """A panel for each title, with a line and a band for each arm. `points` gives (title, x, summary)."""
    by_arm = [points(arm) for arm in results["arms"]]
    titles = list(dict.fromkeys(title for arm in by_arm for title, _, _ in arm))
    if not titles:
        return None
    columns = min(len(titles), 2)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(
        (_WIDTH, (3.8 if x_label == "layer" else 2.9) * rows + 0.07 * len(by_arm)), layout="constrained"
    )
    legend = {}
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, columns, number, title=title.replace("_", " "), xlabel=x_label)
        every_x = []
        for index, (arm, found) in enumerate(zip(results["arms"], by_arm, strict=True)):
            if shown := [(x, row) for name, x, row in found if name == title]:
                xs = [x for x, _ in shown]
                every_x += xs
                marker = "o" if len(xs) < 30 else ""
                (legend[arm["name"]],) = axes.plot(
                    xs, [row["mean"] for _, row in shown], marker=marker, markersize=3, **_look(index)
                )
                low, high = (
                    [r["mean"] if r.get(e) is None else r[e] for _, r in shown] for e in ("low", "high")
                )
                axes.fill_between(xs, low, high, color=_look(index)["color"], alpha=0.15, linewidth=0)
        if isinstance(every_x[0], str):
            axes.tick_params("x", labelrotation=90, labelsize=6)
        elif log_x:
            axes.set_xscale("log" if min(every_x) > 0 else "linear")
            axes.set_xticks(sorted(set(every_x)), [f"{x:g}" for x in sorted(set(every_x))])
            axes.minorticks_off()
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    names = [f" {name[:40]}" for name in legend]  # a leading underscore would hide the entry
    figure.legend(list(legend.values()), names, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _summary_panels(results: Results, key: str, x: str, **options: Any) -> Figure | None:
    return _panels(
        results, lambda arm: [(r["metric"], r[x], r) for r in arm[key]], x.replace("_", " "), **options
    )


def _tuning_points(arm: Results) -> list[tuple[str, Any, Results]]:
    """For each value of each key, the best trial that has it."""
    points = []
    for key in arm["chosen"] if arm["trials"] else ():
        numeric = all(type(trial["values"][key]) in (int, float) for trial in arm["trials"])
        best: dict[Any, float] = {}
        for trial in arm["trials"]:
            value = trial["values"][key] if numeric else str(trial["values"][key])
            best[value] = max(best.get(value, 0), trial["accuracy"])
        points += [(f"validation accuracy by {key}", value, {"mean": best[value]}) for value in sorted(best)]
    return points


def _noise_by_layer(arm: Results) -> list[tuple[str, Any, Results]]:
    rows = arm["noise_by_layer"]
    return [(f"{row['metric']} noise at batch {row['batch_size']}", row["layer"], row) for row in rows]


def _data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def draw_all(results: Results) -> dict[str, str]:
    """The figures that apply to this study, as data URIs."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figures = {
            "forest": forest(results),
            "seeds": seeds(results),
            "curves": _summary_panels(results, "curves", "epoch"),
            "tuning": _panels(results, _tuning_points, "value tried", log_x=True),
            "gates": _summary_panels(results, "gates", "epoch"),
            "gates_by_layer": _summary_panels(results, "gates_by_layer", "layer"),
            "noise": _summary_panels(results, "noise", "batch_size", log_x=True),
            "noise_by_layer": _panels(results, _noise_by_layer, "layer"),
        }
        return {name: _data_uri(figure) for name, figure in figures.items() if figure is not None}
