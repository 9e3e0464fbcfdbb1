"""Reading a table's columns as numbers, with the decimal mark that the table shows."""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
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
    """A table's numeric columns. `mark` overrides detection; `how_to_set_mark` says where.

    `fitted` has the marks of a run's columns, which decide what this table's cells leave open.
    """

    def __init__(
        self,
        table: Table,
        mark: DecimalMark | None,
        how_to_set_mark: str,
        fitted: Mapping[str, DecimalMark] | None = None,
    ) -> None:
        self._table = table
        self._mark = mark
        self._how_to_set_mark = how_to_set_mark
        self._given_as_fitted = fitted or {}
        self._shown_by = cache(lambda name: _evidence(table.columns[name]))

    def column(self, name: str, remedy: str = "Correct it.") -> NDArray[np.float64]:
        """The column's values, NaN where missing."""
        return self.matrix([name], remedy)[:, 0]

    def matrix(
        self, names: Sequence[str], remedy: str = "Correct it.", appended: Sequence[Integers] = ()
    ) -> NDArray[np.float64]:
        """These columns side by side, followed by the `appended` ones."""
        values = np.empty((len(self._table.lines), len(names) + len(appended)))
        self.fill(values, names, remedy, appended)
        return values

    def fill(
        self,
        values: NDArray[np.float64],
        names: Sequence[str],
        remedy: str,
        appended: Sequence[Integers],
    ) -> None:
        """Write what `matrix` returns into `values`."""
        marks = [self.mark_of(name) for name in names]

        def fill_block(start: int) -> None:
            rows = slice(start, start + _BLOCK_ROWS)
            for position, (name, mark) in enumerate(zip(names, marks, strict=True)):
                self._read(name, mark, start, values[rows, position], remedy)
            for position, codes in enumerate(appended, start=len(names)):
                values[rows, position] = codes[rows]

        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            list(pool.map(fill_block, range(0, len(values), _BLOCK_ROWS)))  # raises the first error

    def mark_of(self, name: str) -> DecimalMark | None:
        if name in self._table.with_points:
            return "."
        shown = self._mark or self._shown_by(name)
        return shown or self._fitted.get(name) or self._table_mark

    @cached_property
    def _fitted(self) -> dict[str, DecimalMark]:
        """None of the marks if a cell belies one: the file was then saved in another notation."""
        matched = ((self._table.match(name), mark) for name, mark in self._given_as_fitted.items())
        marks = {name: mark for name, mark in matched if name is not None}
        is_belied = any(self._shown_by(name) not in (None, mark) for name, mark in marks.items())
        return {} if is_belied else marks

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
        marks = set(map(self._shown_by, self._table.columns.keys() - self._table.with_points)) - {
            None
        }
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
