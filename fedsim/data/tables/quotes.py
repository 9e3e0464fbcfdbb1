"""Telling quotes that enclose a cell from stray ones, which would swallow the rows between them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.core.errors import InputError
from fedsim.data.tables.notation import is_missing, is_number

if TYPE_CHECKING:
    from fedsim.data.tables.cells import Cells

_REST_OF_CELL = rb'[^"]*(?:""[^"]*)*("|\Z)'


@dataclass(frozen=True)
class SpanningCell:
    """A quoted cell with line breaks."""

    line: int
    last_line: int
    as_rows: list[list[str]]
    """Its lines, split as if the quotes were not there; none unless they come out equally wide."""


def without_spaces_before_quotes(content: bytes, delimiter: str) -> bytes:
    """People type `a, "b, c"`, and pyarrow takes a quote only as a cell's first character."""
    separator = re.escape(delimiter.encode())
    spaced = b'"' in content and b' "' in content  # far quicker than the search
    if not spaced or not re.search(rb'(?:\A|[%b\n]) +"' % separator, content):
        return content
    return re.sub(rb'(?<![^%b\n]) *("%b)' % (separator, _REST_OF_CELL), rb"\1", content)


def spanning_cells(content: bytes, delimiter: str, path: Path) -> list[SpanningCell]:
    """Find the quoted cells with line breaks. Refuse one that does not close at a cell's end."""
    separator = re.escape(delimiter.encode())
    quoted = re.compile(rb'"(?<![^%b\n]")%b' % (separator, _REST_OF_CELL))
    cell_end = re.compile(rb"[ \t]*[%b\n]" % separator)
    found: list[SpanningCell] = []
    line, counted = 1, 0
    for cell in quoted.finditer(content):
        start, end = cell.span()
        if not (breaks := content.count(b"\n", start, end)):
            continue
        line, counted = line + content.count(b"\n", counted, start), start
        if not cell[1]:
            raise InputError(
                f"{path}, line {line}: a quote opens here and is not closed. Close it."
            )
        if not cell_end.match(content, end):
            raise InputError(
                f"{path}, line {line}: a quote opens here, and the next is inside a cell on line "
                f"{line + breaks}. Close or remove it, and double any quote inside a quoted cell."
            )
        lines = content[content.rfind(b"\n", 0, start) + 1 : content.index(b"\n", end)]
        rows = [text.split(delimiter) for text in lines.decode().split("\n") if text.strip()]
        is_even = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
        found.append(SpanningCell(line, line + breaks, rows if is_even else []))
    return found


def refuse_swallowed_rows(
    spanning: Sequence[SpanningCell], columns: Sequence["Cells"], path: Path
) -> None:
    """Two stray quotes, such as ditto marks, can make a well-formed cell of several rows."""

    @cache
    def values(position: int) -> frozenset[str] | None:
        """The column's distinct values, or None for a column of numbers."""
        column = columns[position]
        return None if column.are_mostly_numbers() else frozenset(column.distinct()[1])

    def is_row(cells: list[str], quoted: set[int]) -> bool:
        evidence = False
        for position in set(range(len(cells))) - quoted:
            cell, known = cells[position].strip(), values(position)
            if known is None and not is_number(cell) and not is_missing(cell):
                return False
            evidence |= is_number(cell) if known is None else cell in known
        return evidence

    for cell in spanning:
        if cell.as_rows and len(cell.as_rows[0]) == len(columns):
            ends = (cell.as_rows[0], cell.as_rows[-1])
            quoted = {position for row in ends for position, text in enumerate(row) if '"' in text}
            if all(is_row(row, quoted) for row in cell.as_rows):
                raise InputError(
                    f"{path}, line {cell.line}: a quote opens here and closes on line "
                    f"{cell.last_line}, which makes one cell of what look like rows. Remove both "
                    "quotes, or else the line breaks between them."
                )
