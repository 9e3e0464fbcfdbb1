"""A product of views for the one kernel: which way round it is cheapest, and what to copy."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedsim.training.backends.compiled.kernels.product import product
from fedsim.training.backends.compiled.loops import Statement
from fedsim.training.backends.compiled.program import KernelCall
from fedsim.training.backends.compiled.schedule import Schedule
from fedsim.training.backends.compiled.tiles import ProductShape, blocks_of
from fedsim.training.graphs.views import View

_MOST_CALLS = 64
# In multiplications of vectors: copying a number to another layout, and adding up a vector's lanes.
_COPY_COST, _LANES_COST = 1.0, 8


class Product(NamedTuple):
    """target = addend + scale * the sum of left @ right over the pairs.

    See `Contraction` for the views' axes.
    """

    target: View
    lefts: tuple[View, ...]
    """These differ only in where they begin, and so do the `rights`."""
    rights: tuple[View, ...]
    rows: int
    terms: int
    """How many axes each of these has."""
    addend: View | None = None
    scale: View | None = None
    reuses: tuple[int, int] = (1, 1)
    """How many products would share a copy of the left operand, and of the right."""

    @property
    def columns(self) -> int:
        return len(self.target.shape) - 1 - self.rows

    def transposed(self) -> "Product":
        return self._replace(
            target=_swapped(self.target, self.rows),
            lefts=tuple(_swapped(view, self.terms) for view in self.rights),
            rights=tuple(_swapped(view, self.rows) for view in self.lefts),
            rows=self.columns,
            addend=self.addend and _swapped(self.addend, self.rows),
            reuses=self.reuses[::-1],
        )


def multiply(schedule: Schedule, wanted: Product) -> None:
    forms = (False, True) if len(wanted.lefts) == 1 else (False,)
    ways = [(way, by_terms) for way in (wanted, wanted.transposed()) for by_terms in forms]
    way, by_terms = min(ways, key=lambda each: _cost(each[0], each[1], schedule.space.lanes))
    if not _can_write(way):
        sums = schedule.new(way.target.shape)
        _schedule(schedule, way._replace(target=sums, addend=None), by_terms)
        if way.addend is None:
            schedule.copy(way.target, sums)
        elif way.addend == way.target:
            schedule.copy(way.target, sums, "add")
        else:
            schedule.assign(Statement(way.target, "add", (sums, way.addend)))
    else:
        _schedule(schedule, way, by_terms)


def _swapped(view: View, first: int) -> View:
    """The `first` axes after the batch's change places with the others."""
    return view.permute([0, *range(1 + first, len(view.shape)), *range(1, 1 + first)])


def _run(view: View, axes: int) -> int:
    """How many of its last axes, at most so many, lie end to end."""
    length = 1
    for count in range(axes):
        if view.shape[-1 - count] > 1 and view.strides[-1 - count] != length:
            return count
        length *= view.shape[-1 - count]
    return axes


def _lane_axes(way: Product) -> int:
    views = [way.target] if way.addend is None else [way.target, way.addend]
    return min(_run(view, way.columns) for view in views)


def _can_write(way: Product) -> bool:
    """Any further axes of columns take a call for each of their places."""
    split = len(way.target.shape) - _lane_axes(way)
    apart, together = (
        math.prod(s) for s in (way.target.shape[1 + way.rows : split], way.target.shape[split:])
    )
    return apart == 1 or (together > 1 and apart <= _MOST_CALLS)


def _cost(way: Product, by_terms: bool, lanes: int) -> float:
    target, left, right = way.target, way.lefts[0], way.rights[0]
    terms = math.prod(right.shape[1 : 1 + way.terms])
    axes = _lane_axes(way) if _can_write(way) else way.columns
    run = math.prod(target.shape[len(target.shape) - axes :])
    work: float
    if by_terms:
        work = target.size * (-(-terms // lanes) + _LANES_COST)
        copies = (
            _run(left, way.terms) < way.terms,
            _run(_swapped(right, way.terms), way.terms) < way.terms,
        )
    else:
        # A tile of one vector reads a number for each multiplication.
        work = target.size / run * max(-(-run // lanes), 1.2) * terms
        copies = False, _run(right, axes) < axes
    sides = zip(copies, (left, right), way.reuses, strict=True)
    copied = sum(view.size / reuses for is_copied, view, reuses in sides if is_copied)
    return len(way.lefts) * (work + _COPY_COST * copied) + 2 * target.size * (not _can_write(way))


def _schedule(schedule: Schedule, way: Product, by_terms: bool) -> None:
    space, axes = schedule.space, _lane_axes(way)
    lefts, rights = way.lefts, way.rights
    if by_terms:
        pair = lefts[0], _swapped(rights[0], way.terms)
        left, turned = (
            v if _run(v, way.terms) == way.terms else _copied(schedule, v) for v in pair
        )
        lefts, rights = (left,), (_swapped(turned, way.columns),)
    elif _run(rights[0], axes) < axes:
        rights = tuple(_copied(schedule, view) for view in rights)
    split = len(way.target.shape) - axes
    run = way.target.shape[split:]
    zeros = space.constant(np.zeros(space.whole_lines(math.prod(run))))
    addend = way.addend or View.whole(zeros.base, run).expand(way.target.shape)
    way = way._replace(lefts=lefts, rights=rights, addend=addend)
    scale = way.scale or space.constant(np.ones(()))

    def calls() -> Iterator[KernelCall]:
        views = way.target, addend, lefts[0], rights[0]
        shape = ProductShape(
            layouts=tuple(View(None, view.shape, view.strides) for view in views),
            left_starts=tuple(_place(view) - _place(lefts[0]) for view in lefts),
            right_starts=tuple(_place(view) - _place(rights[0]) for view in rights),
            axes=(way.rows, way.terms, axes),
            by_terms=by_terms,
        )
        for block in blocks_of(shape, space.lanes, space.registers, space.dtype.itemsize):
            c, before, a, b = (
                View(view.base, (), (), view.offset + shift)
                for view, shift in zip(views, block.shifts, strict=True)
            )
            added = (c, block.c_rows) if block.addend_rows is None else (before, block.addend_rows)
            operands = c, block.c_rows, *added, a, block.a_rows, block.a_terms, b, block.b_lines
            yield product(*operands, scale, *block.sizes, block.batch_strides, form=block.tile)

    schedule.add([*lefts, *rights, addend], [way.target], calls)


def _copied(schedule: Schedule, view: View) -> View:
    """Matrices that the batch shares are copied once."""
    one = view if view.strides[0] else view.narrow(0, 0, 1)
    return schedule.contiguous(one).expand(view.shape)


def _place(view: View) -> int:
    return int(view.base.place + view.offset)
