"""Draws maps in a grid, with a row for each image."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from jaxtyping import UInt8
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_UNIT_SQUARE = (0, 1, 1, 0)  # an image and its map cover the same area, whatever their resolutions
_CAPTION_LENGTH = 24


class Cell(NamedTuple):
    """One picture in the grid."""

    values: np.ndarray | None  # a map, drawn in colour, or a gate for each channel, drawn as bars
    image: UInt8[np.ndarray, "height width channels"] | None = None  # drawn under the map
    caption: str = ""  # by default, the range of the values
    limits: tuple[float, float] | None = None  # of the colour scale; by default, the map's own range
    mark: tuple[float, float] | None = None  # a cross, at a row and a column that each run from 0 to 1


class Column(NamedTuple):
    title: str
    cells: Sequence[Cell]


def draw_grid(columns: Sequence[Column]) -> bytes:
    """A PNG of columns side by side. Each has the same number of cells."""
    rows, png = len(columns[0].cells), io.BytesIO()
    with mpl.rc_context({"text.parse_math": False, "font.size": 8, "axes.titlesize": 8}):
        figure = Figure((1.3 * len(columns), 1.42 * rows + 0.35), layout="constrained")
        grid = figure.subplots(rows, len(columns), squeeze=False)
        for index, column in enumerate(columns):
            grid[0, index].set_title(column.title)
            for row, cell in enumerate(column.cells):
                _draw_cell(grid[row, index], cell)
        figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


def _draw_cell(axes: Axes, cell: Cell) -> None:
    values, image, caption, limits, mark = cell
    if image is not None:
        axes.imshow(np.broadcast_to(image, (*image.shape[:2], 3)), extent=_UNIT_SQUARE)
    if values is not None:
        caption = caption or f"{values.min():.2g} to {values.max():.2g}"
        if values.ndim == 1:
            axes.bar(range(len(values)), values, width=1)
            axes.set(ylim=(0, 1), box_aspect=1)
        else:
            low, high = limits or (None, None)
            drawn = axes.imshow(values, cmap="inferno", vmin=low, vmax=high, extent=_UNIT_SQUARE)
            if image is not None:
                drawn.set(alpha=0.6, interpolation="bilinear")
    if mark:
        axes.plot(mark[1], mark[0], "+", color="cyan")
    axes.set(xticks=[], yticks=[], xlabel=caption[:_CAPTION_LENGTH])
