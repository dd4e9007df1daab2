"""`jaxgate list` and `jaxgate report`."""

from argparse import Namespace
from typing import Any

from jaxgate._io.console import output, print_table
from jaxgate.config.files import bundled_configs, load_document


def list_names(_: Namespace) -> None:
    from jaxgate.models import MODEL_NAMES, parts

    documents = {name: load_document(name) for name in bundled_configs()}
    rows = [
        ("study" if "arms" in d else "train", name, d.get("description", "")) for name, d in documents.items()
    ]
    print_table(("command", "config", "what it is"), sorted(rows))
    output.print()
    for key, names in {
        "model.name": (*MODEL_NAMES, "or any other valid depth"),
        "model.norm": parts.NORMS,
        "model.attention": parts.ATTENTIONS,
        "model.block": parts.BLOCKS,
        "data.source": ("digits", "tfds:NAME", "a path"),
    }.items():
        output.print(f"{key}: {', '.join(names)}")


def print_results(results: dict[str, Any], out: str) -> None:
    from jaxgate.report import tables

    for table in (tables.arms(results), tables.comparisons(results)):
        if table.rows:
            print_table(table.header, table.rows)
            output.print()
    for warning in results["warnings"]:
        output.print(f"Warning: {warning}")
    output.print(f"Report: {out.rstrip('/')}/report.html")


def report(arguments: Namespace) -> None:
    from jaxgate.report import write_report

    print_results(write_report(arguments.study), arguments.study)
