"""Writing CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable
from typing import Any


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe stops that."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def to_csv(rows: Iterable[dict[str, Any]]) -> str:
    listed, text = list(rows), io.StringIO()
    keys = list(dict.fromkeys(key for row in listed for key in row))
    writer = csv.writer(text)
    lines: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in listed)]
    for cells in lines:
        writer.writerow(c if isinstance(c, int | float | None) else as_text(str(c)) for c in cells)
    return text.getvalue()
