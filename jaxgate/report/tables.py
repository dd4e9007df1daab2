"""A study's results as tables, and those as Markdown, LaTeX and CSV. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

Results = dict[str, Any]

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: list[Sequence[str]]


def _number(value: float | None, spec: str, scale: float = 1) -> str:
    return "-" if value is None else format(scale * value, spec)


def _interval(row: Results, spec: str, scale: float = 1) -> str:
    return "-" if row["low"] is None else f"{scale * row['low']:{spec}} to {scale * row['high']:{spec}}"


def arms(results: Results) -> Table:
    rows: list[Sequence[str]] = [
        (
            *(arm["name"], arm["role"], _number(arm["mean"], ".2f", 100), _number(arm["spread"], ".2f", 100)),
            " ".join(
                "diverged" if s["status"] == "diverged" else f"{100 * s['score']:.1f}" for s in arm["seeds"]
            ),
            ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in arm["chosen"].items()) or "-",
        )
        for arm in results["arms"]
    ]
    return Table("Test accuracy", ("arm", "role", "mean %", "sd", "each seed", "tuned"), rows)


def comparisons(results: Results) -> Table:
    rows: list[Sequence[str]] = []
    for row in results["comparisons"]:
        detail = row["note"] or (row["seeds_needed"] and f"needs about {row['seeds_needed']} seeds")
        rows.append(
            (
                *(row["candidate"], f"{row['reference']} ({row['kind']})", _number(row["mean"], "+.2f", 100)),
                *(
                    _interval(row, "+.2f", 100),
                    f"{row['wins']}/{row['seeds']}",
                    _number(row["p_holm"], ".2g"),
                ),
                row["verdict"] + (f": {detail}" if detail else ""),
            )
        )
    header = ("candidate", "against", "points", "95% interval", "wins", "Holm p", "verdict")
    return Table("Paired differences", header, rows)


def cost(results: Results) -> Table:
    rows: list[Sequence[str]] = [
        (
            *(arm["name"], f"{arm['parameters']:,}", _number(arm["images_per_second"], ",.0f")),
            *(
                _number(arm["seconds_to_target"], ",.1f"),
                f"{arm['seeds_reaching_target']}/{len(arm['seeds'])}",
            ),
        )
        for arm in results["arms"]
    ]
    target = f"seconds to {_number(results['target_accuracy'], '.1f', 100)}% on validation"
    return Table("Cost", ("arm", "parameters", "images/s", target, "seeds that got there"), rows)


def noise(results: Results) -> Table:
    rows: list[Sequence[str]] = [
        (arm["name"], row["metric"], str(row["batch_size"]), f"{row['mean']:.3g}", _interval(row, ".3g"))
        for arm in results["arms"]
        for row in arm["noise"]
    ]
    return Table("Batch noise", ("arm", "of the", "batch size", "noise / signal", "95% interval"), rows)


def to_markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return (
            "| "
            + " | ".join(re.sub(r"([\\`*_|<>\[\]&$~])", r"\\\1", " ".join(c.split())) for c in cells)
            + " |\n"
        )

    rule, body = "|---" * len(table.header), "".join(map(line, table.rows))
    return f"## {table.title}\n\n{line(table.header)}{rule}|\n{body}"


def to_latex(table: Table) -> str:
    """Needs the booktabs package."""

    def line(cells: Sequence[str]) -> str:
        return (
            " & ".join("".join(_LATEX.get(c, c) for c in " ".join(cell.split())) for cell in cells)
            + " \\\\\n"
        )

    return (
        f"% {table.title}\n\\begin{{tabular}}{{{'l' * len(table.header)}}}\n\\toprule\n{line(table.header)}"
        f"\\midrule\n{''.join(map(line, table.rows))}\\bottomrule\n\\end{{tabular}}\n"
    )


def to_csv(records: Sequence[Results], columns: Sequence[str]) -> str:
    """Unrounded values. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    text = io.StringIO()
    csv.writer(text).writerows(
        [columns, *([cell(record[column]) for column in columns] for record in records)]
    )
    return text.getvalue()
