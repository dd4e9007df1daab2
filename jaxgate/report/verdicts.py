"""Judges a record by its protocol. A running study, its report and `judge` all come through here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxgate._io.storage import Location, as_path
from jaxgate.errors import InputError
from jaxgate.report.record import ArmRecord, LoggedVerdict, Pair, StudyRecord, arms_in, migrated
from jaxgate.stats import Outcome, Rival, StoppingRule


@dataclass(frozen=True)
class Judged:
    """One comparison. A guard's outcome is "better" if it holds, and "worse" if it is broken."""

    pair: Pair
    outcome: Outcome
    guards: dict[str, Outcome]

    @property
    def finished(self) -> bool:
        """Whether it asks for no more seeds."""
        return all(outcome.finished for outcome in (self.outcome, *self.guards.values()))

    def logged(self) -> LoggedVerdict:
        """Its line in the log of looks."""
        word, seeds, mean, low, high = (
            getattr(self.outcome, key) for key in ("word", "seeds", "mean", "low", "high")
        )
        return LoggedVerdict(**self.pair, verdict=word, seeds=seeds, mean=mean, low=low, high=high)


def rival_name(arm: str, index: int) -> str:
    """The name under which an outcome waits for a rival. No arm can have it."""
    return f"{arm}\0{index}"


def scores_of(arm: ArmRecord, metric: str) -> np.ndarray:
    """One score for each seed that the arm has run, with NaN where it failed."""
    if len(arm["scores"]) != arm["seeds_run"]:
        raise InputError(f"the record lacks a seed of {arm['name']!r}; repeat the study's command to mend it")
    scores = np.array([trial["metrics"].get(metric) for trial in arm["scores"]], float)
    return np.where(np.isfinite(scores), scores, np.nan)


def _scores_by_arm(record: StudyRecord, metric: str) -> dict[str, np.ndarray]:
    compared = (name for pair in record["protocol"]["comparisons"] for arms in arms_in(pair) for name in arms)
    return dict.fromkeys(compared, np.zeros(0)) | {
        arm["name"]: scores_of(arm, metric) for arm in record["arms"]
    }


def are_shares(record: StudyRecord) -> bool:
    """Whether every score lies between 0 and 1."""
    scores = (scores_of(arm, record["protocol"]["metric"]) for arm in record["arms"])
    return not any(((each < 0) | (each > 1)).any() for each in scores)


def margin_of(record: StudyRecord) -> float | None:
    """The margin in force."""
    protocol = record["protocol"]
    return None if protocol.get("margin_is_default") and not are_shares(record) else protocol["margin"]


def _judge_guards(record: StudyRecord, rule: StoppingRule) -> Iterator[tuple[int, str, Outcome]]:
    """A guard is a comparison in which the candidate gets the limit as a head start. All are one family."""
    protocol = record["protocol"]
    scores: dict[str, np.ndarray] = {}
    entries: dict[tuple[int, str], tuple[str, str]] = {}
    for metric, limit in protocol["guards"].items():
        plain, sign = _scores_by_arm(record, metric), -np.sign(limit)
        for index, pair in enumerate(protocol["comparisons"]):
            (ours, theirs), *other_tasks = arms_in(pair)
            if pair["kind"] == "baseline" and not other_tasks:  # a guard must hold on each task
                names = entries[index, metric] = f"{metric}\0ours\0{ours}", f"{metric}\0theirs\0{theirs}"
                scores[names[0]], scores[names[1]] = sign * (plain[ours] - limit), sign * plain[theirs]
    rule = StoppingRule.from_looks(rule.looks, None, paired=rule.paired, uneven=rule.uneven)
    for (index, metric), outcome in zip(entries, rule.judge(scores, entries.values()), strict=True):
        limit = protocol["guards"][metric]
        mean, low, high = (
            None if gain is None else limit + (gain if limit < 0 else -gain)
            for gain in (outcome.mean, outcome.low, outcome.high)
        )
        low, high = (low, high) if limit < 0 else (high, low)
        yield index, metric, replace(outcome, mean=mean, low=low, high=high)


def judge(record: StudyRecord) -> list[Judged]:
    """Replays the protocol's looks. The overall comparisons are one family, and those of tasks another."""
    protocol, pairs = record["protocol"], record["protocol"]["comparisons"]
    rule = StoppingRule.from_looks(
        protocol["looks"],
        margin_of(record),
        protocol["direction"],
        paired=protocol["paired"],
        uneven=record["complete"],
        step_down=protocol["step_down"],
    )
    scores = _scores_by_arm(record, protocol["metric"])
    rivals: dict[str, list[Rival]] = {}
    for arm in record["arms"]:
        for index, rival in enumerate(arm["rivals"]):
            name = rival_name(arm["name"], index)
            scores[name] = np.array(rival["scores"], float)
            rivals.setdefault(arm["name"], []).append(Rival(name, rival["doubt"]))
    judged: dict[int, Judged] = {}
    for of_tasks in (False, True):
        if family := [index for index, pair in enumerate(pairs) if (pair["task"] is not None) == of_tasks]:
            outcomes = rule.judge(scores, [arms_in(pairs[index]) for index in family], rivals)
            judged |= {
                index: Judged(pairs[index], each, {}) for index, each in zip(family, outcomes, strict=True)
            }
    for index, metric, outcome in _judge_guards(record, rule):
        judged[index].guards[metric] = outcome
    return [judged[index] for index in range(len(pairs))]


def judge_record(folder: Location, record: StudyRecord) -> list[LoggedVerdict]:
    """The verdicts that the report would give, and no more. It is quick, and writes nothing.

    Args:
      folder: the study's folder.
      record: the study so far. It need not have been stored.

    Returns:
      A verdict for each of the protocol's comparisons, in its order. All but "inconclusive" are settled.
      A comparison with an arm that the record lacks is inconclusive, with 0 seeds.

    Raises:
      InputError: if a seed that the record counts has no result.
    """
    return [each.logged() for each in judge(migrated(as_path(folder), record))]
