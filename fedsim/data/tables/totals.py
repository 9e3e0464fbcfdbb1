"""Recognising the row of sums or means that a spreadsheet has below its data."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedsim.core.storage.text_files import fold
from fedsim.data.tables.notation import DecimalMark, parse

if TYPE_CHECKING:
    from fedsim.data.tables.cells import Cells

_CAPTION = re.compile(
    r"(grand |overall )?(totals?|sums?|means?|averages?|totale|totaal|summe|gesamt|suma|somme"
    r"|итого|合计|合計):?"
)
_MARKS: tuple[DecimalMark, ...] = (".", ",")


def ends_with_totals(columns: Sequence["Cells"]) -> bool:
    """The last row must both say so and add up, since "total" may be a category."""
    last = len(columns[0]) - 1
    is_captioned = any(
        _CAPTION.fullmatch(fold(cells[last])) and cells.among([cells[last]]).sum() == 1
        for cells in columns
    )
    return is_captioned and any(_adds_up(cells, mark) for cells in columns for mark in _MARKS)


def _adds_up(cells: "Cells", mark: DecimalMark) -> bool:
    if not (total := parse(cells[len(cells) - 1], mark)):
        return False
    *values, _ = (value for cell in cells if (value := parse(cell, mark)) is not None)
    sums = (sum(values), sum(values) / len(values)) if len(set(values)) > 1 else ()
    return any(math.isclose(total, candidate, rel_tol=1e-3) for candidate in sums)
