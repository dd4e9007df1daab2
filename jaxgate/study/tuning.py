"""Chooses each arm's settings on validation data, with the same number of trials for every arm."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxgate._io.storage import digest
from jaxgate.runs.studies import Direction, TuningTrial
from jaxgate.study.arms import Arm
from jaxgate.study.grids import Grid, Point, Side, is_numeric, next_value, points_of
from jaxgate.study.plan import Plan
from jaxgate.study.schema import MAX_RUNS

Scorer = Callable[[list[tuple[Arm, Point]]], list[TuningTrial]]
"""Runs points of arms on the tuning seeds, and returns a result for each."""
Allows = Callable[[Arm, Point], bool]
Edge = tuple[str, Side]


def _merit(result: TuningTrial, direction: Direction) -> tuple[float, ...]:
    if result["score"] is None:
        return -math.inf, -result["diverged"]
    score = result["score"] if direction == "maximize" else -result["score"]
    return score, -result["diverged"], -(result.get("loss") or 0.0)


def best_result(results: list[TuningTrial], direction: Direction) -> TuningTrial:
    """The point with the best score. One with no finite score is the worst.

    A tie goes to the point with fewer diverged seeds, then to the lower loss, and then to the earlier point.
    """
    return max(results, key=lambda result: _merit(result, direction))


def _winning_edges(results: list[TuningTrial], grid: Grid, direction: Direction) -> list[Edge]:
    """The edges at which the best point lies, where it beats every point that is further in."""
    best = best_result(results, direction)
    edges: list[Edge] = []
    for key, values in grid.items():
        if not is_numeric(values):
            continue
        chosen = best["values"][key]
        others = [result for result in results if result["values"][key] != chosen]
        if any(_merit(other, direction) == _merit(best, direction) for other in others):
            continue
        if chosen == min(values):
            edges.append((key, "below"))
        if chosen == max(values):
            edges.append((key, "above"))
    return edges


@dataclass
class _Search:
    """The arms that search one grid. They try the same points, however it grows."""

    arms: list[Arm]
    grid: Grid
    tried: list[Point]
    new_points: list[Point] = field(default_factory=list)

    def grow(self, edge: Edge, allows: Allows) -> bool:
        """Adds one value past an edge, and its points to `new_points`. False if there is no room."""
        key, side = edge
        value = next_value(self.grid[key], side)
        if value is None:
            return False
        points = points_of(self.grid | {key: [value]})
        if not all(allows(arm, point) for arm in self.arms for point in points):
            return False
        self.grid = self.grid | {key: [*self.grid[key], value]}
        self.new_points += points
        return True

    def distance(self, one: Point, other: Point) -> int:
        """How many steps of the grid lie between two points."""
        steps = 0
        for key, values in self.grid.items():
            if is_numeric(values):
                steps += abs(sorted(values).index(one[key]) - sorted(values).index(other[key]))
            else:
                steps += one[key] != other[key]
        return steps

    def grow_until(self, count: int, best: Point, allows: Allows) -> None:
        """Finds `count` points to try, although no edge has won: untried ones, or past the nearest edges."""
        self.new_points = [point for point in points_of(self.grid) if point not in self.tried]
        while len(self.new_points) < count:
            edges: dict[Edge, int] = {}
            for key, values in self.grid.items():
                if is_numeric(values):
                    edges[key, "below"] = sum(value < best[key] for value in values)
                    edges[key, "above"] = sum(value > best[key] for value in values)
            if not any(self.grow(edge, allows) for edge in sorted(edges, key=edges.__getitem__)):
                return


@dataclass(frozen=True)
class Tuning:
    """What tuning found.

    Attributes:
      results: by arm, the result of each point that it tried. Empty lists if the study is not tuned.
      chosen: by arm, the point that its final seeds use.
      warnings: for the report.
    """

    results: dict[str, list[TuningTrial]]
    chosen: dict[str, Point]
    warnings: list[str]


class _Tuner:
    def __init__(self, plan: Plan, score: Scorer, allows: Allows) -> None:
        self.results: dict[str, list[TuningTrial]] = {arm.name: [] for arm in plan.arms}
        self.warnings: list[str] = []
        self._plan = plan
        self._score = score
        self._allows = allows
        searches: dict[str, _Search] = {}
        for arm in plan.arms:
            searches.setdefault(digest(arm.grid), _Search([], arm.grid, [])).arms.append(arm)
        self._searches = list(searches.values())

    def best(self, arm: Arm) -> Point:
        return best_result(self.results[arm.name], self._plan.rule.direction)["values"]

    def try_points(self, points_of_arm: Callable[[Arm, _Search], list[Point]]) -> None:
        wanted = []
        for search in self._searches:
            wanted += [(arm, point) for arm in search.arms for point in points_of_arm(arm, search)]
            search.tried += points_of_arm(search.arms[0], search)
        for (arm, _), result in zip(wanted, self._score(wanted), strict=True):
            self.results[arm.name].append(result)

    def _grow_past_winning_edges(self, search: _Search) -> int:
        """The trials that the growth asks for: each new point, or under a budget one an edge."""
        direction = self._plan.rule.direction
        edges = [
            edge
            for arm in search.arms
            for edge in _winning_edges(self.results[arm.name], search.grid, direction)
        ]
        search.new_points = []
        grown = sum(search.grow(edge, self._allows) for edge in dict.fromkeys(edges))
        return len(search.new_points) if self._plan.tuning.trials is None else grown

    def widen(self) -> bool:
        """Grows the grids once, and tries the new points. False if nothing is left to do."""
        count = max([self._grow_past_winning_edges(search) for search in self._searches])
        if count == 0:
            return False
        for search in self._searches:
            bests = [self.best(arm) for arm in search.arms]
            if len(search.new_points) < count:
                search.grow_until(count, bests[0], self._allows)
            if len(search.new_points) > count:
                search.new_points.sort(key=lambda new: min(search.distance(new, best) for best in bests))
        cramped = min(self._searches, key=lambda search: len(search.new_points))
        count = min(count, len(cramped.new_points))
        if count == 0 or sum(map(len, self.results.values())) + count * len(self.results) > MAX_RUNS:
            self.warnings.append(
                f"Widening stopped early: {cramped.arms[0].name!r} has no room for more trials, and every "
                "arm must get the same number."
            )
            return False
        self.try_points(lambda arm, search: search.new_points[:count])
        return True


def tune(plan: Plan, score: Scorer, allows: Allows) -> Tuning:
    """Tries each arm's grid, widens the grids while an edge wins, and picks each arm's best point.

    Args:
      plan: the study.
      score: runs the trials.
      allows: says whether a point past an edge is a valid setting for an arm.
    """
    if not plan.is_tuned:
        return Tuning({arm.name: [] for arm in plan.arms}, {arm.name: arm.trials[0] for arm in plan.arms}, [])
    tuner = _Tuner(plan, score, allows)
    tuner.try_points(lambda arm, search: arm.trials)
    for _ in range(plan.tuning.widen):
        if not tuner.widen():
            break
    return Tuning(tuner.results, {arm.name: tuner.best(arm) for arm in plan.arms}, tuner.warnings)
