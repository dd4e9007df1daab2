"""The sentences of a report: verdicts, notes and changes of protocol. They are plain text, in every form."""

from collections.abc import Iterable, Sequence

from jaxgate.report.metrics import Units
from jaxgate.report.record import Pair, Protocol, Seed, TuningTrial, arms_in
from jaxgate.report.results import ArmResult, ClassResult, ComparisonResult, GuardResult, StudyResults
from jaxgate.stats.stopping import Direction

MOST_CLASSES_SHOWN = 10
_MOST_LISTED = 8


def counted(number: int, noun: str) -> str:
    """Such as "1 seed" or "5 seeds"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def series(phrases: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    *others, last = phrases
    return f"{', '.join(others)} and {last}" if others else last


def list_numbers(numbers: Sequence[Seed]) -> str:
    """Seeds or looks, briefly.

    >>> list_numbers([0, 1, 2, 3]), list_numbers([6, 12, 18])
    ('0 to 3', '6, 12, 18')
    """
    first = numbers[0] if len(numbers) > 2 else None
    if isinstance(first, int) and list(numbers) == list(range(first, first + len(numbers))):
        return f"{first} to {numbers[-1]}"
    if len(numbers) > _MOST_LISTED:
        return (
            f"{', '.join(map(str, numbers[: _MOST_LISTED - 1]))}, ..., {numbers[-1]} ({len(numbers)} in all)"
        )
    return ", ".join(map(str, numbers))


def name_pair(pair: Pair) -> str:
    """Such as "iebn against bn (baseline)"."""
    return f"{pair['candidate']} against {pair['reference']} ({pair['kind']}){on_task(pair)}"


def on_task(pair: Pair) -> str:
    """Such as " on svhn", or " over 3 tasks", or "" in a study with no tasks."""
    if pair["task"] is not None:
        return f" on {pair['task']}"
    return f" over {counted(len(pair['arms']), 'task')}" if "arms" in pair else ""


def better_way(direction: Direction) -> str:
    """Which way is better."""
    return "higher" if direction == "maximize" else "lower"


def differences_between(first: Protocol, now: Protocol) -> list[str]:
    """A phrase for each difference between two protocols. The order of the comparisons is none."""
    changes = []
    for key in ("metric", "direction", "margin", "guards", "paired"):
        if first[key] != now[key]:
            changes.append(f"{key} was {first[key]}, and is now {now[key]}")
    if first["seeds"] != now["seeds"]:
        changes.append(f"seeds were {list_numbers(first['seeds'])}, and are now {list_numbers(now['seeds'])}")
    if first["looks"] != now["looks"]:
        changes.append(
            f"looks were at {list_numbers(first['looks'])} seeds, and are now at {list_numbers(now['looks'])}"
        )
    before, after = (dict.fromkeys(map(name_pair, each["comparisons"])) for each in (first, now))
    for verb, these, others in (("added", after, before), ("dropped", before, after)):
        if names := [name for name in these if name not in others]:
            changes.append(f"comparisons {verb}: {', '.join(names)}")
    if first["tuning"] != now["tuning"]:
        changes.append("the tuning changed")
    return changes


def winning_edges(trials: Sequence[TuningTrial], best: TuningTrial) -> list[tuple[str, int]]:
    """Each key whose best value is the lowest (-1) or highest (1) that was tried, with no tie."""
    edges = []
    for key, chosen in best["values"].items():
        tried = [trial["values"][key] for trial in trials]
        if best["score"] is None or not all(type(value) in (int, float) for value in tried):
            continue
        ties = {trial["values"][key] for trial in trials if trial["score"] == best["score"]}
        if len(set(tried)) > 1 and len(ties) == 1:
            edges += [(key, -1)] if chosen == min(tried) != 0 else [(key, 1)] if chosen == max(tried) else []
    return edges


def open_edges(arm: ArmResult) -> list[str]:
    """A phrase for each tuned key that may have a better value beyond those that the arm tried."""
    return [
        f"its best {key}, {arm['chosen'][key]}, lies at the edge of its grid"
        for best in arm["trials"]
        if best["values"] == arm["chosen"]
        for key, _ in winning_edges(arm["trials"], best)
    ]


def holds_tuning_fixed(results: StudyResults) -> bool:
    """Whether the arms were tuned with no race, so that nothing covers the luck of it."""
    return any(arm["trials"] for arm in results["arms"]) and not results["protocol"]["tuning"].get("race")


def verdict_sentence(
    results: StudyResults, row: ComparisonResult, units: Units, arms: dict[str, ArmResult]
) -> str:
    """A comparison's verdict, with all that must be said in the same breath."""
    word, margin = row["verdict"], units.margin(results["margin"])
    subject, other = row["candidate"], f"{row['reference']} (its {row['kind']}){on_task(row)}"
    ours, theirs = (
        [arms[name] for name in names if name in arms] for names in zip(*arms_in(row), strict=True)
    )
    failed = [
        sum(seed["replaced"] for arm in side for seed in arm["seeds"][: row["seeds"]])
        for side in (ours, theirs)
    ]
    if word == "equivalent":
        text = f"{subject} is equivalent to {other}: its {units.name} is neither higher nor lower by {margin}"
    elif word == "inconclusive":
        outlook = "no practical number of seeds would settle it"
        if row["seeds_needed"]:
            outlook = f"a new study of about {row['seeds_needed']} fresh seeds has an 80% chance to settle it"
        elif any(arm["rivals"] for arm in (*ours, *theirs)):
            outlook = "the seeds cannot tell, given the settings that tuning left in doubt"
        text = f"{subject} against {other} is inconclusive: {row['note'] or outlook}"
    else:
        way = "higher" if (word == "better") == (results["protocol"]["direction"] == "maximize") else "lower"
        text = f"{subject} is {word} than {other}: its {units.name} is {way}"
        if row["low"] is None:
            text += f"{' or the other run failed' if word == 'better' else ' or its run failed'}" * any(
                failed
            )
            count = row["wins"] if word == "better" else row["losses"]
            text += f" in {count} of the {row['wins'] + row['losses']} seeds that differ"
        text += f", though by less than the margin of {margin}" * row["within_margin"]
        for arm in theirs if word == "better" else ours:
            text += "".join(f", but {arm['name']} may be under-tuned, as {edge}" for edge in open_edges(arm))
    sentences = [text]
    if any(failed):
        sentences.append(
            f"{counted(failed[0], 'run')} of {subject} failed, and {failed[1]} of {row['reference']}"
        )
    if row["task"] is None and "arms" in row:
        own = [
            each["verdict"]
            for each in results["comparisons"]
            if each["task"] is not None and all(each[key] == row[key] for key in ("candidate", "reference"))
        ]
        sentences.append(
            f"It is shown to win {counted(own.count('better'), 'task')}, and to lose {own.count('worse')}"
        )
    if holds_tuning_fixed(results):
        sentences.append("This holds the tuned values fixed, and does not cover the luck of tuning")
    if results["exploratory"]:
        sentences.append("This is exploratory")
    return " ".join(f"{sentence}." for sentence in sentences)


def size_sentence(row: ComparisonResult, units: Units) -> str:
    """Such as "After 5 seeds, the interval puts its accuracy 0.42 to 3.53 points lower.", or ""."""
    low, high, unit = row["low"], row["high"], " points" if units.percent else ""
    if low is None or high is None:
        return ""
    first, second = (units.end(abs(end), sign="") for end in (low, high))
    if low > 0:
        size = f"{first} to {second}{unit} higher"
    elif high < 0:
        size = f"{second} to {first}{unit} lower"
    else:
        size = f"between {first}{unit} lower and {second}{unit} higher"
    return f"After {row['seeds']} seeds, the interval puts its {units.name} {size}."


def guard_sentence(pair: Pair, guard: GuardResult) -> str:
    """Such as "Guard holds: new's latency is at most 2 higher than old's (+0.4, from +0.1 to +0.7)."."""
    claim = {"holds": "is at most", "broken": "is more than", "inconclusive": "is not shown to be at most"}
    size = "" if guard["mean"] is None else f"{guard['mean']:+.4g}"
    size += "" if guard["low"] is None else f", from {guard['low']:+.4g} to {guard['high']:+.4g}"
    return (
        f"Guard {guard['verdict']}: the {guard['metric']} of {pair['candidate']} {claim[guard['verdict']]} "
        f"{abs(guard['limit']):g} {'higher' if guard['limit'] > 0 else 'lower'} than that of "
        f"{pair['reference']}{on_task(pair)}{f' ({size})' if size else ''}."
    )


def differing_classes(row: ComparisonResult) -> list[ClassResult]:
    """The classes on which a comparison's arms are shown to differ, with the largest difference first."""
    return sorted(
        (entry for entry in row["classes"] if entry["differs"]), key=lambda entry: -abs(entry["mean"])
    )


def classes_sentence(row: ComparisonResult) -> str:
    """Names the classes on which a comparison's arms differ."""
    arms, differing = f"{row['candidate']} and {row['reference']}{on_task(row)}", differing_classes(row)
    if not differing:
        largest = max(row["classes"], key=lambda entry: abs(entry["mean"]))
        return (
            f"{arms} are not shown to differ on any one class, after {counted(largest['seeds'], 'seed')}. "
            f"The largest gap is {100 * largest['mean']:+z.2f} points, on the class {largest['name']!r}."
        )
    names = [entry["name"] for entry in differing[:MOST_CLASSES_SHOWN]]
    names += [f"and {len(differing) - len(names)} more"] * (len(differing) > len(names))
    return f"{arms} differ on {len(differing)} of the {len(row['classes'])} classes: {', '.join(names)}."


def coverage(results: StudyResults) -> str:
    """What the intervals cover."""
    if not any(arm["trials"] for arm in results["arms"]):
        return "The intervals cover the variation between seeds, with these settings and on this test data."
    if holds_tuning_fixed(results):
        return (
            "The intervals cover the variation between seeds, on this test data. They hold the tuned values "
            "fixed, so they do not cover the luck of tuning."
        )
    return (
        "The intervals are for the difference between the arms at their best settings, among those tried. "
        "They cover the variation between seeds and the luck of tuning, on this test data. Each end allows "
        "for the settings that tuning could not rule out, so the mean need not lie midway. The winning "
        "arm's chosen setting must beat all such settings of the other arm."
    )


def exploratory_notice(results: StudyResults) -> str:
    """The mark that every form of an exploratory result carries, or ""."""
    return results["exploratory"] * (
        "This result is exploratory: the protocol changed after it was recorded, so the 5% error rate "
        f"does not hold. What changed: {'; '.join(results['protocol_changes'])}."
    )


def advice(results: StudyResults) -> list[str]:
    """For the author, under the table of comparisons: on early stops, and on inconclusive results."""
    rows, notes = results["comparisons"], []
    if any(row["stopped_early"] for row in rows):
        notes.append("A mean at an early stop is biased away from zero, so quote the interval.")
    if any(row["finished"] and row["verdict"] == "inconclusive" for row in rows):
        notes.append(
            "To settle an inconclusive comparison, run a new study on fresh seeds, with max_seeds planned "
            "beforehand. Extending this study would raise its error rate above 5%."
        )
        notes += ["There is no margin, so nothing can be equivalent."] * (results["margin"] is None)
    return notes
