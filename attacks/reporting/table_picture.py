"""A table's recovered rows as text, each under its true row."""

import math
from itertools import islice
from pathlib import Path

from fedsim.core.figures import COLOURS, new_figure, save_figure
from fedsim.data.samples import Samples

from ..assessment.table_rows import Cell, as_rows
from ..cases.space import InputSpace
from ..cases.whole_rows import RowMeasure

MOST_ROWS, _MOST_COLUMNS, _LONGEST_CELL = 12, 16, 20
_INCHES_A_CHARACTER, _INCHES_A_LINE, _LEAST_WIDTH = 0.075, 0.22, 6
_RIGHT, _WRONG = (f"{colour}55" for colour in (COLOURS[5], COLOURS[4]))


def draw_table(
    found: Samples,
    truth: Samples | None,
    space: InputSpace,
    measure: RowMeasure,
    title: str,
    path: Path,
) -> None:
    """`truth` has the partner of each row that was found."""
    rows = as_rows(space, found.inputs)
    names = [name for name in rows[0] if space.spec.categories.get(name) != ()]
    if len(names) > _MOST_COLUMNS:
        title += f", {_MOST_COLUMNS} of {len(names):,} columns"
        names = names[:_MOST_COLUMNS]
    kinds, colours = ["found"] * len(rows), None
    if truth is not None:
        pairs = zip(as_rows(space, truth.inputs), rows, strict=True)
        kinds, rows = ["true", "found"] * len(rows), [row for pair in pairs for row in pair]
        colours = []
        compared = islice(measure.by_column(truth.inputs, found.inputs), len(names))
        for right in zip(*(column.diagonal() for column in compared), strict=True):
            shades = [_RIGHT if is_right else _WRONG for is_right in right]
            colours += [["white"] * (1 + len(names)), ["white", *shades]]
    columns = [_texts([row[name] for row in rows]) for name in names]
    header, lines = ["", *map(_shortened, names)], list(zip(kinds, *columns, strict=True))
    widths = [2 + max(map(len, column)) for column in zip(header, *lines, strict=True)]
    inches = (
        max(_LEAST_WIDTH, _INCHES_A_CHARACTER * sum(widths)),
        0.8 + _INCHES_A_LINE * (len(lines) + 1),
    )
    title += "" if truth is None else ". Blue cells are right, and orange ones wrong"
    with new_figure(inches, title, points=8) as figure:
        axes = figure.subplots()
        axes.set_axis_off()
        table = axes.table(lines, colours, colLabels=header, colWidths=widths, bbox=(0, 0, 1, 1))
        table.auto_set_font_size(False)
        for (line, _), cell in table.get_celld().items():
            cell.set(edgecolor="0.85")
            cell.set_text_props(ha="center", weight="normal" if line else "bold")
    save_figure(figure, path)


def _texts(column: list[Cell]) -> list[str]:
    """Numbers get four digits of the column's largest, which hides the rounding of its scaling."""
    largest = max((abs(cell) for cell in column if not isinstance(cell, str)), default=0)
    decimals = max(0, 3 - math.floor(math.log10(largest))) if 0 < largest < math.inf else 0
    return [_shortened(c if isinstance(c, str) else f"{c:z,.{decimals}f}") for c in column]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 1]}\u2026"
