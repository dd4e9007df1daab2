"""A dry run: checks every arm, and says how many seeds, and how much time and memory, a study will take."""

import tempfile
from dataclasses import dataclass, field
from datetime import timedelta

from etils import epath

from jaxgate.config.files import ConfigSource
from jaxgate.config.tables import Overrides
from jaxgate.stats import Forecast, forecast_seeds
from jaxgate.study.objective import objective_of
from jaxgate.study.plan import Plan, load_study
from jaxgate.study.progress import StudyProgress

# The spreads to forecast for when none is given, as multiples of the margin.
_LIKELY_SPREADS = (0.25, 0.5, 1, 2)


@dataclass(frozen=True)
class ArmEstimate:
    """What one arm takes for its tuning and its first round of seeds.

    Attributes:
      name: the arm's.
      parameters: the number of values that it trains. 0 for an objective, like the time and the memory.
      runs: its trials.
      seconds: their time, with compilation.
      device_bytes: the memory that each device needs.
    """

    name: str
    parameters: int
    runs: int
    seconds: float
    device_bytes: float


@dataclass(frozen=True)
class Estimate:
    """What a dry run found.

    Attributes:
      arms: the cost of each.
      flops_per_second: the rate of the step that was timed, on one device. 0 for an objective.
      forecasts: by the spread of the metric between seeds, the seeds that a comparison will take.
      warnings: about settings that have no effect, and arms that are the same.
      has_rounds: whether the study may run further rounds, of tuning or of seeds.
      seconds: the time of the whole study, up to its first look.
      compiling_share: the part of that time that goes on compilation.
    """

    arms: list[ArmEstimate]
    flops_per_second: float
    forecasts: dict[float, Forecast] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    has_rounds: bool = False
    seconds: float = 0.0
    compiling_share: float = 0.0

    def table(self) -> tuple[tuple[str, ...], list[tuple[object, ...]]]:
        """A header, and a row for each arm."""
        if not self.flops_per_second:
            return ("arm", "calls"), [(arm.name, arm.runs) for arm in self.arms]
        rows: list[tuple[object, ...]] = []
        for arm in self.arms:
            memory = f"{arm.device_bytes / 1e6:,.0f} MB"
            rows.append((arm.name, f"{arm.parameters:,}", arm.runs, _duration(arm.seconds), memory))
        return ("arm", "parameters", "runs", "time", "memory per device"), rows

    def summary(self) -> str:
        """The total time, the seeds to expect, and any warnings."""
        lines = [f"The {len(self.arms)} arms are valid. The objective was not called, so it may still fail."]
        if self.flops_per_second:
            lines[0] = (
                f"All {len(self.arms)} arms can run. From scratch: about {_duration(self.seconds)}, of "
                f"which {self.compiling_share:.0%} is compilation. Any workers share the times in the "
                "table. One arm was compiled and timed, and the others are scaled from it."
            )
        if self.has_rounds:
            lines.append("That covers tuning before any race or widening, and the first round of seeds.")
        if self.forecasts:
            lines.append(
                "If two arms do not really differ, and one arm's scores vary between seeds by an sd of"
            )
            lines += [_describe(spread, forecast) for spread, forecast in self.forecasts.items()]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _describe(spread: float, forecast: Forecast) -> str:
    settles = f"reaches a verdict {forecast.chance_settled:.0%} of the time"
    if forecast.chance_settled >= 0.8:
        return f"  {spread:g}: their comparison probably takes {forecast.seeds} seeds, and {settles}."
    needed = (
        f"max_seeds={forecast.seeds_needed} or more, for an 80% chance"
        if forecast.seeds_needed
        else "a wider margin"
    )
    return f"  {spread:g}: their comparison {settles}, with the seeds that it may run. Plan for {needed}."


def dry_run(
    study: ConfigSource | Plan, overrides: Overrides = (), *, spread: float | None = None
) -> Estimate:
    """Checks a study and estimates its cost. It times a few steps, calls no objective, and keeps nothing.

    Args:
      study: a TOML or JSON file, a bundled name, a mapping, or a plan from `load_study`.
      overrides: `["seeds=10"]` as on the command line, or `{"seeds": 10}`.
      spread: the standard deviation of the metric between seeds. By default, several are tried.

    Returns:
      The estimate. Its `summary()` says it in words.
    """
    plan = study if isinstance(study, Plan) else load_study(study, overrides)
    margin, comparisons = plan.rule.margin, sum(pair["task"] is None for pair in plan.comparisons)
    spreads = (
        [spread] if spread is not None else [share * margin for share in _LIKELY_SPREADS] if margin else []
    )
    forecasts = {each: forecast_seeds(plan.rule, each, comparisons) for each in spreads if comparisons}
    with tempfile.TemporaryDirectory() as empty:
        objective = objective_of(plan)(
            plan, epath.Path(empty), False, False, StudyProgress(plan, shown=False)
        )
        warnings, needs = objective.check(), objective.measure()
    runs = len(plan.arms[0].trials) * plan.tuning.seeds * plan.is_tuned + len(plan.file.seeds)
    arms = [
        ArmEstimate(arm.name, size, runs, *cost)
        for arm, (size, *cost) in zip(plan.arms, needs.arms, strict=True)
    ]
    has_rounds = len(plan.rule.looks) > 1 or plan.is_tuned
    return Estimate(
        arms, needs.flops_per_second, forecasts, warnings, has_rounds, needs.seconds, needs.compiling_share
    )
