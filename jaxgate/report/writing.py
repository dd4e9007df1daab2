"""Writes a study's report and tables."""

import json
from collections.abc import Mapping, Sequence

import jinja2

from jaxgate._io.storage import Location, as_path, write_file, write_json
from jaxgate.report import tables
from jaxgate.report.analysis import analyse
from jaxgate.report.markup import Table, to_csv, to_latex, to_markdown
from jaxgate.report.notes import comparison_notes, exploratory_notice
from jaxgate.report.protocol import name_pair
from jaxgate.report.shapes import StudyResults
from jaxgate.report.units import Units

_CSV_COLUMNS = {
    "arms.csv": "name role mean spread parameters images_per_second seconds_to_target "
    "seeds_reaching_target run",
    "comparisons.csv": "candidate reference kind seeds mean low high wins losses p_value p_holm "
    "equivalence_p_holm verdict seeds_needed within_margin stopped_early correlation images_low images_high",
    "seeds.csv": "arm seed status score test_accuracy test_loss test_examples validation_accuracy "
    "best_epoch replaced",
    "first_verdicts.csv": "candidate reference kind seeds mean low high verdict",
}
REPORT_FILES = ("report.html", "results.json", "results.md", "results.tex", *_CSV_COLUMNS)


def _tables_with_notes(results: StudyResults) -> list[tuple[Table, list[str]]]:
    """Each table that has rows. One may be copied alone, so each carries the exploratory mark."""
    mark = [exploratory_notice(results)] if results["exploratory"] else []
    warnings = [f"Warning: {warning}" for warning in results["warnings"]]
    noted = [(tables.comparisons(results), mark + comparison_notes(results) + warnings)]
    for make in (tables.first_verdicts, tables.images, tables.arms, tables.cost, tables.noise):
        noted.append((make(results), mark))
    return [(table, notes) for table, notes in noted if table.rows]


def _csv_files(results: StudyResults) -> dict[str, str]:
    first_verdicts = {name_pair(first): first["verdict"] for first in results["first_verdicts"]}
    rows_by_file: dict[str, Sequence[Mapping[str, object]]] = {
        "arms.csv": results["arms"],
        "comparisons.csv": [
            {**row, "first_verdict": first_verdicts.get(name_pair(row))} for row in results["comparisons"]
        ],
        "seeds.csv": [{"arm": arm["name"], **seed} for arm in results["arms"] for seed in arm["seeds"]],
    }
    if results["first_verdicts"]:
        rows_by_file["first_verdicts.csv"] = results["first_verdicts"]

    mark = {"exploratory": True, "protocol_changes": "; ".join(results["protocol_changes"])}
    files = {}
    for name, rows in rows_by_file.items():
        columns = _CSV_COLUMNS[name].split()
        if results["exploratory"]:
            columns += [*mark, "first_verdict"] if name == "comparisons.csv" else mark
            rows = [{**row, **mark} for row in rows]
        files[name] = to_csv(rows, columns)
    return files


def _page(results: StudyResults) -> str:
    from jaxgate.report import plots  # Matplotlib is slow to load, and only the page needs it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxgate.report", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html.jinja").render(
        study=results,
        units=Units.of(results),
        tables=tables,
        figures=plots.draw_all(results),
        exploratory_notice=exploratory_notice(results),
        comparison_notes=comparison_notes(results),
        config=json.dumps(results["config"], indent=2, ensure_ascii=False),
        tuning=json.dumps(results["protocol"]["tuning"], indent=2, ensure_ascii=False),
    )


def write_report(study_folder: Location) -> StudyResults:
    """Rebuilds report.html and every table from a study's stored records.

    Args:
      study_folder: the folder that holds study.json.

    Returns:
      What results.json holds.

    Raises:
      InputError: if the folder is not a study, or its records are incomplete. No file is then changed.
    """
    root = as_path(study_folder)
    results = analyse(root)
    noted_tables = _tables_with_notes(results)
    files = {
        "results.md": "\n".join(to_markdown(table, notes) for table, notes in noted_tables),
        "results.tex": "\n".join(to_latex(table, notes) for table, notes in noted_tables),
        **_csv_files(results),
        "report.html": _page(results),
    }
    write_json(root / "results.json", results)
    for name, content in files.items():
        write_file(root / name, content)
    if "first_verdicts.csv" not in files:
        (root / "first_verdicts.csv").unlink(missing_ok=True)
    return results
