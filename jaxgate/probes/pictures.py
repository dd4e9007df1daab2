"""Draws maps in a grid, with a row for each image."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_UNIT_SQUARE = (0, 1, 1, 0)  # an image and its map cover the same area, whatever their resolutions
_CAPTION_LENGTH = 24


class Cell(NamedTuple):
    """One picture in the grid.

    Attributes:
      values: A map, which is drawn in colour, or a gate for each channel, which is drawn as bars. None
        leaves the image bare.
      image: A picture to draw under the map.
      caption: The text below the cell. The default is the range of the values.
      limits: The values at the two ends of the colour scale. The default is the map's own range.
      mark: Where to draw a cross, as a row and a column that each run from 0 to 1.
    """

    values: Float[np.ndarray, "rows columns"] | Float[np.ndarray, " channels"] | None
    image: UInt8[np.ndarray, "height width channels"] | None = None
    caption: str = ""
    limits: tuple[float, float] | None = None
    mark: tuple[float, float] | None = None


class Column(NamedTuple):
    """One column of the grid.

    Attributes:
      title: The text above the column.
      cells: The column's pictures, from the top down.
    """

    title: str
    cells: Sequence[Cell]


def draw_grid(columns: Sequence[Column]) -> bytes:
    """Draws columns of cells side by side.

    Args:
      columns: One or more columns, each with the same number of cells.

    Returns:
      The bytes of a PNG file.
    """
    rows = len(columns[0].cells)
    with mpl.rc_context({"text.parse_math": False, "font.size": 8, "axes.titlesize": 8}):
        figure = Figure((1.3 * len(columns), 1.42 * rows + 0.35), layout="constrained")
        grid = figure.subplots(rows, len(columns), squeeze=False)
        for index, column in enumerate(columns):
            grid[0, index].set_title(column.title)
            for row, cell in enumerate(column.cells):
                _draw_cell(grid[row, index], cell)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


def _draw_cell(axes: Axes, cell: Cell) -> None:
    if cell.image is not None:
        rgb = np.broadcast_to(cell.image, (*cell.image.shape[:2], 3))
        axes.imshow(rgb, extent=_UNIT_SQUARE)
    if cell.values is not None:
        _draw_values(axes, cell.values, cell.limits, over_image=cell.image is not None)
    if cell.mark:
        row, column = cell.mark
        axes.plot(column, row, "+", color="cyan")
    axes.set(xticks=[], yticks=[], xlabel=_caption(cell)[:_CAPTION_LENGTH])


def _draw_values(
    axes: Axes, values: np.ndarray, limits: tuple[float, float] | None, over_image: bool
) -> None:
    if values.ndim == 1:
        axes.bar(range(len(values)), values, width=1)
        axes.set(ylim=(0, 1), box_aspect=1)
        return
    low, high = limits or (None, None)
    drawn = axes.imshow(values, cmap="inferno", vmin=low, vmax=high, extent=_UNIT_SQUARE)
    if over_image:
        drawn.set(alpha=0.6, interpolation="bilinear")


def _caption(cell: Cell) -> str:
    if cell.caption or cell.values is None:
        return cell.caption
    return f"{cell.values.min():.2g} to {cell.values.max():.2g}"
