"""A study's results as tables of text. The writers in `markup` can be imported from here too."""

from collections.abc import Sequence

from jaxgate.report.markup import Table
from jaxgate.report.markup import to_csv as to_csv
from jaxgate.report.markup import to_latex as to_latex
from jaxgate.report.markup import to_markdown as to_markdown
from jaxgate.report.protocol import list_numbers, name_pair
from jaxgate.report.shapes import ComparisonResult, SeedResult, StudyResults
from jaxgate.report.units import Units
from jaxgate.runs.studies import LoggedVerdict, Pair

Results = StudyResults

_MOST_SEEDS_SHOWN = 30


def _number(value: float | None, spec: str, scale: float = 1) -> str:
    return "-" if value is None else format(scale * value, "z" + spec)


def _pair_cells(pair: Pair) -> list[str]:
    return [pair["candidate"], f"{pair['reference']} ({pair['kind']})"]


def _mean_title(units: Units) -> str:
    return "points" if units.percent else "difference"


def _seed_cell(seed: SeedResult, units: Units, trained: bool) -> str:
    if seed["replaced"]:
        return "diverged" if trained and seed["status"] == "diverged" else "not-finite"
    return _number(seed["score"], ".1f", 100) if units.percent else units.score(seed["score"])


def arms(results: StudyResults) -> Table:
    """Each arm's scores.

    Args:
      results: the study's results.

    Returns:
      A row for each arm, with its first 30 seeds.
    """
    units = Units.of(results)
    trained = results["scored_by"] == "trainer"
    header = ["arm", "role", "mean %" if units.percent else "mean", "sd", "each seed"]
    if results["scored_by"] != "file":
        header.append("tuned")

    rows: list[Sequence[str]] = []
    for arm in results["arms"]:
        seeds = [_seed_cell(seed, units, trained) for seed in arm["seeds"][:_MOST_SEEDS_SHOWN]]
        if len(arm["seeds"]) > len(seeds):
            seeds.append(f"and {len(arm['seeds']) - len(seeds)} more")
        tuned = ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in arm["chosen"].items())
        row = [arm["name"], arm["role"], units.score(arm["mean"]), units.score(arm["spread"])]
        row += [" ".join(seeds), tuned or "-"]
        rows.append(row[: len(header)])
    return Table(f"Test {units.name}" if trained else f"Scores: {units.name}", header, rows)


def _verdict_cell(row: ComparisonResult) -> str:
    verdict = row["verdict"]
    if row["note"]:
        return f"{verdict}: {row['note']}"
    if row["seeds_needed"]:
        return f"{verdict}: a new study needs about {row['seeds_needed']} fresh seeds"
    if row["within_margin"] and verdict in ("better", "worse"):
        return f"{verdict}, but within the margin"
    return verdict


def comparisons(results: StudyResults) -> Table:
    """Each comparison's difference and verdict.

    Args:
      results: the study's results.

    Returns:
      A row for each comparison. Where the study may stop early, the interval comes before the mean.
    """
    units = Units.of(results)
    sequential = len(results["protocol"]["looks"]) > 1
    if sequential:
        measures = ["interval", _mean_title(units), "seeds", "wins"]
    else:
        measures = [_mean_title(units), "95% interval", "wins", "Holm p"]

    rows: list[Sequence[str]] = []
    for row in results["comparisons"]:
        mean = units.difference(row["mean"])
        interval = units.interval(row["low"], row["high"])
        wins = f"{row['wins']}/{row['seeds']}"
        if sequential:
            cells = [interval, mean, str(row["seeds"]), wins]
        else:
            cells = [mean, interval, wins, _number(row["p_holm"], ".2g")]
        rows.append([*_pair_cells(row), *cells, _number(row["correlation"], ".2f"), _verdict_cell(row)])
    return Table("Paired differences", ["candidate", "against", *measures, "corr.", "verdict"], rows)


def images(results: StudyResults) -> Table:
    """The intervals that also cover the choice of test images.

    Args:
      results: the study's results.

    Returns:
      A row for each comparison whose predictions were kept.
    """
    units = Units.of(results)
    rows: list[Sequence[str]] = []
    for row in results["comparisons"]:
        if row["images_low"] is not None:
            over_seeds = units.interval(row["low"], row["high"])
            over_both = units.interval(row["images_low"], row["images_high"])
            rows.append([*_pair_cells(row), over_seeds, over_both])
    header = ("candidate", "against", "over seeds", "over seeds and test images")
    return Table("Intervals with the test images as a sample", header, rows)


def _logged_cells(verdict: LoggedVerdict, units: Units) -> list[str]:
    interval = units.interval(verdict["low"], verdict["high"])
    return [*_pair_cells(verdict), interval, str(verdict["seeds"]), verdict["verdict"]]


def first_verdicts(results: StudyResults) -> Table:
    """The verdicts under the first protocol, beside the present ones.

    Args:
      results: the study's results.

    Returns:
      A row for each of them, and none unless the result is exploratory.
    """
    verdicts_now = {name_pair(row): row["verdict"] for row in results["comparisons"]}
    rows: list[Sequence[str]] = []
    for first in results["first_verdicts"]:
        units = Units.of(results, results["registrations"][0]["protocol"]["metric"])
        rows.append([*_logged_cells(first, units), verdicts_now.get(name_pair(first), "dropped")])
    header = ("candidate", "against", "first interval", "seeds", "first verdict", "verdict now")
    return Table("Verdicts under the first protocol", header, rows)


def protocol(results: StudyResults) -> Table:
    """The protocol in force.

    Args:
      results: the study's results.

    Returns:
      A row for each of its settings.
    """
    units, settings = Units.of(results), results["protocol"]
    dates = [entry["date"] for entry in results["registrations"] if entry["protocol"] == settings]
    rows: list[Sequence[str]] = [
        ("metric", f"{units.name} ({settings['direction']})"),
        ("margin", units.margin(settings["margin"])),
        ("seeds", list_numbers(settings["seeds"])),
        ("looks", f"after {list_numbers(settings['looks'])} seeds"),
        ("comparisons", "; ".join(map(name_pair, settings["comparisons"])) or "-"),
        ("recorded", dates[0] if dates and dates[0] else "not recorded"),
    ]
    return Table("Protocol", ("setting", "value"), rows)


def looks(results: StudyResults) -> Table:
    """The log of looks, under every protocol that the study has had.

    Args:
      results: the study's results.

    Returns:
      A row for each comparison at each look, apart from those that repeat the look before.
    """
    rows: list[Sequence[str]] = []
    for number, registration in enumerate(results["registrations"], 1):
        units = Units.of(results, registration["protocol"]["metric"])
        before: list[LoggedVerdict] = []
        for look in registration["looks"]:
            for verdict in look["verdicts"]:
                if verdict not in before:
                    rows.append([str(number), look["date"] or "-", *_logged_cells(verdict, units)])
            before = look["verdicts"]
    return Table("Looks", ("protocol", "date", "candidate", "against", "interval", "seeds", "verdict"), rows)


def cost(results: StudyResults) -> Table:
    """Each arm's size and speed.

    Args:
      results: the study's results.

    Returns:
      A row for each arm that the built-in trainer ran.
    """
    rows: list[Sequence[str]] = []
    for arm in results["arms"]:
        if arm["parameters"] is not None:
            speed = _number(arm["images_per_second"], ",.0f")
            seconds = _number(arm["seconds_to_target"], ",.1f")
            arrived = f"{arm['seeds_reaching_target']}/{len(arm['seeds'])}"
            rows.append([arm["name"], f"{arm['parameters']:,}", speed, seconds, arrived])
    target = f"seconds to {_number(results['target_accuracy'], '.1f', 100)}% on validation"
    return Table("Cost", ("arm", "parameters", "images/s", target, "seeds that got there"), rows)


def noise(results: StudyResults) -> Table:
    """Batch noise, averaged over layers.

    Args:
      results: the study's results.

    Returns:
      A row for each arm, kind of noise and batch size that was probed.
    """
    rows: list[Sequence[str]] = []
    for arm in results["arms"]:
        for row in arm["noise"]:
            interval = "-" if row["low"] is None else f"{row['low']:.3g} to {row['high']:.3g}"
            rows.append([arm["name"], row["metric"], str(row["batch_size"]), f"{row['mean']:.3g}", interval])
    return Table("Batch noise", ("arm", "of the", "batch size", "noise / signal", "95% interval"), rows)
