"""The points that tuning tries: those of a grid or of ranges, and those past a grid's edge."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from jaxgate._types import Json
from jaxgate.config.references import Reference, attach
from jaxgate.config.tables import Table, flatten
from jaxgate.errors import InputError
from jaxgate.study.schema import MAX_RUNS, RangeFile

Grid = dict[str, list[Json]]
"""By dotted key, the values to try."""
Point = dict[str, Json]
"""One value for each key of a grid."""


def _told_apart(values: Sequence[Json]) -> list[Json]:
    """Different objects may share a name, as two lambdas do. The later ones are numbered."""
    seen: Counter[str] = Counter()
    named: list[Json] = []
    for value in values:
        if isinstance(value, Reference):
            seen[value] += 1
            if seen[value] > 1 and not any(getattr(other, "target", None) is value.target for other in named):
                value = attach(f"{value}(#{seen[value]})", value.target)
        named.append(value)
    return named


def read_grid(table: Table | None, where: str) -> Grid:
    """Checks a table of lists. `where` names it in a message."""
    grid = {}
    for key, values in flatten(table or {}).items():
        if values is None:
            continue
        listed = _told_apart(values) if isinstance(values, list | tuple) else []
        if not listed or len(set(map(repr, listed))) < len(listed):
            raise InputError(f"{where}: {key} must be a list of different values; got {values!r}")
        grid[key] = listed
    if math.prod(map(len, grid.values())) > MAX_RUNS:
        raise InputError(f"{where} has more than the limit of {MAX_RUNS:,} points")
    return grid


def points_of(grid: Grid) -> list[Point]:
    """Every combination of the values. An empty grid has one point, which is empty."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def sample_points(grid: Grid, count: int | None) -> list[Point]:
    """`count` of the grid's points, or all, drawn at random but the same each time, in the grid's order."""
    points = points_of(grid)
    if count is None:
        return points
    drawn = np.random.RandomState(0).permutation(len(points))[:count]
    return [points[index] for index in sorted(drawn)]


def spread_points(ranges: Mapping[str, RangeFile], grid: Grid, count: int) -> list[Point]:
    """A Hammersley set: each key takes the middles of `count` equal parts of its range, or of its list.

    >>> spread_points({"rate": RangeFile(low=1e-4, high=1, log=True)}, {}, 2)
    [{'rate': 0.001}, {'rate': 0.1}]
    """
    from scipy.stats import qmc  # slow to load

    keys = [*sorted(ranges), *sorted(grid)]
    ranks = qmc.Halton(len(keys), scramble=False).random(count).argsort(0).argsort(0)
    points = []
    for shares in (np.column_stack([np.arange(count), ranks[:, :-1]]) + 0.5) / count:
        point: Point = {}
        for key, share in zip(keys, shares.tolist(), strict=True):
            if key in grid:
                point[key] = grid[key][int(share * len(grid[key]))]
                continue
            low, high = ranges[key].low, ranges[key].high
            value = low * (high / low) ** share if ranges[key].log else low + share * (high - low)
            digits = 4 + math.ceil(
                math.log10(max(1, abs(value) / (high - low)))
            )  # enough to tell points apart
            point[key] = round(value) if ranges[key].integer else float(f"{value:.{digits}g}")
        points.append(point)
    if any(points.count(point) > 1 for point in points):
        raise InputError(
            f"the ranges of {', '.join(ranges)} hold fewer than tuning.trials={count} different points"
        )
    return points


def describe(point: Point) -> str:
    """Such as " learning_rate=0.1", to follow an arm's name."""
    return "".join(f" {key.rpartition('.')[2]}={value}" for key, value in point.items())


def is_numeric(values: Sequence[Json]) -> bool:
    """Whether these are two or more different numbers, and so have edges and a spacing."""
    return all(type(value) in (int, float) for value in values) and len(set(values)) > 1


def _unevenness(steps: list[float]) -> float:
    return (max(steps) - min(steps)) / statistics.mean(steps)


def _is_geometric(rising: list[float]) -> bool:
    if rising[0] == 0 and len(rising) > 2:  # a log scale often has "off" as well
        steps = [high - low for low, high in itertools.pairwise(rising)]
        return _unevenness(steps) > 1e-6 and _is_geometric(rising[1:])
    if rising[0] <= 0:
        return False
    if len(rising) == 2:
        return rising[1] >= 2 * rising[0]
    neighbours = list(itertools.pairwise(rising))
    ratios = [math.log(high / low) for low, high in neighbours]
    return _unevenness(ratios) < _unevenness([high - low for low, high in neighbours])


def next_value(values: Sequence[float], side: int) -> float | None:
    """One step past the lower (-1) or upper (1) edge, by the ratio or difference of the two values there.

    A grid that has no negative value never gets one, and one that has no zero never reaches it.

    >>> next_value([0, 0.01, 0.1], 1), next_value([2, 4, 6], 1), next_value([0, 0.1], -1)
    (1.0, 8, None)
    """
    rising = sorted(values)
    edge, inner = rising[::-side][:2]
    value = float(f"{2 * edge - inner:.12g}")
    if _is_geometric(rising) or value <= 0 < edge:
        value = float(f"{edge * edge / inner:.6g}")
    if all(isinstance(each, int) for each in values):
        value = round(value)
    left_its_range = value < 0 <= rising[0] or value == 0 < rising[0]
    return None if left_its_range or value in values or not math.isfinite(value) else value
