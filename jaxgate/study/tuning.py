"""Races each arm's points on validation data, and widens its grid, by one rule for every arm."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from jaxgate._io.storage import digest
from jaxgate.errors import TrialError
from jaxgate.report.record import RivalRecord, TrialResult, TuningTrial
from jaxgate.report.wording import winning_edges
from jaxgate.stats.race import doubts
from jaxgate.study.grids import Grid, Point, is_numeric, next_value, points_of
from jaxgate.study.objective import Batch
from jaxgate.study.plan import Arm, Plan
from jaxgate.study.schema import MAX_RUNS

_LARGEST = 1e150  # the square of anything much larger overflows
Scorer = Callable[[list[Batch]], list[list[TrialResult]]]
Allows = Callable[[Arm, Point], bool]


@dataclass
class Tuned:
    """What tuning found for one arm. The fields are those of its record."""

    chosen: Point
    trials: list[TuningTrial] = field(default_factory=list)
    rivals: list[RivalRecord] = field(default_factory=list)


def tune(plan: Plan, score: Scorer, allows: Allows) -> tuple[dict[str, Tuned], list[str]]:
    """What it found for each arm, and any warning. `allows` says if a new point is a valid setting."""
    if not plan.is_tuned:
        return {arm.name: Tuned(arm.trials[0]) for arm in plan.arms}, []
    by_grid: dict[str, list[Arm]] = {}
    for arm in plan.arms:
        by_grid.setdefault(digest(arm.grid), []).append(arm)
    searches = [
        _Search(arms, arms[0].grid, arms[0].trials, plan.may_widen, allows) for arms in by_grid.values()
    ]
    first_seeds = plan.tuning_seeds[: plan.tuning.seeds]
    batches = {
        arm.name: [Batch(arm, values, first_seeds, "validation") for values in arm.trials]
        for arm in plan.arms
    }
    tuned = _race(plan, batches, score)
    for _ in range(plan.widenings):
        if (wider := _widened(searches, tuned, on_a_budget=plan.tuning.trials is not None)) is None:
            break
        searches = wider
        new = [
            Batch(arm, values, first_seeds, "validation")
            for each in wider
            for arm in each.arms
            for values in each.new
        ]
        if not new or sum(map(len, batches.values())) + len(new) > MAX_RUNS:
            return tuned, [
                "Widening stopped early: not every arm has room for the same number of further trials."
            ]
        for batch in new:
            batches[batch.arm.name].append(batch)
        tuned = _race(plan, batches, score)
    return tuned, []


def _as_tuning_trial(values: Point, results: list[TrialResult], metric: str) -> TuningTrial:
    def mean(name: str) -> float | None:
        scores = [score for result in results if (score := result["metrics"].get(name)) is not None]
        return statistics.mean(scores) if len(scores) == len(results) else None

    scores = [result["metrics"].get(metric) for result in results]
    trial = TuningTrial(values=values, score=mean(metric), diverged=scores.count(None), scores=scores)
    if any("accuracy" in result["metrics"] and "loss" in result["metrics"] for result in results):
        trial |= {"accuracy": mean("accuracy"), "loss": mean("loss")}
    errors = [result["error"] for result in results if "error" in result]
    return trial | {"error": errors[0]} if errors else trial


def _race(plan: Plan, batches: dict[str, list[Batch]], score: Scorer) -> dict[str, Tuned]:
    """Gives one more seed to each point that may be its arm's best, until none may or the seeds run out."""
    sign = 1 if plan.rule.direction == "maximize" else -1

    def gains(trial: TuningTrial) -> list[float]:
        return [sign * min(max(each, -_LARGEST), _LARGEST) for each in trial["scores"] if each is not None]

    def rank(trial: TuningTrial) -> tuple[float, ...]:
        """A point with a failed seed ranks last. A tie goes to the lower loss, then to the earlier point."""
        mean = sign * trial["score"] if trial["score"] is not None else statistics.fmean(gains(trial))
        return trial["diverged"] / len(trial["scores"]), -mean, trial.get("loss") or 0.0

    while True:
        results = iter(score([batch for own in batches.values() for batch in own]))
        trials, ranked = {}, {}
        for name, own in batches.items():
            scored = [next(results) for _ in own]
            trials[name] = [
                _as_tuning_trial(b.values, each, plan.file.metric)
                for b, each in zip(own, scored, strict=True)
            ]
            ranked[name] = sorted(filter(gains, trials[name]), key=rank)
            if not ranked[name]:
                cause = trials[name][0].get("error", "no score is finite")
                raise TrialError(f"every point that {name} tried has failed. At the first, {cause}")
        family = sum(pair["task"] is None for pair in plan.comparisons)
        doubt = doubts({name: list(map(gains, own)) for name, own in ranked.items()}, family)

        tuned, goes_on = {}, False
        for name, (leader, *others) in ranked.items():
            in_doubt = zip(others, doubt[name][1:], strict=True) if plan.tuning.race else ()
            rivals = [
                RivalRecord(values=each["values"], doubt=min(size, _LARGEST), scores=[])
                for each, size in in_doubt
                if size > 0
            ]
            tuned[name] = Tuned(leader["values"], trials[name], rivals)
            racing = [leader["values"], *(rival["values"] for rival in rivals)] if rivals else []
            for index, batch in enumerate(batches[name]):
                if batch.values in racing and batch.seeds != plan.tuning_seeds:
                    batches[name][index] = replace(batch, seeds=plan.tuning_seeds[: len(batch.seeds) + 1])
                    goes_on = True
        if not goes_on:
            return tuned


@dataclass(frozen=True)
class _Search:
    """The arms that share one grid. They try the same points, however it grows."""

    arms: list[Arm]
    grid: Grid
    tried: list[Point]
    may_widen: Callable[[list], bool]
    allows: Allows
    new: list[Point] = field(default_factory=list)  # the points to try next

    def past(self, key: str, side: int) -> "_Search | None":
        """With the points that lie one value past an edge. None if there is no room for them."""
        if not self.may_widen(self.grid[key]):
            return None
        grid, edge = self.grid, max(side * point[key] for point in (*self.tried, *self.new))
        # Under a budget, the grid itself may have values that were never drawn.
        value = min(
            (each for each in grid[key] if side * each > edge), key=lambda each: side * each, default=None
        )
        if value is None:
            value = next_value(grid[key], side)
            grid = grid | {key: [*grid[key], value]}
        points = points_of(grid | {key: [value]})
        if value is None or not all(self.allows(arm, point) for arm in self.arms for point in points):
            return None
        return replace(self, grid=grid, new=self.new + points)

    def padded(self, count: int, best: Point) -> "_Search":
        """With `count` new points, if it can: first untried ones, and then some past the nearest edge."""
        search = self
        if len(self.new) < count:
            search = replace(self, new=[point for point in points_of(self.grid) if point not in self.tried])
        edges = [(key, side) for key, values in self.grid.items() if is_numeric(values) for side in (-1, 1)]
        edges.sort(
            key=lambda edge: sum(edge[1] * (value - best[edge[0]]) > 0 for value in self.grid[edge[0]])
        )
        while len(search.new) < count and (
            larger := next(filter(None, (search.past(*edge) for edge in edges)), None)
        ):
            search = larger
        return search

    def trimmed(self, count: int, bests: list[Point]) -> "_Search":
        """With only the `count` new points that lie nearest to an arm's best."""

        def steps(key: str, one: Point, other: Point) -> int:
            if not is_numeric(values := self.grid[key]):
                return one[key] != other[key]
            return abs(sorted(values).index(one[key]) - sorted(values).index(other[key]))

        new = sorted(
            self.new,
            key=lambda point: min(sum(steps(key, point, best) for key in self.grid) for best in bests),
        )
        return replace(self, new=new[:count])


def _widened(searches: list[_Search], tuned: dict[str, Tuned], on_a_budget: bool) -> list[_Search] | None:
    """Gives every search the same number of new points. None if no edge that wins has room past it.

    On a budget, an edge that wins earns one new point, and not a whole row of the grid.
    """
    wider, count = [], 0
    for search in searches:
        search, steps, edges = replace(search, tried=search.tried + search.new, new=[]), 0, []
        for found in (tuned[arm.name] for arm in search.arms):
            edges += winning_edges(
                found.trials, next(each for each in found.trials if each["values"] == found.chosen)
            )
        for edge in dict.fromkeys(edges):
            if larger := search.past(*edge):
                search, steps = larger, steps + 1
        wider.append(search)
        count = max(count, steps if on_a_budget else len(search.new))
    if count == 0:
        return None
    bests = [[tuned[arm.name].chosen for arm in search.arms] for search in wider]
    wider = [search.padded(count, best[0]) for search, best in zip(wider, bests, strict=True)]
    count = min(count, *(len(search.new) for search in wider))
    return [search.trimmed(count, best) for search, best in zip(wider, bests, strict=True)]
