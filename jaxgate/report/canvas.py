"""Draws rows of intervals and panels of lines, as wide as a paper's column and legible in grey.

Figures are laid out by hand, in inches, because Matplotlib's own layout doubles the time to draw one.
"""

import base64
import io
import math
import textwrap
from functools import cache
from typing import NamedTuple

from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.textpath import TextToPath
from matplotlib.ticker import LogLocator, MaxNLocator

from jaxgate._types import Json
from jaxgate.report.markup import one_line

WIDTH = 3.25  # in inches: one column of a two-column paper
LINE = 0.135  # the height of a line of text
EDGE = 0.04  # what is left blank around a figure
STYLE: Json = {
    "text.parse_math": False,  # an arm may be called "$5"
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxgate",
    "font.family": "sans-serif",
    "font.size": 8,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LINE_WIDTH = 3.05
_MOST_CHARACTERS = 56  # in a line


class Rendered(NamedTuple):
    """One figure, as the data URI of an SVG image for the page, and as a PDF file for a paper."""

    data_uri: str
    pdf: bytes


@cache
def _character_width(character: str) -> float:
    font = FontProperties(family=[STYLE["font.family"]], size=STYLE["font.size"])
    measure = TextToPath().get_text_width_height_descent
    # Between two letters, so that a space has a width too.
    return (measure(f"n{character}n", font, ismath=False)[0] - measure("nn", font, ismath=False)[0]) / 72


def text_width(text: str) -> float:
    """In inches, at the size of a figure's headings."""
    return sum(map(_character_width, text))


def shorten(text: str, inches: float = _LINE_WIDTH) -> str:
    """A user's text on one line. A long one loses its middle, since arms often differ only at the end."""
    line = shown = one_line(text)
    kept = min(len(line) // 2, _MOST_CHARACTERS)
    while text_width(shown) > inches and kept:
        shown = f"{line[:kept]}\N{HORIZONTAL ELLIPSIS}{line[-kept:]}"
        kept -= 1
    return shown


def wrap(text: str) -> list[str]:
    """The text in lines that fit a figure's width."""
    attempts = (textwrap.wrap(text, characters) for characters in range(_MOST_CHARACTERS, 0, -2))
    return next(lines for lines in attempts if all(text_width(line) <= _LINE_WIDTH for line in lines))


def add_axes(figure: Figure, left: float, top: float, height: float) -> Axes:
    """Adds axes that reach to the right side. All are in inches, and `top` counts from the figure's top."""
    figure_height = figure.get_figheight()
    width = WIDTH - left - 0.2  # room for half of the last tick's label
    bottom = figure_height - top - height
    return figure.add_axes((left / WIDTH, bottom / figure_height, width / WIDTH, height / figure_height))


def add_lines(figure: Figure, lines: list[str], top: float) -> None:
    """Writes lines of text from the left side, on white, starting `top` inches from the figure's top."""
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.8}
    figure.text(EDGE / WIDTH, 1 - top / figure.get_figheight(), "\n".join(lines), va="top", bbox=backing)


def render(figure: Figure) -> Rendered:
    """Saves a figure in both forms. The same figure always gives the same bytes."""
    svg, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    # Letters become outlines. Publishers refuse Type 3 fonts, and embedding TrueType triples the time.
    for text in figure.findobj(Text):
        text.set_path_effects([patheffects.Normal()])
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Rendered("data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode(), pdf.getvalue())


_MOST_INCHES = 7.5  # of rows, so that the figure fits on a page
_ROW = 0.16
_MOST_ROWS = 40
_LABEL_WIDTH = 0.85
# A verdict shows in its marker's shape, so it does not depend on colour.
_VERDICT_MARKERS = {"better": "^", "worse": "v", "equivalent": "s", "inconclusive": "o"}
_VERDICT_COLOURS = {
    "better": "#14753c",
    "worse": "#b3261e",
    "equivalent": "#1a5fb4",
    "inconclusive": "#3d434d",
}


class Row(NamedTuple):
    """One mean with its interval, in the units that are shown."""

    label: str
    verdict: str
    mean: float
    low: float | None
    high: float | None


class Group(NamedTuple):
    """Rows under one heading."""

    heading: str
    rows: list[Row]

    @property
    def height(self) -> float:
        """In inches."""
        return LINE * len(wrap(self.heading)) + _ROW * (len(self.rows) + 0.5)


def _draw_row(axes: Axes, row: Row, place: float) -> None:
    colour = _VERDICT_COLOURS[row.verdict]
    if row.low is not None and row.high is not None:
        axes.plot([row.low, row.high], [place, place], "|-", color=colour, linewidth=1.2, markersize=5)
    face = "white" if row.verdict == "inconclusive" else colour
    axes.plot(
        row.mean, place, _VERDICT_MARKERS[row.verdict], color=colour, markerfacecolor=face, markersize=5
    )
    label = shorten(row.label, _LABEL_WIDTH - EDGE)
    axes.text(-0.02, place, label, transform=axes.get_yaxis_transform(), ha="right", va="center", size=7.5)


def rows_of(height: float, left: float, label: str) -> tuple[Figure, Axes]:
    """A figure with one horizontal axis. A place on the vertical one is in inches from the top."""
    lines = wrap(label)
    figure = Figure((WIDTH, 2 * EDGE + height + 0.25 + LINE * len(lines)))
    axes = add_axes(figure, left, EDGE, height)
    axes.set(ylim=(height, 0), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    figure.text(1 - EDGE / WIDTH, EDGE / figure.get_figheight(), "\n".join(lines), ha="right", va="bottom")
    return figure, axes


def draw_intervals(groups: list[Group], label: str, margin: float | None) -> Figure | None:
    """Draws as many groups as fit a page, against a line at zero and a band for the margin."""
    groups = [group for group in groups if group.rows]
    shown: list[Group] = []
    if not groups:
        return None
    for group in groups:
        group = group._replace(rows=group.rows[:_MOST_ROWS])
        if sum(each.height for each in (*shown, group)) > _MOST_INCHES:
            break
        shown.append(group)
    rows, all_rows = (sum(len(group.rows) for group in each) for each in (shown, groups))
    label += f", first {rows} of {all_rows} rows" * (rows < all_rows)
    figure, axes = rows_of(sum(group.height for group in shown), _LABEL_WIDTH, label)
    top = 0.0
    for group in shown:
        heading = wrap(group.heading)
        add_lines(figure, heading, EDGE + top)
        first, last = top + LINE * len(heading), top + group.height - _ROW / 2
        if margin is not None:
            axes.fill_betweenx([first, last], -margin, margin, color="0.87", linewidth=0)
        axes.plot([0, 0], [first, last], color="black", linewidth=0.7)
        for index, row in enumerate(group.rows):
            _draw_row(axes, row, first + _ROW * (index + 0.5))
        top += group.height
    return figure


# Arms differ in dashes and markers too, so that they can be told apart in grey. The three lists have
# lengths with no common factor, so no two of the first 140 arms look the same.
_COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#882255", "#8a6d00", "#666666")
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = ("o", "s", "^", "D", "v")

_PANEL_HEIGHT = 1.15  # in inches
_TICK_HEIGHT = 0.25
_MOST_MARKERS = 8
_MOST_NUMBER_TICKS = 6
_MOST_NAME_TICKS = 20
_NAME_WIDTH = 1.2  # the most that a name on the horizontal axis may take


class Point(NamedTuple):
    """One point of an arm's line, in the panel with this title."""

    title: str
    x: float | str
    mean: float
    low: float | None = None
    high: float | None = None


def arm_colour(index: int) -> str:
    """The colour that the arm at this place in the study has in every figure."""
    return _COLOURS[index % len(_COLOURS)]


def _draw_line(axes: Axes, index: int, points: list[Point], xs: list[float], joined: bool) -> Line2D:
    colour = arm_colour(index)
    (line,) = axes.plot(
        xs,
        [point.mean for point in points],
        color=colour,
        linewidth=1.1,
        linestyle=_LINE_STYLES[index % len(_LINE_STYLES)] if joined else "none",
        marker=_MARKERS[index % len(_MARKERS)],
        markersize=3.5,
        markerfacecolor="white" if index % 2 else colour,
        markevery=math.ceil(len(points) / _MOST_MARKERS) if joined else 1,
    )
    lows = [point.mean if point.low is None else point.low for point in points]
    highs = [point.mean if point.high is None else point.high for point in points]
    if joined:
        axes.fill_between(xs, lows, highs, color=colour, alpha=0.12, linewidth=0)
    else:
        axes.vlines(xs, lows, highs, color=colour, linewidth=0.6)
    return line


def _mark_x_axis(axes: Axes, places: dict[float | str, float], log_x: bool) -> None:
    names = [x for x in places if isinstance(x, str)]
    numbers = sorted(places.values())
    if names:
        names = names[:: math.ceil(len(names) / _MOST_NAME_TICKS)]
        labels = [shorten(name, _NAME_WIDTH) for name in names]
        axes.set_xticks([places[name] for name in names], labels, rotation=90, size=7)
    elif log_x:
        middle, least, most = numbers[(len(numbers) - 1) // 2], numbers[0], numbers[-1]
        wide = most >= 8 * least > 0 and middle < most / 3  # evenly spread values keep a linear axis
        axes.set_xscale("log" if wide else "linear")
        steps = (1, 3) if wide and numbers[-1] < 300 * numbers[0] else (1,)
        axes.xaxis.set_major_locator(
            LogLocator(subs=steps, numticks=_MOST_NUMBER_TICKS) if wide else MaxNLocator(4)
        )
        axes.xaxis.set_major_formatter("{x:zg}")
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(_MOST_NUMBER_TICKS, integer=True, min_n_ticks=1))


def _draw_panel(
    axes: Axes, points_by_arm: dict[str, list[Point]], log_x: bool, joined: bool
) -> dict[str, Line2D]:
    xs = dict.fromkeys(point.x for points in points_by_arm.values() for point in points)
    places = {x: index if isinstance(x, str) else x for index, x in enumerate(xs)}
    lines = {}
    for index, (name, points) in enumerate(points_by_arm.items()):
        if points:
            lines[name] = _draw_line(axes, index, points, [places[point.x] for point in points], joined)
    _mark_x_axis(axes, places, log_x)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    return lines


def _room_for_names(points: list[Point]) -> float:
    """In inches. Names on the horizontal axis stand on end."""
    lengths = [min(text_width(point.x), _NAME_WIDTH) for point in points if isinstance(point.x, str)]
    return 0.9 * max(lengths, default=0)


def draw_panels(
    points_by_arm: dict[str, list[Point]], x_label: str, log_x: bool = False, joined: bool = True
) -> Figure | None:
    """Draws a panel for each title that a point has. `log_x` allows a log scale."""
    every_point = [point for points in points_by_arm.values() for point in points]
    titles = list(dict.fromkeys(point.title for point in every_point))
    if not titles:
        return None
    # A label that began with an underscore would be hidden.
    labels = {name: f" {shorten(name, 2.5)}" for name, points in points_by_arm.items() if points}
    legend_columns = 2 if max(map(text_width, labels.values())) < 1 else 1
    legend_height = (LINE + 0.03) * math.ceil(len(labels) / legend_columns) + 0.1

    headings = [wrap(shorten(title, 2 * WIDTH)) for title in titles]
    heading_height = LINE * max(map(len, headings)) + 0.1
    room_for_names = _room_for_names(every_point)
    # Names take much room, so panels that all have the same ones show them once, at the bottom.
    ticks = {tuple(dict.fromkeys(p.x for p in every_point if p.title == title)) for title in titles}
    names_once = room_for_names > 0 and len(ticks) == 1
    step = heading_height + _PANEL_HEIGHT + (0.1 if names_once else _TICK_HEIGHT + room_for_names)
    below_the_last = (_TICK_HEIGHT + room_for_names if names_once else 0) + LINE + legend_height
    figure = Figure((WIDTH, EDGE + step * len(titles) + below_the_last))

    lines: dict[str, Line2D] = {}
    for index, (title, heading) in enumerate(zip(titles, headings, strict=True)):
        top = EDGE + index * step
        add_lines(figure, heading, top)
        axes = add_axes(figure, left=0.55, top=top + heading_height, height=_PANEL_HEIGHT)
        shown = {name: [p for p in points if p.title == title] for name, points in points_by_arm.items()}
        lines |= _draw_panel(axes, shown, log_x, joined)
        axes.tick_params(labelbottom=not names_once or title == titles[-1])
    axes.set_xlabel(x_label)
    handles = [lines[name] for name in labels]
    figure.legend(
        handles, labels.values(), loc="lower center", ncols=legend_columns, frameon=False, handlelength=3
    )
    return figure
