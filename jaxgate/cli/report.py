"""`jaxgate report`: rebuilds a study's report and tables from its records."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from jaxgate._io.console import output, print_table

if TYPE_CHECKING:
    from jaxgate.report import StudyResults

NOT_SHOWN = 3  # the exit status


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("study", metavar="DIR", help="a study's folder")
    add_gate(parser)


def add_gate(parser: ArgumentParser) -> None:
    """Adds the flag that turns the verdicts into an exit status."""
    explanation = "exit with status 3 unless this is shown for every candidate, with every guard"
    parser.add_argument("--require", choices=("better", "no-worse"), help=explanation)


def run(arguments: Namespace) -> int:
    """Writes the report, and prints its verdicts."""
    from jaxgate.report import write_report

    return print_results(write_report(arguments.study), arguments.study, arguments.require)


def print_results(results: "StudyResults", out: str | None, requirement: str | None = None) -> int:
    """Prints a study's scores, verdicts and warnings. Returns the exit status."""
    from jaxgate.report import Units, tables, wording
    from jaxgate.report.analysis import unmet
    from jaxgate.report.markup import one_line

    units, protocol = Units.of(results), results["protocol"]
    heading = f"Metric: {units.name} ({wording.better_way(protocol['direction'])} is better)."
    output.print(
        one_line(f"{heading} Margin: {units.margin(results['margin'])}.")
        + " Unpaired: Welch's test." * (not protocol["paired"])
    )
    for make in (tables.arms, tables.comparisons, tables.images, tables.first_verdicts):
        if (table := make(results)).rows:
            output.print()
            print_table(table.header, [list(map(one_line, row)) for row in table.rows])
    output.print()
    lines = [row["sentence"] for row in results["comparisons"] if row["task"] is None]
    lines += [guard["sentence"] for row in results["comparisons"] for guard in row["guards"]]
    lines += [*wording.advice(results), *(f"Warning: {warning}" for warning in results["warnings"])]
    lines += [wording.exploratory_notice(results), f"Report: {out.rstrip('/')}/report.html" if out else ""]
    reasons = unmet(results, requirement) if requirement else []
    lines += [f"--require {requirement} is not met: {reason}" for reason in reasons]
    for line in filter(None, lines):
        output.print(one_line(line))
    return NOT_SHOWN if reasons else 0
