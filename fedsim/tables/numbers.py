"""Reading a table's columns as numbers, with the decimal mark that the table shows."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from fedsim.tables.notation import DecimalMark, is_missing, is_number, parse
from fedsim.tables.reading import Table

if TYPE_CHECKING:
    from fedsim.tables.cells import Cells

__all__ = ["DecimalMark", "Numbers"]

_FIRST_CELLS = 64
_MOST_THREADS = 4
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
        cells = self._table.columns[name]
        mark = self._mark or _evidence(cells) or self._table_mark
        values, left = cells.plain_numbers(mark or self._presumed_mark)
        if not left.any():
            return values
        places, spellings = cells.where(left).distinct()
        read = np.empty(len(spellings))
        for place, cell in enumerate(spellings):
            try:
                read[place] = self._value(cell, mark, remedy)
            except ValueError as error:
                row = np.flatnonzero(left)[np.argmax(places == place)]
                raise InputError(f"{self._table.place(name, row)}: {error}") from None
        values = values.copy()
        values[left] = read[places]
        return values

    def matrix(
        self, names: Sequence[str], remedy: str = "Correct it.", spare_columns: int = 0
    ) -> NDArray[np.float64]:
        """These columns side by side, and after them room for others."""
        values = np.empty((len(self._table.lines), len(names) + spare_columns))

        def fill(position: int) -> None:
            values[:, position] = self.column(names[position], remedy)

        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
            list(pool.map(fill, range(len(names))))  # raises the leftmost column's error
        return values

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
    if not cells.may_hold(".") and not cells.may_hold(","):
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
