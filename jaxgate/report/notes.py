"""What a reader must know before trusting a study's numbers: its warnings, and the notes on its tables."""

from collections.abc import Iterator

from jaxgate.report.protocol import list_numbers
from jaxgate.report.scores import ArmScores
from jaxgate.report.shapes import StudyResults
from jaxgate.runs.studies import ArmRecord, Direction, StudyRecord


def _unfinished(record: StudyRecord) -> Iterator[str]:
    if record["complete"]:
        return
    if len(record["protocol"]["looks"]) == 1:
        yield "The study is unfinished: more arms will change the corrected p-values."
    else:
        yield "The study is unfinished: it has looks to come."


def _stand_ins(arm: ArmScores, metric: str) -> Iterator[str]:
    name = arm.record["name"]
    diverged = [seed.summary["seed"] for seed in arm.trained if seed.summary["status"] == "diverged"]
    if diverged:
        stand_in = "the worst one seen" if metric == "loss" else "chance"
        yield f"{name}: seeds {diverged} diverged. Their test score counts as {stand_in}."
    not_finite = [seed for seed, score in zip(arm.seeds, arm.scores, strict=True) if score is None]
    if others := [seed for seed in not_finite if seed not in diverged]:
        yield f"{name}: the {metric} of seeds {others} is not finite. It counts as the worst one seen."


def _code_changes(arm: ArmScores) -> Iterator[str]:
    if arm.run is None:
        return
    for change in arm.run.description.get("code_changes", []):
        earlier = list_numbers(change["seeds_before"]) or "none"
        yield (
            f"{arm.record['name']}: its code changed on {change['date']} ({', '.join(change['changed'])}). "
            f"Seeds begun under the earlier code: {earlier}."
        )


def _wins_at_an_edge(arm: ArmRecord, key: str, direction: Direction) -> bool:
    """Whether the chosen value is the grid's lowest or highest, and no value between them did as well."""
    trials = [trial for trial in arm["trials"] if key in trial["values"]]
    tried = [trial["values"][key] for trial in trials]
    if not all(type(value) in (int, float) for value in tried) or len(set(tried)) < 2:
        return False
    edges = (min(tried), max(tried))
    scores = [trial["score"] for trial in trials if trial["score"] is not None]
    if arm["chosen"][key] not in edges or not scores:
        return False
    best = max(scores) if direction == "maximize" else min(scores)
    inner_scores = [trial["score"] for trial in trials if trial["values"][key] not in edges]
    return best not in inner_scores


def _grid_edges(arm: ArmRecord, direction: Direction) -> Iterator[str]:
    for key, chosen in arm["chosen"].items():
        if _wins_at_an_edge(arm, key, direction):
            yield (
                f"{arm['name']}: the best {key}, {chosen}, lies at the edge of its grid. "
                "Widen the grid, or raise tuning.widen so that it grows by itself."
            )


def find_warnings(record: StudyRecord, arms: list[ArmScores]) -> list[str]:
    """Gathers the study's warnings.

    Args:
      record: the study's record, whose own warnings are repeated.
      arms: its arms.

    Returns:
      One sentence or two for each.
    """
    protocol = record["protocol"]
    warnings = [*_unfinished(record), *record["warnings"]]
    for arm in arms:
        warnings += _stand_ins(arm, protocol["metric"])
        warnings += _code_changes(arm)
        warnings += _grid_edges(arm.record, protocol["direction"])
    return warnings


def exploratory_notice(results: StudyResults) -> str:
    """The mark that every form of an exploratory result carries.

    Args:
      results: the study's results.

    Returns:
      A short paragraph that names what changed, or "" if nothing did.
    """
    if not results["exploratory"]:
        return ""
    return (
        "This result is exploratory: the protocol changed after it was recorded, so the 5% error rate "
        f"does not hold. What changed: {'; '.join(results['protocol_changes'])}."
    )


def comparison_notes(results: StudyResults) -> list[str]:
    """The notes that go under the table of comparisons.

    Args:
      results: the study's results.

    Returns:
      Those that apply: on early stops, and on what to do about an inconclusive result.
    """
    comparisons = results["comparisons"]
    notes = []
    if any(row["stopped_early"] for row in comparisons):
        notes.append("A mean at an early stop is biased away from zero, so quote the interval.")
    if any(row["finished"] and row["verdict"] == "inconclusive" for row in comparisons):
        notes.append(
            "To settle an inconclusive comparison, run a new study on fresh seeds, with max_seeds planned "
            "beforehand. Extending this study would raise its error rate above 5%."
        )
    return notes
