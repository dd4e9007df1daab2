"""Draws a grid of panels, each with a line and a band for every arm."""

import math
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxgate.report.markup import one_line

WIDTH = 9.5  # of every figure, in inches
_LINE_STYLES = ("-", "--", ":", "-.")


class Point(NamedTuple):
    """One point of an arm's line, in the panel with this title."""

    title: str
    x: float | str
    mean: float
    low: float | None = None
    high: float | None = None


def arm_colour(index: int) -> str:
    """The colour that an arm has in every figure.

    Args:
      index: the arm's place in the study.

    Returns:
      A name from Matplotlib's cycle.
    """
    return f"C{index % 10}"


def _draw_line(axes: Axes, index: int, points: list[Point]) -> Line2D:
    colour = arm_colour(index)
    xs = [point.x for point in points]
    (line,) = axes.plot(
        xs,
        [point.mean for point in points],
        marker="o" if len(points) < 30 else "",
        markersize=3,
        color=colour,
        linestyle=_LINE_STYLES[index // 10 % len(_LINE_STYLES)],
    )
    lows = [point.mean if point.low is None else point.low for point in points]
    highs = [point.mean if point.high is None else point.high for point in points]
    axes.fill_between(xs, lows, highs, color=colour, alpha=0.15, linewidth=0)
    return line


def _mark_x_axis(axes: Axes, xs: list[float | str], log_x: bool) -> None:
    numbers = sorted({x for x in xs if not isinstance(x, str)})
    if not numbers:
        axes.tick_params("x", labelrotation=90, labelsize=6)
    elif log_x:
        axes.set_xscale("log" if numbers[0] > 0 else "linear")
        axes.set_xticks(numbers, [f"{number:g}" for number in numbers])
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def draw_panels(points_by_arm: dict[str, list[Point]], x_label: str, log_x: bool = False) -> Figure | None:
    """Draws a panel for each title that a point has.

    Args:
      points_by_arm: every arm's points, in the study's order of arms.
      x_label: for every panel.
      log_x: whether to use a log scale where the values allow, with a tick at each of them.

    Returns:
      The figure, or None if there are no points.
    """
    titles = list(dict.fromkeys(point.title for points in points_by_arm.values() for point in points))
    if not titles:
        return None
    columns = min(len(titles), 2)
    rows = math.ceil(len(titles) / columns)
    row_height = 3.8 if x_label == "layer" else 2.9
    figure = Figure((WIDTH, row_height * rows + 0.07 * len(points_by_arm)), layout="constrained")

    lines = {}
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, columns, number, title=one_line(title), xlabel=x_label)
        xs = []
        for index, (name, points) in enumerate(points_by_arm.items()):
            if shown := [point for point in points if point.title == title]:
                lines[name] = _draw_line(axes, index, shown)
                xs += [point.x for point in shown]
        _mark_x_axis(axes, xs, log_x)

    labels = [f" {one_line(name)[:40]}" for name in lines]  # a leading underscore would hide the entry
    figure.legend(list(lines.values()), labels, loc="outside lower center", ncols=4, frameon=False)
    return figure
