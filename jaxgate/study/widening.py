"""Finds the next points to try when an arm's best point lies at an edge of what it has tried."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxgate.study.arms import Arm
from jaxgate.study.grids import Grid, Point, Side, is_numeric, next_value, points_of

Allows = Callable[[Arm, Point], bool]
"""Whether a point is a valid setting for an arm."""


class Edge(NamedTuple):
    """The lowest or the highest value that has been tried for one key."""

    key: str
    side: Side


@dataclass(frozen=True)
class Search:
    """The arms that share one grid. They try the same points, however it grows."""

    arms: list[Arm]
    grid: Grid
    tried: list[Point]


@dataclass(frozen=True)
class Proposal:
    """A search, with its grid grown, and the points that it should try next."""

    search: Search
    points: list[Point]

    def once_tried(self) -> Search:
        """The search after these points."""
        return replace(self.search, tried=self.search.tried + self.points)


def _step_past(proposal: Proposal, edge: Edge, allows: Allows) -> Proposal | None:
    """The proposal, with the points that lie one value past an edge. None if there is no room for them."""
    search, key = proposal.search, edge.key
    used = [point[key] for point in (*search.tried, *proposal.points)]
    # Under a budget, the grid itself may have values that were never drawn.
    if edge.side == "below":
        value = max((value for value in search.grid[key] if value < min(used)), default=None)
    else:
        value = min((value for value in search.grid[key] if value > max(used)), default=None)
    grid = search.grid
    if value is None:
        value = next_value(grid[key], edge.side)
        grid = grid | {key: [*grid[key], value]}
    points = points_of(grid | {key: [value]})
    if value is None or not all(allows(arm, point) for arm in search.arms for point in points):
        return None
    return Proposal(replace(search, grid=grid), proposal.points + points)


def _edges_nearest_first(grid: Grid, best: Point) -> list[Edge]:
    values_between = {}
    for key, values in grid.items():
        if is_numeric(values):
            values_between[Edge(key, "below")] = sum(value < best[key] for value in values)
            values_between[Edge(key, "above")] = sum(value > best[key] for value in values)
    return sorted(values_between, key=values_between.__getitem__)


def _padded(proposal: Proposal, count: int, best: Point, allows: Allows) -> Proposal:
    """Adds points until there are `count`, if it can: first untried ones, then some past the nearest edge."""
    search = proposal.search
    if len(proposal.points) < count:
        proposal = Proposal(search, [point for point in points_of(search.grid) if point not in search.tried])
    while len(proposal.points) < count:
        attempts = (_step_past(proposal, edge, allows) for edge in _edges_nearest_first(search.grid, best))
        larger = next(filter(None, attempts), None)
        if larger is None:
            break
        proposal = larger
    return proposal


def _steps_between(one: Point, other: Point, grid: Grid) -> int:
    steps = 0
    for key, values in grid.items():
        if is_numeric(values):
            steps += abs(sorted(values).index(one[key]) - sorted(values).index(other[key]))
        else:
            steps += one[key] != other[key]
    return steps


def _trimmed(proposal: Proposal, count: int, bests: list[Point]) -> Proposal:
    """Keeps the `count` points that lie nearest to an arm's best."""

    def distance(point: Point) -> int:
        return min(_steps_between(point, best, proposal.search.grid) for best in bests)

    return Proposal(proposal.search, sorted(proposal.points, key=distance)[:count])


def next_points(
    searches: list[Search],
    winning_edges: dict[str, list[Edge]],
    best_points: dict[str, Point],
    allows: Allows,
    on_a_budget: bool,
) -> list[Proposal] | None:
    """Widens every search once, by the same number of points.

    Args:
      searches: the study's grids.
      winning_edges: by arm, the edges at which its best point lies.
      best_points: by arm, that point.
      allows: says which points are valid settings.
      on_a_budget: whether a winning edge earns one new point, and not a whole row of the grid.

    Returns:
      A proposal for each search, or None if no winning edge has room past it. The proposals have no points
      if some search cannot be given any.
    """
    proposals, count = [], 0
    for search in searches:
        proposal, steps = Proposal(search, []), 0
        for edge in dict.fromkeys(edge for arm in search.arms for edge in winning_edges[arm.name]):
            larger = _step_past(proposal, edge, allows)
            if larger is not None:
                proposal, steps = larger, steps + 1
        proposals.append(proposal)
        count = max(count, steps if on_a_budget else len(proposal.points))
    if count == 0:
        return None

    bests = [[best_points[arm.name] for arm in search.arms] for search in searches]
    proposals = [_padded(each, count, best[0], allows) for each, best in zip(proposals, bests, strict=True)]
    count = min(count, *(len(proposal.points) for proposal in proposals))
    return [_trimmed(each, count, best) for each, best in zip(proposals, bests, strict=True)]
