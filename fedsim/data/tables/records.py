"""Splitting delimited text into records, with pyarrow."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedsim.core.errors import InputError
from fedsim.core.limits import memory
from fedsim.core.randomness import Integers
from fedsim.core.storage.text_files import read_utf8
from fedsim.data.tables.cells import Cells, Mask
from fedsim.data.tables.header import has_names
from fedsim.data.tables.quotes import SpanningCell, spanning_cells, without_spaces_before_quotes

Row = tuple[int, list[str]]
"""The line on which a record starts, and its cells."""

_DELIMITERS = "\t;|,"  # the comma last: it may also be a decimal mark
_MEMORY_PER_BYTE = 16  # in a table of single digits: the text, its offsets, and the numbers
_MAX_ROW_BYTES = 2**24
_BLOCK_BYTES = 2**20
_BLOCK_BYTES_PER_COLUMN = 2**13
_SNIFFED_LINES = 200
_SNIFFED_BYTES = 2**20
_EXCEL_HINT = re.compile(rb'"?sep=([\t !#-~])"?[,;\t]*\n', re.IGNORECASE)


@dataclass
class Records:
    """A file's records that are not blank, as a rule without the spaces around their cells."""

    delimiter: str
    columns: list[Cells]
    """The records that have the commonest number of cells."""
    lines: Integers
    """The line on which each of those starts."""
    others: list[Row]
    spanning: list[SpanningCell]
    with_points: frozenset[int] = frozenset()
    """The columns in which fedsim itself wrote stored numbers, with a decimal point."""

    def first(self, count: int) -> list[Row]:
        """The first records, without comments of another width than the table's."""
        cells = zip(*(column.slice(0, count) for column in self.columns), strict=True)
        stripped = ([cell.strip() for cell in row] for row in cells)
        regular = zip(self.lines[:count].tolist(), stripped, strict=True)
        others = (row for row in self.others if not row[1][0].startswith("# "))
        return sorted([*regular, *islice(others, count)])[:count]

    def equal_to(self, cells: list[str], rows: Mask | bool = True, start: int = 0) -> Mask:
        """Which of these regular records have `cells` from column `start` on, then empty ones."""
        equal: Mask = np.full(len(self.lines), not any(cells[len(self.columns) - start :])) & rows
        for position, column in enumerate(self.columns[start:]):
            if not equal.any():
                break
            candidates = column if equal.all() else column.where(equal)
            equal[equal] = candidates.among(cells[position : position + 1] or [""])
        return equal

    def keep(self, kept: Mask) -> None:
        """Filter the rows in place, a column at a time, so that a table is never held twice."""
        rows = np.flatnonzero(kept)
        is_run = len(rows) > 0 and rows[-1] - rows[0] + 1 == len(rows)
        for position, column in enumerate(self.columns):
            self.columns[position] = (
                column.slice(rows[0], len(rows)) if is_run else column.where(kept)
            )
        self.lines = self.lines[kept]

    def merge(self, rows: list[Row], width: int) -> None:
        """Put these rows of at least `width` cells among the regular ones, by their lines."""
        lines = np.concatenate([self.lines, [line for line, _ in rows]])
        order = np.argsort(lines)
        self.columns += [Cells.blank(len(self.lines))] * (width - len(self.columns))
        del self.columns[width:]
        for position, column in enumerate(self.columns):
            added = [cells[position] for _, cells in rows]
            self.columns[position] = column.extended(added).take(order)
        self.lines = lines[order]


def read_records(
    path: Path, encoding: str | None, key: str | None, keeps_spaces: bool, names: Collection[str]
) -> Records:
    content = read_utf8(path, memory() // _MEMORY_PER_BYTE, encoding, key)
    if not content.endswith(b"\n"):
        content += b"\n"
    if hint := _EXCEL_HINT.match(content):
        content = content[hint.end() - 1 :]
    delimiter, width = _layout(content, hint[1].decode() if hint else _DELIMITERS, names)
    content = without_spaces_before_quotes(content, delimiter)
    try:
        arrays, others = _parse(content, delimiter, width)
    except pa.ArrowInvalid as error:
        spanning_cells(content, delimiter, path)  # a stray quote is the likeliest cause
        raise InputError(
            f"{path} has a row of more than {_MAX_ROW_BYTES // 2**20} MB, the most for a "
            "table. Check its line ends and quotes."
        ) from error
    count = len(arrays[0]) + len(others)
    lines, spanning = np.arange(1, count + 1), []
    if b'"' in content and (content.count(b"\n") != count or _ends_in_quotes(content)):
        spanning = spanning_cells(content, delimiter, path)
        within = [line for cell in spanning for line in range(cell.line, cell.last_line)]
        lines = np.delete(np.arange(1, count + len(within) + 1), within)
    del content
    is_regular = np.ones(count, np.bool_)
    is_regular[list(others)] = False
    columns = [(Cells if keeps_spaces else Cells.stripped)(arrays.pop(0)) for _ in range(width)]
    rows = list(zip(lines[~is_regular].tolist(), others.values(), strict=True))
    filled = list(compress(rows, map(any, others.values())))
    records = Records(delimiter, columns, lines[is_regular], filled, spanning)
    records.keep(~records.equal_to([]))
    return records


def _ends_in_quotes(content: bytes) -> bool:
    """A quote that opens on the last line adds no line to its record."""
    return content.count(b'"', content.rfind(b"\n", 0, -1) + 1) > 0


def _layout(content: bytes, delimiters: str, names: Collection[str]) -> tuple[str, int]:
    """The delimiter that stands equally often on the most of the first lines, and their width."""
    sample = content[: max(_SNIFFED_BYTES, content.find(b"\n") * 4)]
    delimiters = _delimiter_between(names, sample, delimiters) or delimiters
    lines = re.sub(rb'"[^"]*"', b"q", sample).split(b"\n")
    lines = [line for line in lines if line.strip() and not line.startswith(b"# ")][:_SNIFFED_LINES]

    def commonest(delimiter: str, without_empty_ends: bool = False) -> tuple[int, int]:
        mark = delimiter.encode()
        texts = (line.rstrip(b" " + mark) if without_empty_ends else line for line in lines)
        counts = Counter(filter(None, (text.count(mark) for text in texts)))
        return max(((times, count) for count, times in counts.items()), default=(0, 0))

    delimiter = max(delimiters, key=lambda d: max(commonest(d), commonest(d, True))[0])
    return delimiter, commonest(delimiter)[1] + 1


def _delimiter_between(names: Collection[str], sample: bytes, delimiters: str) -> str | None:
    """That of the first line with these names. A text's semicolons are then no evidence."""
    for line in sample.decode(errors="replace").split("\n")[:_SNIFFED_LINES] if names else ():
        for delimiter in reversed(delimiters):
            if has_names([cell.strip('" ') for cell in line.split(delimiter)], names):
                return delimiter
    return None


def _parse(
    content: bytes, delimiter: str, width: int
) -> tuple[list[pa.ChunkedArray], dict[int, list[str]]]:
    """The columns of the records with `width` cells, and each other record by its number."""
    texts: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        texts[row.number - 1] = row.text
        return "skip"

    def read(block_bytes: int, is_regular: bool) -> pa.Table:
        names = list(map(str, range(width)))
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            # Only a single thread numbers the rows that it sets aside.
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=is_regular, block_size=block_bytes
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=b'"' in content,
                ignore_empty_lines=False,
                invalid_row_handler=None if is_regular else set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )

    try:  # The quick way: on all cores, in blocks that fit in the cache.
        block_bytes = min(_MAX_ROW_BYTES, max(_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * width))
        table = read(block_bytes, is_regular=True)
    except pa.ArrowInvalid:  # some row has another width, or is longer than a block
        table = read(_MAX_ROW_BYTES, is_regular=False)
    csv.field_size_limit(max(csv.field_size_limit(), 2 * _MAX_ROW_BYTES))
    rows = csv.reader(texts.values(), delimiter=delimiter)
    others = {number: [c.strip() for c in row] for number, row in zip(texts, rows, strict=True)}
    return table.columns, others
