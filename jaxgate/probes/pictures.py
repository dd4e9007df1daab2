"""Draws maps in a grid, with a row for each image."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure


class Cell(NamedTuple):
    values: np.ndarray | None  # a map [H, W], or gates [C] drawn as bars
    image: np.ndarray | None = None  # uint8 [H, W, C], under the map
    caption: str = ""  # the default is the map's range
    limits: tuple[float, float] | None = None
    mark: tuple[float, float] | None = None  # row and column, from 0 to 1


class Column(NamedTuple):
    title: str
    cells: Sequence[Cell]


def _draw_cell(axes: Any, cell: Cell) -> None:
    values, frame = cell.values, {"extent": (0, 1, 1, 0)}
    if cell.image is not None:
        axes.imshow(np.broadcast_to(cell.image, (*cell.image.shape[:2], 3)), **frame)
    if values is not None and values.ndim == 1:
        axes.bar(range(len(values)), values, width=1)
        axes.set(ylim=(0, 1), box_aspect=1)
    elif values is not None:
        low, high = cell.limits or (None, None)
        blend = {} if cell.image is None else {"alpha": 0.6, "interpolation": "bilinear"}
        axes.imshow(values, cmap="inferno", vmin=low, vmax=high, **frame, **blend)
    if cell.mark:
        axes.plot(cell.mark[1], cell.mark[0], "+", color="cyan")
    caption = cell.caption or ("" if values is None else f"{values.min():.2g} to {values.max():.2g}")
    axes.set(xticks=[], yticks=[], xlabel=caption[:24])


def draw_grid(columns: Sequence[Column]) -> bytes:
    """A PNG file's bytes."""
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
