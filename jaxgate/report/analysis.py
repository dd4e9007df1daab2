"""From a study's record to its results."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import cast

import numpy as np
from etils import epath

from jaxgate._io.storage import RESULTS_FORMAT, Location, as_path
from jaxgate.errors import InputError
from jaxgate.report import details, wording
from jaxgate.report.metrics import Units
from jaxgate.report.record import ArmRecord, StudyRecord, arms_in, migrated
from jaxgate.report.results import ArmResult, ComparisonResult, GuardResult, LookResult, StudyResults
from jaxgate.report.verdicts import Judged, are_shares, judge, margin_of, scores_of
from jaxgate.stats import mean_interval

_GUARD_WORDS = {"better": "holds", "worse": "broken", "inconclusive": "inconclusive"}


def analyse_record(folder: Location, record: StudyRecord) -> StudyResults:
    """Works out a study's results, and writes nothing.

    Args:
      folder: the study's folder, which holds any predictions that the record names.
      record: the study so far. It need not have been stored.

    Returns:
      What results.json would hold.

    Raises:
      InputError: if no arm has finished, or a seed that the record counts has no result.
    """
    root = as_path(folder)
    record = migrated(root, record)
    if not record["arms"]:
        raise InputError(f"no arm of {root} has finished yet; repeat the study's command")
    protocol, registrations = record["protocol"], record["registrations"]
    changes = wording.differences_between(registrations[0]["protocol"], protocol) if registrations else []
    changes += record.get("doubts", [])
    first_looks = registrations[0]["looks"] if changes and registrations else []
    target = record["target_accuracy"]
    target = details.default_target(record["arms"]) if target is None else target
    arms = {arm["name"]: _arm_result(arm, protocol["metric"], target) for arm in record["arms"]}
    recorded = {arm["name"]: arm for arm in record["arms"]}

    results = StudyResults(
        format=RESULTS_FORMAT,
        name=record["name"],
        description=record["description"],
        scored_by=record["scored_by"],
        seeds=record["seeds"],
        margin=margin_of(record),
        shares=are_shares(record),
        target_accuracy=target,
        tuning_seeds=record["tuning_seeds"],
        command=record["command"],
        config=record["config"],
        complete=record["complete"],
        protocol=protocol,
        registrations=registrations,
        exploratory=bool(changes),
        protocol_changes=changes,
        first_verdicts=first_looks[-1]["verdicts"] if first_looks else [],
        arms=list(arms.values()),
        comparisons=[_comparison(root, record, recorded, each) for each in judge(record)],
        warnings=list(dict.fromkeys(_warnings(record, list(arms.values())))),
    )
    units = Units.of(results)
    for row in results["comparisons"]:
        row["sentence"] = wording.verdict_sentence(results, row, units, arms)
    return results


def _arm_result(arm: ArmRecord, metric: str, target: float | None) -> ArmResult:
    scores, seeds = scores_of(arm, metric), []
    for trial, score, failed in zip(arm["scores"], scores.tolist(), np.isnan(scores).tolist(), strict=True):
        seed = {
            "seed": trial["seed"],
            "status": "diverged" if failed else "finished",
            **trial.get("details", {}),
        }
        seed |= {"score": None if failed else score, "replaced": failed, "metrics": trial["metrics"]}
        seeds.append(seed | {"error": trial["error"]} if "error" in trial else seed)
    finished = scores[~np.isnan(scores)].clip(-1e150, 1e150)  # a larger one has no square
    mean, spread, _ = mean_interval(finished) if finished.size else (None, None, None)
    result = {key: value for key, value in arm.items() if key != "scores"}
    result |= {"seeds": seeds, "mean": mean, "spread": spread}
    result["diverged"] = [seed["seed"] for seed in seeds if seed["replaced"]]
    result |= details.summarise_cost(arm, target)
    return cast(ArmResult, result | {name: details.summarise_curves(arm, name) for name in details.CURVES})


def _correlation(scores: list[np.ndarray]) -> float | None:
    if len(scores[0]) < 3 or len(scores[0]) != len(scores[1]) or not (np.abs(scores) < 1e150).all():
        return None
    return float(np.corrcoef(scores)[0, 1]) if all(mean_interval(each)[1] for each in scores) else None


def _comparison(
    folder: epath.Path, record: StudyRecord, arms: dict[str, ArmRecord], judged: Judged
) -> ComparisonResult:
    protocol, outcome, plain = record["protocol"], judged.outcome, judged.outcome.comparison
    correlation, over_images, classes = None, None, []
    names, *other_tasks = arms_in(judged.pair)
    if not other_tasks and protocol["paired"] and all(name in arms for name in names):
        ours, theirs = (arms[name] for name in names)
        correlation = _correlation(
            [scores_of(arm, protocol["metric"])[: outcome.seeds] for arm in (ours, theirs)]
        )
        over_images = details.interval_over_examples(folder, ours, theirs, protocol["metric"], outcome)
        classes = details.compare_classes(folder, ours, theirs, outcome.seeds)
    guards = []
    for metric, each in judged.guards.items():
        size = {key: getattr(each, key) for key in ("seeds", "mean", "low", "high", "finished")}
        limit, word = protocol["guards"][metric], _GUARD_WORDS[each.word]
        guard = cast(GuardResult, {"metric": metric, "limit": limit, "verdict": word, **size})
        guards.append(guard | {"sentence": wording.guard_sentence(judged.pair, guard)})

    size_of_a_new_study = f"at {outcome.seeds_needed} or more" if outcome.seeds_needed else "beforehand"
    advice = f"Run a new study on fresh seeds, with max_seeds planned {size_of_a_new_study}."
    return ComparisonResult(
        **judged.logged(),
        level=outcome.level,
        spread=plain.spread if plain else None,
        wins=outcome.wins,
        losses=outcome.losses,
        p_value=plain.p_value if plain and outcome.low is not None else None,
        p_holm=outcome.p_holm,
        equivalence_p_holm=outcome.equivalence_p_holm,
        within_margin=outcome.within_margin,
        stopped_early=outcome.settled and len(outcome.intervals) < len(protocol["looks"]),
        finished=outcome.finished,
        intervals=[cast(LookResult, asdict(look)) for look in outcome.intervals],
        correlation=correlation,
        images_low=over_images and over_images[0],
        images_high=over_images and over_images[1],
        classes=classes,
        guards=guards,
        seeds_needed=outcome.seeds_needed,
        note=outcome.note,
        sentence="",
        advice=""
        if outcome.settled
        else advice
        if outcome.finished
        else "Let the study finish as it was planned.",
    )


def _warnings(record: StudyRecord, arms: list[ArmResult]) -> Iterator[str]:
    if not record["complete"]:
        yield "The study is unfinished: it has scores to come."
    yield from record["warnings"]
    for arm in arms:
        if arm["diverged"]:
            yield (
                f"{arm['name']}: {len(arm['diverged'])} of its {wording.counted(len(arm['seeds']), 'run')} "
                f"failed or diverged (seeds {wording.list_numbers(arm['diverged'])}). Its mean is over "
                "those that finished."
            )
        yield from (f"{arm['name']}: {warning}" for warning in arm["setup"].get("warnings", ()))
        for edge in wording.open_edges(arm):
            yield f"{arm['name']}: {edge}. Try values past it, or for a grid raise tuning.widen."
    used: dict[str, set[str]] = {}
    for environment in (each for arm in arms for each in arm["setup"].get("environments", ())):
        for name, version in {**environment["versions"], "device": environment.get("device", "")}.items():
            used.setdefault(name, set()).add(version)
    if mixed := [f"{name} {wording.series(sorted(each))}" for name, each in used.items() if len(each) > 1]:
        yield f"The trials did not all run alike: they used {'; '.join(mixed)}."


def unmet(results: StudyResults, requirement: str) -> list[str]:
    """Why "better" or "no-worse" is not shown for every candidate against its baselines, with every guard."""
    rows = [row for row in results["comparisons"] if row["kind"] == "baseline"]
    reasons, margin = [] if rows else ["There is no candidate."], results["margin"]
    if results["exploratory"]:  # or a margin that was widened afterwards would open the gate
        reasons.append("The result is exploratory.")
    for row in rows:
        worst = row["low"] if results["protocol"]["direction"] == "maximize" else row["high"] and -row["high"]
        no_worse = row["verdict"] != "worse" and margin and worst is not None and worst > -margin
        if (
            row["task"] is None
            and row["verdict"] != "better"
            and not (requirement == "no-worse" and no_worse)
        ):
            reasons.append(row["sentence"])
        reasons += [guard["sentence"] for guard in row["guards"] if guard["verdict"] != "holds"]
    return reasons
