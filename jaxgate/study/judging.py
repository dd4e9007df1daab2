"""Judges a table of scores, as a study whose trials have already run."""

import os
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from decimal import Decimal
from pathlib import Path

from jaxgate._io.locking import sole_writer
from jaxgate._io.storage import Location, as_path
from jaxgate._types import Json
from jaxgate.errors import InputError, suggestion
from jaxgate.report import StudyResults, analyse_record, write_report
from jaxgate.report.metrics import DEFAULT_MARGIN, direction_of, is_accuracy
from jaxgate.report.record import (
    FROM_A_TABLE,
    ArmRecord,
    Pair,
    Protocol,
    Seed,
    StudyRecord,
    TrialResult,
    arms_in,
)
from jaxgate.report.verdicts import judge
from jaxgate.report.wording import differences_between, list_numbers
from jaxgate.report.writing import REPORT_FILES
from jaxgate.stats import StoppingRule
from jaxgate.stats.stopping import Direction
from jaxgate.study.grids import describe
from jaxgate.study.logbook import Logbook, Past, read_past
from jaxgate.study.plan import check_guards, with_overall
from jaxgate.study.schema import MAX_ARMS
from jaxgate.study.score_table import UNNAMED, Columns, Scores, read_scores
from jaxgate.study.sheets import clean_name

MAX_COMPARISONS = 500  # apart from those of single tasks
_SAME_SCORE = 1e-14  # relative; a spreadsheet keeps 15 digits
_LIKELY_POINTS = (
    0.05  # read as a share, this is five points. A margin so large was more probably meant as points
)


def judge_scores(
    table: Json,
    baseline: str | Sequence[str],
    margin: float | str | None = None,
    out: Location | None = None,
    *,
    metric: str | None = None,
    direction: Direction | None = None,
    controls: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    guards: Mapping[str, float] | None = None,
    arm_column: str | None = None,
    seed_column: str | None = None,
    task_column: str | None = None,
    pool: Sequence[str] = (),
    unpaired: bool = False,
    seeds: int | None = None,
    max_seeds: int | None = None,
    decimal: str | None = None,
    command: str | None = None,
) -> StudyResults:
    """Gives verdicts for scores from anywhere, as `jaxgate judge` does.

    >>> scores = {"bn": [0.910, 0.914, 0.908, 0.911], "iebn": [0.931, 0.933, 0.930, 0.931]}
    >>> judge_scores(scores, baseline="bn", margin=0.002)["comparisons"][0]["verdict"]
    'better'

    Args:
      table: the path of a CSV, JSON lines or Parquet file, a DataFrame, or `{arm: scores}`.
      baseline: the arm, or the arms, that every candidate faces.
      margin: the largest difference that does not matter, in the scores' units. By default, it is 0.005 for
        an accuracy between 0 and 1, and with any other metric nothing is equivalent.
      out: a folder for the report, which remembers what it has judged. With None, nothing is written.
      metric: the column of scores, if there are several. With a column for each arm, the metric's name.
      direction: "maximize" or "minimize". It is needed unless the metric's name is well known.
      controls: by control, its candidate. Every other arm is a candidate.
      guards: by column, how far a candidate may raise it, or if negative lower it.
      arm_column: by default, "arm", or else the one that holds the baseline's name.
      seed_column: the labels that pair the runs. By default, "seed", "random_seed" or "fold".
      task_column: gives a verdict for each of its values, and one overall.
      pool: columns in which an arm's rows differ only by chance.
      unpaired: takes Welch's test, even where the runs could be paired.
      seeds: for scores that arrive in rounds, the seeds from one planned look to the next.
      max_seeds: the seeds at the last planned look.
      decimal: "." or ",", for a file in which 1,234 could be read in two ways.
      command: the command line to show in the report.

    Returns:
      The content of results.json, as from `run_study`.

    Raises:
      InputError: if the table is ambiguous, a score that was judged has changed, or the folder holds
        something else. No file is then changed.
    """
    baselines, guards = [baseline] if isinstance(baseline, str) else list(baseline), dict(guards or {})
    check_guards(guards)
    is_file = isinstance(table, str | os.PathLike)
    if (
        is_file
        and out is not None
        and Path(table).resolve() in (Path(out, name).resolve() for name in REPORT_FILES)
    ):
        raise InputError(f"the report would overwrite {table}; choose another --out")
    if (seeds is None) != (max_seeds is None):
        raise InputError("--seeds and --max-seeds go together: a look every N seeds, up to M")
    scores = read_scores(
        table, Columns(baselines, metric, list(guards), arm_column, seed_column, task_column, pool, decimal)
    )
    tasks = {task: {} if task is None else {scores.task_column: task} for _, task in sorted(scores.trials)}
    trials = {arm + describe(tasks[task]): own for (arm, task), own in scores.trials.items()}
    controls = list(controls.items() if isinstance(controls, Mapping) else controls)
    pairs = _comparisons(scores, baselines, controls, tasks)

    warnings = scores.warnings
    if direction is None and scores.metric == UNNAMED and metric is None:
        warnings.append("A higher score counts as better. Say so with --maximize, or else add --minimize.")
    if (direction := direction or direction_of(scores.metric)) is None:
        raise InputError(
            f"is a higher {scores.metric!r} better? Add --maximize or --minimize (in Python, direction=)"
        )
    size = (
        _read_margin(margin, scores)
        if margin is not None
        else DEFAULT_MARGIN
        if is_accuracy(scores.metric)
        else None
    )
    rule = StoppingRule(
        max(map(len, trials.values())) if seeds is None else seeds, max_seeds, size, direction
    )
    paired, planned = _pairing(
        trials, pairs, rule, scores.can_be_paired and not unpaired, in_rounds=seeds is not None
    )
    if paired and scores.paired_by_row and is_file:
        warnings.append(
            "Each row is taken for one seed. If the arms' runs have nothing in common, add --unpaired."
        )
    if not paired and not unpaired:
        why = "The arms do not have the same seeds" if scores.can_be_paired else "Nothing pairs the runs"
        warnings.append(
            f"{why}, so Welch's test is used. Any run that failed still needs its row, with no score."
        )
    protocol = Protocol(
        metric=scores.metric,
        direction=direction,
        margin=size,
        seeds=planned,
        looks=list(rule.looks),
        comparisons=pairs,
        tuning={},
        guards=guards,
        paired=paired,
        step_down=True,  # unless the folder began under the rule of format 2
        margin_is_default=margin is None,
    )
    fields = {
        "name": Path(table).stem if is_file else "scores",
        "description": "",
        "scored_by": "file",
        "config": {},
    }

    def judged_after(past: Past) -> Logbook:
        logbook = _logbook(past, protocol, trials, **fields, command=command, warnings=warnings)
        record = logbook.record
        record["complete"] = len(rule.looks) == 1 and seeds is None
        logbook.log_look(judged := judge(record))
        record["complete"] = all(each.finished for each in judged)
        return logbook

    if out is None:
        return analyse_record(".", judged_after(Past()).record)
    folder = as_path(out)
    if (past := read_past(folder, "file")).record:
        judged_after(past)  # refuses before the lock's file is made
    with sole_writer(folder):
        judged_after(read_past(folder, "file")).store(folder, final=True)
        return write_report(folder)


def _comparisons(
    scores: Scores, baselines: list[str], controls: list[tuple[str, str]], tasks: Json
) -> list[Pair]:
    """In order of name, so that the order of the table's rows is no part of the protocol."""
    arms = {arm for arm, _ in scores.trials}

    def known(name: str) -> str:
        if clean_name(name) not in arms:
            raise InputError(f"the table has no arm {name!r}. {suggestion(name, arms)}")
        return clean_name(name)

    if len(arms) * len(tasks) > MAX_ARMS:
        raise InputError(
            f"the table has {len(arms):,} arms on {len(tasks):,} tasks, and the limit is {MAX_ARMS:,} in all"
        )
    for arm, task in ((arm, task) for arm in sorted(arms) for task in tasks):
        if (arm, task) not in scores.trials:
            raise InputError(
                f"{arm!r} has no score on {task!r}, and an overall verdict needs every arm on every task"
            )
    references: Json = dict.fromkeys(sorted(map(known, baselines)), "baseline")
    owned = sorted({(known(name), known(owner)) for name, owner in controls})
    candidates = sorted(arms - references.keys() - {name for name, _ in owned})
    for name, owner in owned:
        if name in references or owner not in candidates:
            raise InputError(f"--control {name}={owner} must name a control, and then a candidate")
    faced = [
        (candidate, *reference)
        for candidate in candidates
        for reference in (
            *references.items(),
            *((name, "control") for name, owner in owned if owner == candidate),
        )
    ]
    if not faced:
        raise InputError("the table has no candidate to compare: every arm in it is a baseline")
    if len(faced) > MAX_COMPARISONS:
        raise InputError(f"that makes {len(faced):,} comparisons, and the limit is {MAX_COMPARISONS}")
    return with_overall(
        [
            (
                Pair(
                    candidate=ours + describe(task), reference=theirs + describe(task), kind=kind, task=None
                ),
                task,
            )
            for task in tasks.values()
            for ours, theirs, kind in faced
        ]
    )


def _pairing(
    trials: dict[str, list[TrialResult]],
    pairs: list[Pair],
    rule: StoppingRule,
    may_pair: bool,
    in_rounds: bool,
) -> tuple[bool, list[Seed]]:
    """Whether the runs are paired, and the protocol's seeds."""
    seeds = {arm: [trial["seed"] for trial in own] for arm, own in trials.items()}
    longest, last = max(seeds.values(), key=len), rule.looks[-1]
    if len(longest) > last:
        raise InputError(f"the table has {len(longest)} seeds, and only {last} were planned")
    if may_pair and not in_rounds:
        may_pair = all(seeds[ours] == seeds[theirs] for pair in pairs for ours, theirs in arms_in(pair))
    if not may_pair:
        return False, list(range(last))
    if not in_rounds:
        return True, longest
    present = sorted(
        {seed for own in seeds.values() for seed in own}, key=lambda seed: (isinstance(seed, str), seed)
    )
    first = present[0] if isinstance(present[0], int) else 0
    planned: list[Seed] = present if len(present) == last else list(range(first, first + last))
    for arm, own in sorted(seeds.items()):
        if strangers := set(own) - set(planned):
            raise InputError(
                f"seeds that are still to come must be known, so number them {list_numbers(planned)}; "
                f"the table has seed {strangers.pop()}"
            )
        if own != planned[: len(own)]:
            missing = list_numbers([seed for seed in planned[: len(own)] if seed not in own])
            raise InputError(
                f"{arm!r} is missing seed {missing}. Add the row, with no score if the run failed"
            )
    return True, planned


def _logbook(past: Past, protocol: Protocol, trials: dict[str, list[TrialResult]], **fields: Json) -> Logbook:
    """With the table's arms. A score that was judged here before must be the same, and is the one used."""
    earlier: StudyRecord | Json = deepcopy(past.record) or {}
    judged, registrations = earlier.get("judged", {}), earlier.get("registrations", [])
    protocol = protocol | {"step_down": past.first_protocol["step_down"] if past.first_protocol else True}
    was_planned = any(not differences_between(each["protocol"], protocol) for each in registrations)
    for metric in (protocol["metric"], *protocol["guards"]):
        by_arm = judged.setdefault(
            next((each for each in judged if each.casefold() == metric.casefold()), metric), {}
        )
        for arm, own in trials.items():
            known = by_arm.setdefault(arm, {})
            for trial in own:
                now = trial["metrics"][metric]
                before = trial["metrics"][metric] = known.setdefault(str(trial["seed"]), now)
                if before != now and (
                    before is None or now is None or abs(before - now) > _SAME_SCORE * abs(before)
                ):
                    raise InputError(
                        f"seed {trial['seed']} of {arm!r} was judged with the score {before}, and now has "
                        f"{now}. Restore it, or judge other scores into another --out"
                    )
            if was_planned and len(own) < len(known) <= protocol["looks"][-1]:
                missing = min(known.keys() - {str(trial["seed"]) for trial in own})
                raise InputError(f"seed {missing} of {arm!r} was judged before, and is now missing")

    logbook = Logbook(
        Past(earlier or None, past.binds), protocol, before_scores=False, judged=judged, **fields
    )
    places: dict[str, tuple[Json, str | None]] = {}
    for pair in protocol["comparisons"]:
        for ours, theirs in arms_in(pair):
            places.setdefault(theirs, (pair["kind"], ours if pair["kind"] == "control" else None))
            places.setdefault(ours, ("candidate", theirs))
    logbook.note_arms(
        [
            ArmRecord(
                name=name,
                role=role,
                against=against,
                run=None,
                trials=[],
                chosen={},
                rivals=[],
                seeds_run=len(trials[name]),
                scores=trials[name],
                setup=FROM_A_TABLE,
            )
            for name, (role, against) in places.items()
        ]
    )
    return logbook


def _read_margin(typed: float | str, scores: Scores) -> float:
    """Catches a margin that is in other units than the scores, and adds any warning to theirs."""
    text = str(typed).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        raise InputError(f"--margin takes a number, such as 0.005; got {typed!r}") from None
    points = f"{100 * number:g}"
    if text.endswith("%"):
        if not scores.in_percent:
            raise InputError(
                f"--margin {text} has a % sign, and the scores have none. Give it in the scores' own units: "
                "half a point is 0.005 beside a score of 0.931, and 0.5 beside a score of 93.1"
            )
        return float(Decimal(str(number)) / 100)  # in floats, 0.7 / 100 is not 0.007
    values = [
        score
        for own in scores.trials.values()
        for each in own
        if (score := each["metrics"][scores.metric]) is not None
    ]
    if scores.in_percent and number >= _LIKELY_POINTS:
        raise InputError(
            f"the scores are percentages, so --margin {number:g} could mean {number:g} points or {points} "
            f"points. Write --margin {number:g}% for the first, or --margin {points}% for the second"
        )
    if scores.in_percent:
        scores.warnings.append(
            f"The table's percentages are read as fractions, so the margin of {number:g} is {points} points. "
            f"Write --margin {points}% to say so."
        )
    elif (
        values
        and 0 <= min(values) <= max(values) <= 1
        and _LIKELY_POINTS <= number > max(values) - min(values)
    ):
        scores.warnings.append(
            f"The margin of {number:g} is wider than the whole range of the scores. If they are shares, it "
            f"is {points} points, and {number:g} points would be --margin {number / 100:g}."
        )
    return number
