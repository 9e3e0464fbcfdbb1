"""A table's rows in its own columns, units and categories."""

import math
from statistics import fmean

from torch import Tensor

from ..cases.space import InputSpace

Cell = float | str
Row = dict[str, Cell]


def as_rows(space: InputSpace, inputs: Tensor) -> list[Row]:
    spec, values = space.spec, space.to_original_units(inputs.double())
    start = len(spec.axes) - spec.indicators
    columns: dict[str, list[Cell]] = dict(zip(spec.axes[:start], values.T.tolist(), strict=False))
    for name, levels in spec.categories.items():
        indicators = values[:, start : (start := start + len(levels))]
        columns[name] = [levels[row.argmax()] if row.sum() >= 0.5 else "" for row in indicators]
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def with_targets(rows: list[Row], space: InputSpace, targets: Tensor) -> list[Row]:
    """`targets` are in their own units."""
    spec = space.spec
    names = [name + "_" * (name in rows[0]) for name in spec.targets or ["label"]]
    cells = [[spec.classes[n]] for n in targets.tolist()] if spec.classes else targets.tolist()
    whole = (
        row | dict(zip(names, own, strict=False)) for row, own in zip(rows, cells, strict=True)
    )
    return list(map(readable, whole))


def readable(row: Row) -> Row:
    """Rounded to six digits, as a person would read it."""
    return {name: _readable(cell) for name, cell in row.items()}


def score_columns(
    found: list[Row], blind: list[list[Row]], truth: list[Row]
) -> dict[str, dict[str, float]]:
    """A category's accuracy or a number's mean absolute error, and the best blind one.

    Each list of rows is in the order of the truth.
    """
    scores = {}
    for name, cell in truth[0].items():
        own, *others = (
            fmean(_compare(a[name], b[name]) for a, b in zip(rows, truth, strict=True))
            for rows in (found, *blind)
        )
        scores[name] = (
            {"accuracy": own, "blind_accuracy": max(others)}
            if isinstance(cell, str)
            else {"error": own, "blind_error": min(others)}
        )
    return scores


def _compare(guess: Cell, truth: Cell) -> float:
    if isinstance(guess, str) or isinstance(truth, str):
        return guess == truth
    return math.fabs(guess - truth)


def _readable(cell: Cell) -> Cell:
    return cell if isinstance(cell, str) else float(f"{cell:.{max(6, len(f'{cell:.0f}'))}g}")
