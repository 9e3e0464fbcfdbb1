"""A table's named columns, from delimited text, a worksheet or a Parquet file."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedsim.core.errors import InputError, abridge, suggest
from fedsim.core.randomness import Integers
from fedsim.core.storage.text_files import fold
from fedsim.data.tables.header import (
    SNIFFED_ROWS,
    could_be_names,
    counts_up,
    find_header,
    folded_name,
    has_names,
    looks_like_data,
    looks_like_names,
    used_width,
)
from fedsim.data.tables.quotes import refuse_swallowed_rows
from fedsim.data.tables.totals import ends_with_totals

if TYPE_CHECKING:
    from fedsim.data.tables.cells import Cells
    from fedsim.data.tables.records import Records

logger = logging.getLogger(__name__)

PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm")


@dataclass
class Table:
    path: Path
    delimiter: str
    """Empty for a file that is no text."""
    columns: dict[str, "Cells"]
    """Each column's cells, as a rule without surrounding spaces."""
    lines: Integers
    """The line of the file on which each row starts."""
    header_line: int
    first_rows: list[list[str]]
    """The header, and some rows below it; nothing if the file stores the names apart."""
    unnamed: tuple[str, ...]
    """The columns that are called by their position."""
    with_points: frozenset[str] = frozenset()
    """The columns that were stored as numbers, and so need no decimal mark found."""

    @property
    def unit(self) -> str:
        """What `lines` count."""
        return "line" if self.delimiter else "row"

    def match(self, name: str) -> str | None:
        """The column called `name`, whatever its case and spacing."""
        alike = (column for column in self.columns if folded_name(column) == folded_name(name))
        return name if name in self.columns else next(alike, None)

    def find(self, name: str, key: str | None = None) -> str:
        """Like `match`, for a column that must be there. Errors cite `key`."""
        if column := self.match(name):
            return column
        self.require_header()
        cited = f"{key}: " if key else ""
        raise InputError(
            f"{cited}{self.path} has no column '{name}'. {suggest(name, self.columns)}"
        )

    def refuse_near_misses(self, optional: Iterable[str], used: Iterable[str]) -> None:
        """A misspelt optional column would otherwise be ignored in silence."""
        missing = [name for name in optional if not self.match(name)]
        for column in self.columns.keys() - set(used):
            letters = re.sub(r"\W", "", fold(column))
            close = difflib.get_close_matches(letters, missing, 1, 0.75)
            if meant := close or [name for name in missing if name in letters]:
                raise InputError(
                    f"{self.path} has a column '{column}'. If that is '{meant[0]}', call it just "
                    "that; if not, remove it."
                )

    def require_header(self) -> None:
        """Refuse a table with no header. A caller that found a column by name need not ask."""
        if not self.first_rows:
            return
        header, *below = self.first_rows
        line = f"{self.path}, {self.unit} {self.header_line}"
        notice = "%s is taken for the column names (%s). If it is %s."
        if looks_like_data(header, below):
            if not could_be_names(header, below):
                raise _no_header(line, header)
            if not counts_up(header):
                logger.warning(notice, line, abridge(header), "data, add a header row above it")
        elif below and looks_like_names(below[0], below[1:]):
            logger.warning(notice, line, abridge(header), "a title above the names, remove it")

    def require(self, column: str, holds: NDArray[np.bool_], wanted: str) -> None:
        for row in np.flatnonzero(~holds)[:1].tolist():
            cell = self.columns[column][row]
            raise InputError(f"{self.place(column, row)}: '{cell}' must be {wanted}.")

    def by_client(self, column: str, clients: NDArray[np.float64], rows: Integers) -> Integers:
        """These rows in the order of their `clients`, which must count from 0."""
        numbers = np.arange(len(rows))
        once = np.isin(numbers, np.unique(clients[rows], return_index=True)[1])
        holds = np.ones(len(clients), np.bool_)
        holds[rows] = once & np.isin(clients[rows], numbers)
        self.require(column, holds, f"a number from 0 to {len(rows) - 1} that no other row has")
        return rows[np.argsort(clients[rows])]

    def place(self, column: str, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}, column '{column}'"

    def keep(self, rows: NDArray[np.bool_]) -> None:
        """Filter the rows in place, a column at a time, so that a table is never held twice."""
        for name, cells in self.columns.items():
            self.columns[name] = cells.where(rows)
        self.lines = self.lines[rows]


def read_table(
    path: Path,
    encoding: str | None = None,
    key: str | None = None,
    keeps_spaces: bool = False,
    *,
    sheet: str | None = None,
    sheet_key: str | None = None,
    names: Collection[str] = (),
) -> Table:
    """Read a table, skipping titles, comments, blank rows and columns, and repeated headers.

    `key` and `sheet_key` are the options, if any, that set `encoding` and `sheet`. `names` are the
    columns that are wanted, if they are known. With `keeps_spaces` the cells stay as they were
    written, but for a column in which a space follows every delimiter.
    """
    if path.suffix.lower() in PARQUET:
        return _from_parquet(path, keeps_spaces)
    if path.suffix.lower() in WORKBOOKS:
        from fedsim.data.tables.workbooks import read_worksheet

        records = read_worksheet(path, sheet, sheet_key, keeps_spaces)
    else:
        from fedsim.data.tables.records import read_records

        records = read_records(path, encoding, key, keeps_spaces, names)
    return _from_records(records, path, keeps_spaces, names)


def _from_parquet(path: Path, keeps_spaces: bool) -> Table:
    from fedsim.data.tables.parquet import read_parquet

    columns, with_points = read_parquet(path, keeps_spaces)
    if not (rows := max(map(len, columns.values()), default=0)):
        raise InputError(f"{path} has no rows of data. Add a row for each record.")
    return Table(path, "", columns, np.arange(rows), 0, [], (), frozenset(with_points))


def _from_records(
    records: "Records", path: Path, keeps_spaces: bool, names: Collection[str]
) -> Table:
    first = records.first(SNIFFED_ROWS)
    start, header = find_header([cells for _, cells in first], names) if first else (0, [])
    if not first or len(records.lines) + len(records.others) == start + 1:
        raise InputError(f"{path} has no rows of data. It needs a header row, then a row a record.")
    line, first_rows = first[start][0], [header, *(cells for _, cells in first[start + 1 :])]
    refuse_swallowed_rows(records.spanning, records.columns, path)
    # If the first column is all that is wanted, a row that has only "#tag" there is no comment.
    has_comments = len(header) > 1 and not (names and has_names(header[:1], names))
    _keep_body(records, line, header, has_comments, path)
    columns: dict[str, Cells] = {}
    unnamed, with_points = [], set()
    for position, (name, cells) in enumerate(zip(header, records.columns, strict=False)):
        if not name:
            if cells.among([""]).all():
                continue
            if _is_row_index(cells):
                if any(header[:position]):
                    logger.warning(
                        "%s: column %d has no name and a different whole number in each row, so "
                        "it is skipped as an index. Name it to keep it.",
                        path,
                        position + 1,
                    )
                continue
            unnamed.append(name := f"column {position + 1}")
        if name in columns:
            if looks_like_data(header, first_rows[1:]):
                raise _no_header(f"{path}, line {line}", header)
            raise InputError(f"{path} has two columns called '{name}'. Rename or remove one.")
        is_padded = keeps_spaces and position > 0 and cells.matching(r"(?s)^ .").all()
        columns[name] = cells.without_first_character() if is_padded else cells
        with_points |= {name} if position in records.with_points else set()
    table = Table(
        path,
        records.delimiter,
        columns,
        records.lines,
        line,
        first_rows,
        tuple(unnamed),
        frozenset(with_points),
    )
    if len(table.lines) > 2 and ends_with_totals(list(columns.values())):
        logger.warning("%s: leaving out line %d, which holds totals.", path, table.lines[-1])
        table.keep(table.lines < table.lines[-1])
    return table


def _keep_body(
    records: "Records", header_line: int, header: list[str], has_comments: bool, path: Path
) -> None:
    """Leave in `records` the rows of data alone, all of them regular and as wide as the header."""
    width, needed = len(header), used_width(header)
    is_data = records.lines > header_line
    is_data &= ~records.equal_to(header, is_data)
    if has_comments and records.columns[0].holds("#"):
        is_data &= ~records.equal_to([], records.columns[0].starting_with("#"), start=1)
    is_wrong = is_data & ((len(records.columns) < needed) | ~records.equal_to([], start=width))
    wrong = [(line, len(records.columns)) for line in records.lines[is_wrong][:1]]
    others = []
    for line, cells in records.others:
        is_comment = width > 1 and cells[0].startswith("#") and not any(cells[1:])
        if line <= header_line or is_comment or cells[: used_width(cells)] == header[:needed]:
            continue
        if needed <= len(cells) and not any(cells[width:]):
            others.append((line, cells + [""] * (width - len(cells))))
        elif not cells[0].startswith("# "):
            wrong.append((line, len(cells)))
    for line, count in sorted(wrong):
        raise InputError(
            f"{path}, line {line}: {count} cell{'s' * (count > 1)}, but the header has {width}. "
            "Complete or remove the line, and put quotes around any cell that contains "
            f"'{records.delimiter}'."
        )
    if not others and not is_data.any():
        raise InputError(f"{path} has a header and no rows of data. Add a row for each record.")
    records.keep(is_data)
    if others:
        records.merge(others, width)


def _no_header(place: str, cells: list[str]) -> InputError:
    return InputError(
        f"{place} holds data ({abridge(cell[:30] for cell in cells)}), and no column names. Add a "
        "header row above it."
    )


def _is_row_index(cells: "Cells") -> bool:
    return bool(cells.matching(r"^\d+$").all()) and cells.are_all_different()
