"""Reading a table's columns as numbers, with the decimal mark that the table shows."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.data.tables.notation import DecimalMark, is_missing, is_number, parse
from fedsim.data.tables.reading import Table

if TYPE_CHECKING:
    from fedsim.data.tables.cells import Cells

__all__ = ["DecimalMark", "Numbers"]

_FIRST_CELLS = 64
_BLOCK_ROWS = 2**15  # so that a block of the matrix stays in the cache while its columns are filled
_MAX_THREADS = 4
_MARK_AND_NO_WORD = r"^[^A-DF-Za-df-z]*[.,][^A-DF-Za-df-z]*$"
_NUMBER_WITH_EITHER_MARK = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


class Numbers:
    """A table's numeric columns. `mark` overrides detection; `how_to_set_mark` says where."""

    def __init__(self, table: Table, mark: DecimalMark | None, how_to_set_mark: str) -> None:
        self._table = table
        self._mark = mark
        self._how_to_set_mark = how_to_set_mark

    def column(self, name: str, remedy: str = "Correct it.") -> NDArray[np.float64]:
        """The column's values, NaN where missing."""
        return self.matrix([name], remedy)[:, 0]

    def matrix(
        self, names: Sequence[str], remedy: str = "Correct it.", appended: Sequence[Integers] = ()
    ) -> NDArray[np.float64]:
        """These columns side by side, followed by the `appended` ones."""
        values = np.empty((len(self._table.lines), len(names) + len(appended)))
        values.T[len(names) :] = np.reshape(appended, (len(appended), len(values)))
        marks = [self._mark_of(name) for name in names]

        def fill(start: int) -> None:
            for position, (name, mark) in enumerate(zip(names, marks, strict=True)):
                self._read(name, mark, start, values[start : start + _BLOCK_ROWS, position], remedy)

        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            list(pool.map(fill, range(0, len(values), _BLOCK_ROWS)))  # raises the first error
        return values

    def _mark_of(self, name: str) -> DecimalMark | None:
        return self._mark or _evidence(self._table.columns[name]) or self._table_mark

    def _read(
        self, name: str, mark: DecimalMark | None, start: int, out: NDArray[np.float64], remedy: str
    ) -> None:
        cells = self._table.columns[name].slice(start, len(out))
        out[:], left = cells.plain_numbers(mark or self._presumed_mark)
        if not left.any():
            return
        places, spellings = cells.where(left).distinct()
        values = np.empty(len(spellings))
        for place, cell in enumerate(spellings):
            try:
                values[place] = self._value(cell, mark, remedy)
            except ValueError as error:
                row = start + np.flatnonzero(left)[np.argmax(places == place)]
                raise InputError(f"{self._table.place(name, row)}: {error}") from None
        out[left] = values[places]

    def _value(self, cell: str, mark: DecimalMark | None, remedy: str) -> float:
        if is_missing(cell):
            return math.nan
        value = parse(cell, mark or ".")
        if value is None or math.isinf(value):
            reading = f" with '{mark}' as the decimal mark" * (value is None and is_number(cell))
            raise ValueError(f"'{cell}' is not a finite number{reading}. {remedy}")
        is_open = mark is None and ("," in cell or self._presumed_mark is None)
        if is_open and (other := parse(cell, ",")) not in (None, value):
            raise ValueError(f"'{cell}' could be {value:g} or {other:g}. {self._how_to_set_mark}")
        return value

    @property
    def _presumed_mark(self) -> DecimalMark | None:
        # Where a comma is the decimal mark, spreadsheets separate cells with semicolons.
        return None if self._table.delimiter == ";" else "."

    @cached_property
    def _table_mark(self) -> DecimalMark | None:
        marks = {_evidence(cells) for cells in self._table.columns.values()} - {None}
        return marks.pop() if len(marks) == 1 else None


def _evidence(cells: "Cells") -> DecimalMark | None:
    """The mark of the first cell that is a number with one mark and not with the other."""
    if not cells.holds(".") and not cells.holds(","):
        return None
    if mark := next(filter(None, map(_only_mark, cells.slice(0, _FIRST_CELLS))), None):
        return mark
    cells = cells.where(~cells.matching(_NUMBER_WITH_EITHER_MARK))
    _, candidates = cells.where(cells.matching(_MARK_AND_NO_WORD)).distinct()
    return next(filter(None, map(_only_mark, candidates)), None)


def _only_mark(cell: str) -> DecimalMark | None:
    if "." not in cell and "," not in cell:
        return None
    with_point, with_comma = parse(cell, "."), parse(cell, ",")
    if (with_point is None) == (with_comma is None):
        return None
    return "," if with_point is None else "."
