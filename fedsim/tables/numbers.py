"""Reading a table's cells as numbers, with either decimal mark."""

import math
import re
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from fedsim.tables.reading import Table

DecimalMark = Literal[".", ","]

_MISSING = frozenset(["", "-", "--", "?", "n/a", "#n/a", "na", "nan", "null", "none"])
# Spreadsheets use a true minus sign, and some group digits with a curly apostrophe.
_TYPOGRAPHY = {"\u2212": "-", "\u2013": "-", "\u2019": "'", "\uff0e": "."}
_ACCOUNTING_NEGATIVE = re.compile(r"^\((.+)\)$|^(.+)-$")
_CURRENCY = re.compile(r"\s*[$€£¥]\s*")


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}' ]\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def parse(cell: str, mark: DecimalMark) -> float | None:
    """The number in `cell` if `mark` is the decimal mark; None if it then holds none."""
    if _NUMBER[mark].fullmatch(cell) is None:
        cell = "".join(map(_plain_character, cell))
        cell = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", _CURRENCY.sub("", cell, count=1))
        if cell.endswith("%"):
            percent = parse(cell[:-1].rstrip(), mark)
            return None if percent is None else percent / 100
        if _NUMBER[mark].fullmatch(cell) is None:
            return None
    grouping = "," if mark == "." else "."
    return float(cell.replace(grouping, "").replace(" ", "").replace("'", "").replace(mark, "."))


def _plain_character(character: str) -> str:
    if character.isspace():
        return " "
    if character.isdecimal():
        return str(int(character))
    return _TYPOGRAPHY.get(character, character)


def is_number(cell: str) -> bool:
    return parse(cell, ".") is not None or parse(cell, ",") is not None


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
        values: dict[str, float] = {}
        for cell in dict.fromkeys(cells):
            value = math.nan if is_missing(cell) else parse(cell, mark or ".")
            if value is None or math.isinf(value):
                place = self._table.place(name, cells.index(cell))
                reading = (
                    f" with '{mark}' as the decimal mark"
                    if value is None and is_number(cell)
                    else ""
                )
                raise InputError(f"{place}: '{cell}' is not a finite number{reading}. {remedy}")
            if mark is None and not is_missing(cell) and self._is_ambiguous(cell):
                raise InputError(
                    f"{self._table.place(name, cells.index(cell))}: '{cell}' could be "
                    f"{parse(cell, '.'):g} or {parse(cell, ','):g}. {self._how_to_set_mark}"
                )
            values[cell] = value
        return np.array([values[cell] for cell in cells])

    def _is_ambiguous(self, cell: str) -> bool:
        # Where a comma is the decimal mark, spreadsheets separate cells with semicolons.
        plain_point = "," not in cell and self._table.delimiter != ";"
        return not plain_point and parse(cell, ".") != parse(cell, ",")

    @cached_property
    def _table_mark(self) -> DecimalMark | None:
        marks = {_evidence(cells) for cells in self._table.columns.values()} - {None}
        return marks.pop() if len(marks) == 1 else None


def _evidence(cells: tuple[str, ...]) -> DecimalMark | None:
    """The mark of the first cell that is a number with one mark and not with the other."""
    for cell in cells:
        if "." in cell or "," in cell:
            with_point, with_comma = parse(cell, "."), parse(cell, ",")
            if (with_point is None) != (with_comma is None):
                return "," if with_point is None else "."
    return None
