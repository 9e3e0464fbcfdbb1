"""Finding the header and the rows in a delimited text file."""

import csv
import difflib
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fedsim.errors import InputError, suggest
from fedsim.limits import memory
from fedsim.storage.text_files import fold, read_text

_DELIMITERS = "\t;|,"  # the comma last: it may also be a decimal mark
_BYTES_A_CHARACTER = 16  # once every cell is a Python string
_SNIFFED_ROWS = 200
_SNIFFED_CHARACTERS = 2**20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)

_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    columns: dict[str, tuple[str, ...]]
    """Each column's cells, without surrounding spaces."""
    lines: tuple[int, ...]
    """The line of the file on which each row starts."""

    def match(self, name: str) -> str | None:
        """The column called `name`, whatever its case and spacing."""
        alike = (column for column in self.columns if _fold_header(column) == _fold_header(name))
        return name if name in self.columns else next(alike, None)

    def find(self, name: str, key: str | None = None) -> str:
        """The same, for a column that must be there. Errors cite `key`."""
        if column := self.match(name):
            return column
        cited = f"{key}: " if key else ""
        raise InputError(
            f"{cited}{self.path} has no column '{name}'. {suggest(name, self.columns)}"
        )

    def refuse_near_misses(self, optional: Iterable[str], used: Iterable[str]) -> None:
        """A misspelt optional column would otherwise be passed over in silence."""
        missing = [name for name in optional if not self.match(name)]
        for column in self.columns.keys() - set(used):
            letters = re.sub(r"\W", "", fold(column))
            close = difflib.get_close_matches(letters, missing, 1, 0.75)
            if meant := close or [name for name in missing if name in letters]:
                raise InputError(
                    f"{self.path} has a column '{column}'. If that is '{meant[0]}', call it just "
                    "that; if not, remove it."
                )

    def require(self, column: str, holds: Iterable[bool], wanted: str) -> None:
        for row, good in enumerate(holds):
            if not good:
                cell = self.columns[column][row]
                raise InputError(f"{self.place(column, row)}: '{cell}' must be {wanted}.")

    def place(self, column: str, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}, column '{column}'"

    def keep(self, rows: list[int]) -> "Table":
        columns = {name: tuple(cells[row] for row in rows) for name, cells in self.columns.items()}
        return Table(self.path, self.delimiter, columns, tuple(self.lines[row] for row in rows))


def read_table(path: Path) -> Table:
    """Read a table, passing over titles, comments, blank rows and columns, and repeated headers."""
    text = read_text(path, memory() // _BYTES_A_CHARACTER)
    if hint := _EXCEL_HINT.match(text):
        delimiter, text = hint[1], text[hint.end() - 1 :]
    else:
        delimiter = _detect_delimiter(text)
    rows = list(_rows(text, delimiter, path))
    start = _header_position(rows)
    if start >= len(rows) - 1:
        raise InputError(f"{path} has no rows of data. It needs a header row, then a row a record.")
    header = rows[start][1]
    body = [
        row for row in rows[start + 1 :] if row[1] != header and not _is_comment(row[1], header)
    ]
    width = len(header)
    for line, cells in body:
        if any(cells[width:]) or len(cells) < _used_width(header):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {width}. Complete or "
                f"remove the line, and put quotes around any cell that contains '{delimiter}'."
            )
    if not body:
        raise InputError(f"{path} has a header and no rows of data. Add a row for each record.")
    cells_by_column = zip(*((cells + [""] * width)[:width] for _, cells in body), strict=True)
    columns: dict[str, tuple[str, ...]] = {}
    for position, (name, cells_below) in enumerate(zip(header, cells_by_column, strict=True)):
        if not name and (not any(cells_below) or _is_row_index(cells_below)):
            continue
        name = name or f"column {position + 1}"
        if name in columns:
            raise InputError(f"{path} has two columns called '{name}'. Rename or remove one.")
        columns[name] = cells_below
    return Table(path, delimiter, columns, tuple(line for line, _ in body))


def _rows(text: str, delimiter: str, path: Path) -> Iterator[_Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if reader.line_num > line and text.count('"') % 2:
            raise InputError(
                f"{path}, line {line}: a quote opens here and is not closed. Close it."
            )
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            yield line, stripped
        line = reader.line_num + 1


def _detect_delimiter(text: str) -> str:
    """The one that, outside quotes, stands equally often on the most of the first lines."""
    lines = re.sub(r'"[^"]*"', "", text[:_SNIFFED_CHARACTERS]).split("\n")[:_SNIFFED_ROWS]

    def regularity(delimiter: str) -> int:
        counts = Counter(line.count(delimiter) for line in lines if delimiter in line)
        return max(counts.values(), default=0)

    return max(_DELIMITERS, key=regularity)


def _header_position(rows: list[_Row]) -> int:
    """The first row that is nearly as full as the rows of data: those above it are titles."""
    sample = [cells for _, cells in rows[:_SNIFFED_ROWS]]
    filled = [sum(map(bool, cells)) for cells in sample]
    typical = sorted(filled)[len(filled) // 2] if filled else 0
    for position, cells in enumerate(sample):
        index_column = not cells[0]  # as pandas and R write it, with no name
        commented = cells[0].startswith("# ") and filled[position] < max(filled)
        if filled[position] + index_column >= typical and not commented:
            return position
    return len(rows)


def _is_comment(cells: list[str], header: list[str]) -> bool:
    return cells[0].startswith("#") and sum(map(bool, cells)) == 1 and len(header) > 1


def _used_width(cells: list[str]) -> int:
    return max(position + 1 for position, cell in enumerate(cells) if cell)


def _is_row_index(cells: tuple[str, ...]) -> bool:
    return all(cell.isdigit() for cell in cells) and len(set(cells)) == len(cells)


def _fold_header(name: str) -> str:
    return re.sub(r"[\s_-]+", "", fold(name))
