"""The terminal. Markup is off, so that users' names print as they were typed."""

import logging
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


class LogHandler(logging.Handler):
    """Prints above a running progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        errors.print(record.getMessage())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints the rows under the header, in aligned columns."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    # In a file or a pipe, each row stays on one line.
    width = None if output.is_terminal else 1000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def percent(value: float | None) -> str:
    """A share as a percentage, or a dash where there is none."""
    return "-" if value is None else f"{value:.2%}"
