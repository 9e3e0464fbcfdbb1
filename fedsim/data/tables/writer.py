"""Writing CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable
from typing import Any, TextIO


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe stops that."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def to_csv(rows: Iterable[dict[str, Any]]) -> str:
    listed, text = list(rows), io.StringIO()
    keys = list(dict.fromkeys(key for row in listed for key in row))
    write_rows(text, [keys, *([row.get(key) for key in keys] for row in listed)])
    return text.getvalue()


def write_rows(file: TextIO, rows: Iterable[Iterable[Any]], line_end: str = "\r\n") -> None:
    writer = csv.writer(file, lineterminator=line_end)
    for cells in rows:
        writer.writerow(c if isinstance(c, int | float | None) else as_text(str(c)) for c in cells)
