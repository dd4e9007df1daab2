"""Chooses each arm's settings on validation data, with the same number of trials for every arm."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from jaxgate._io.storage import digest
from jaxgate.runs.studies import Direction, TuningTrial
from jaxgate.study.arms import Arm
from jaxgate.study.grids import Point, is_numeric
from jaxgate.study.plan import Plan
from jaxgate.study.schema import MAX_RUNS
from jaxgate.study.widening import Allows, Edge, Search, next_points

Scorer = Callable[[list[tuple[Arm, Point]]], list[TuningTrial]]
"""Runs points of arms on the tuning seeds, and returns a result for each."""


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


def winning_edges(results: list[TuningTrial], direction: Direction) -> list[Edge]:
    """Where the best point has the lowest or the highest value tried, and no other value ties."""
    best = best_result(results, direction)
    edges = []
    for key, chosen in best["values"].items():
        tried = [result["values"][key] for result in results]
        rivals = [result for result in results if result["values"][key] != chosen]
        if not is_numeric(tried) or any(
            _merit(rival, direction) == _merit(best, direction) for rival in rivals
        ):
            continue
        if chosen == min(tried):
            edges.append(Edge(key, "below"))
        if chosen == max(tried):
            edges.append(Edge(key, "above"))
    return edges


def _searches(arms: list[Arm]) -> list[Search]:
    by_grid: dict[str, list[Arm]] = {}
    for arm in arms:
        by_grid.setdefault(digest(arm.grid), []).append(arm)
    return [Search(group, group[0].grid, group[0].trials) for group in by_grid.values()]


def tune(plan: Plan, score: Scorer, allows: Allows) -> Tuning:
    """Tries each arm's grid, widens the grids while an edge wins, and picks each arm's best point.

    Args:
      plan: the study.
      score: runs the trials.
      allows: says whether a point past an edge is a valid setting for an arm.
    """
    results: dict[str, list[TuningTrial]] = {arm.name: [] for arm in plan.arms}
    if not plan.is_tuned:
        return Tuning(results, {arm.name: arm.trials[0] for arm in plan.arms}, [])
    direction, warnings = plan.rule.direction, []

    def try_points(points: list[tuple[Arm, Point]]) -> None:
        for (arm, _), result in zip(points, score(points), strict=True):
            results[arm.name].append(result)

    def best_points() -> dict[str, Point]:
        return {name: best_result(tried, direction)["values"] for name, tried in results.items()}

    try_points([(arm, point) for arm in plan.arms for point in arm.trials])
    searches = _searches(plan.arms)
    for _ in range(plan.tuning.widen):
        edges = {name: winning_edges(tried, direction) for name, tried in results.items()}
        proposals = next_points(searches, edges, best_points(), allows, plan.tuning.trials is not None)
        if proposals is None:
            break
        points = [(arm, point) for each in proposals for arm in each.search.arms for point in each.points]
        if not points or sum(map(len, results.values())) + len(points) > MAX_RUNS:
            warnings.append(
                "Widening stopped early: not every arm has room for the same number of further trials."
            )
            break
        try_points(points)
        searches = [proposal.once_tried() for proposal in proposals]

    for name, tried in results.items():
        if all(result["diverged"] for result in tried):
            warnings.append(f"{name}: no point of its grid gave finite scores, so it is not fairly tuned.")
    return Tuning(results, best_points(), warnings)
