"""Writes a study's report and tables."""

import json
from typing import Any

import jinja2

from jaxgate._io.storage import Location, as_path, write_file, write_json
from jaxgate.report import plots, tables
from jaxgate.report.analysis import analyse

_CSV_COLUMNS = {
    "arms": "name role mean spread parameters images_per_second seconds_to_target seeds_reaching_target run",
    "comparisons": "candidate reference kind seeds mean low high wins losses p_value p_holm "
    "equivalence_p_holm verdict seeds_needed",
    "seeds": "arm seed status score test_accuracy test_loss test_examples validation_accuracy best_epoch",
}


def write_report(study_folder: Location) -> dict[str, Any]:
    """Rebuilds report.html and every table from the stored records, and returns results.json's content."""
    root = as_path(study_folder)
    results = analyse(root)
    write_json(root / "results.json", results)

    made = {
        make.__name__: make(results) for make in (tables.comparisons, tables.arms, tables.cost, tables.noise)
    }
    filled = [table for table in made.values() if table.rows]
    write_file(root / "results.md", "\n".join(map(tables.to_markdown, filled)))
    write_file(root / "results.tex", "\n".join(map(tables.to_latex, filled)))
    seeds = [{"arm": arm["name"], **seed} for arm in results["arms"] for seed in arm["seeds"]]
    for name, columns in _CSV_COLUMNS.items():
        write_file(
            root / f"{name}.csv", tables.to_csv(seeds if name == "seeds" else results[name], columns.split())
        )

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxgate.report", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("report.html.jinja").render(
        study=results,
        tables=made,
        figures=plots.draw_all(results),
        config=json.dumps(results["config"], indent=2, ensure_ascii=False),
    )
    write_file(root / "report.html", page)
    return results
