"""Writes a study's page, methods, tables and figures."""

import json
from collections.abc import Iterable, Mapping
from functools import partial

from jaxgate._io.storage import Location, as_path, json_text, write_file
from jaxgate.report import tables, wording
from jaxgate.report.analysis import analyse_record
from jaxgate.report.details import CURVES
from jaxgate.report.markup import is_number_cell, to_csv, to_latex, to_markdown
from jaxgate.report.methods import write_methods
from jaxgate.report.metrics import Units
from jaxgate.report.record import read_study
from jaxgate.report.results import StudyResults

_CSV_COLUMNS = {
    "arms.csv": "name role mean spread parameters images_per_second seconds_to_target "
    "seeds_reaching_target run",
    "comparisons.csv": (
        "candidate reference kind seeds mean low high wins losses p_value p_holm equivalence_p_holm "
        "verdict seeds_needed within_margin stopped_early correlation images_low images_high task"
    ),
    "seeds.csv": "arm seed status score test_accuracy test_loss test_examples validation_accuracy "
    "best_epoch replaced",
    "first_verdicts.csv": "candidate reference kind seeds mean low high verdict task",
    "classes.csv": "candidate reference name examples seeds mean low high p_holm differs task",
}
_TABLES = (
    *(tables.comparisons, tables.guards, tables.first_verdicts, tables.looks, tables.images, tables.classes),
    *(tables.arms, tables.metrics, tables.tuning, tables.cost, tables.noise),
)
REPORT_FILES = (
    *("report.html", "results.json", "results.md", "results.tex", "methods.md", *_CSV_COLUMNS),
    *(f"tables/{table.__name__}.tex" for table in _TABLES),
    *(f"figures/{name}.pdf" for name in ("forest", "looks", "classes", "seeds", "tuning", *CURVES)),
)
"""Every file that a report may have, within the study's folder."""


def _table_files(results: StudyResults) -> dict[str, str]:
    """A table may be copied alone, so each carries the exploratory mark. Advice stays out of the LaTeX."""
    mark = [wording.exploratory_notice(results)] if results["exploratory"] else []
    notes = [wording.coverage(results), *wording.advice(results)]
    notes += [f"Warning: {warning}" for warning in results["warnings"]]
    markdown, latex = [], {}
    for make in _TABLES:
        if (table := make(results)).rows:
            markdown.append(to_markdown(table, mark + notes * (make is tables.comparisons)))
            for_paper = {each: partial(each, for_paper=True) for each in (tables.comparisons, tables.arms)}
            latex[f"tables/{make.__name__}.tex"] = to_latex(
                for_paper[make](results) if make in for_paper else table, mark
            )
    return {"results.md": "\n".join(markdown), "results.tex": "\n".join(latex.values()), **latex}


def _csv_files(results: StudyResults) -> dict[str, str]:
    first = {wording.name_pair(row): row["verdict"] for row in results["first_verdicts"]}
    comparisons = [
        {**row, "first_verdict": first.get(wording.name_pair(row))} for row in results["comparisons"]
    ]
    rows_by_file: dict[str, Iterable[Mapping[str, object]]] = {
        "arms.csv": results["arms"],
        "comparisons.csv": comparisons,
        "seeds.csv": ({"arm": arm["name"], **seed} for arm in results["arms"] for seed in arm["seeds"]),
        "first_verdicts.csv": results["first_verdicts"],
        "classes.csv": [{**row, **entry} for row in results["comparisons"] for entry in row["classes"]],
    }
    mark = {"exploratory": True, "protocol_changes": "; ".join(results["protocol_changes"])}
    files = {}
    for name, rows in rows_by_file.items():
        columns = _CSV_COLUMNS[name].split()
        if results["exploratory"]:
            columns += [*mark, "first_verdict"] if name == "comparisons.csv" else mark
        if rows or name == "comparisons.csv":
            files[name] = to_csv(({**row, **mark} for row in rows), columns)
    return files


def write_report(study_folder: Location) -> StudyResults:
    """Rebuilds report.html, methods.md, and every table and figure from a study's stored records.

    Args:
      study_folder: the folder that holds study.json.

    Returns:
      What results.json holds.

    Raises:
      InputError: if the folder is not a study, or its records are incomplete. No file is then changed.
    """
    import jinja2

    from jaxgate.report import plots  # Matplotlib is slow to load, and judging a study does not need it

    root = as_path(study_folder)
    results = analyse_record(root, read_study(root))
    figures = plots.render_all(results)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxgate.report", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.globals.update(
        tables=tables, wording=wording, counted=wording.counted, is_number_cell=is_number_cell
    )
    templates.globals["as_json"] = partial(json.dumps, indent=2, ensure_ascii=False)
    page = templates.get_template("report.html.jinja").render(
        study=results, units=Units.of(results), figures=figures
    )
    files: dict[str, str | bytes] = {
        "results.json": json_text(results),
        **_table_files(results),
        **_csv_files(results),
        **{f"figures/{name}.pdf": figure.pdf for name, figure in figures.items()},
        "methods.md": write_methods(results),
        "report.html": page,
    }
    for name, content in files.items():
        write_file(root / name, content)
    for name in REPORT_FILES:
        if name not in files:  # an earlier report's file would be taken for this one's
            (root / name).unlink(missing_ok=True)
    return results
