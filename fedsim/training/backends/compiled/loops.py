"""Loops over statements of one shape: fusing them, and choosing the axis for the lanes."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fedsim.core.randomness import hashed
from fedsim.training.backends.compiled.kernels import memory
from fedsim.training.backends.compiled.kernels.loops import LoopForm, fused_loop
from fedsim.training.backends.compiled.program import Argument, Buffer, KernelCall
from fedsim.training.backends.compiled.workspace import Workspace
from fedsim.training.dropout import PURPOSE, threshold_and_scale
from fedsim.training.graphs.nodes import REDUCTIONS, Node
from fedsim.training.graphs.views import Shape, View, merged_axes

_MOST_STATEMENTS = 24
_LONGEST_UNROLLED = 3
_LONGEST_SUM = 128
# Reading lanes one by one costs about as much as so many whole vectors.
_STRIDED_COST = 12


class Statement(NamedTuple):
    """The views have one shape. An argument's base is a buffer, or a node of a number or a mask."""

    target: View
    op: str
    arguments: tuple[View, ...]
    how: str = "set"
    """Or "add"; or a reduction over the axes along which the target is broadcast."""


@dataclass(eq=False)
class Loop:
    statements: list[Statement]
    position: float | None = None
    """Among the steps. It has none while it waits to be fused with its one reader."""

    @property
    def reads(self) -> list[View]:
        known = self._known()
        return [view for each in self.statements for view in each.arguments if view not in known]

    def absorb(self, later: "Loop") -> bool:
        """Take over its statements, if each reads from this loop only the place that it is at."""
        shapes = [loop.statements[0].target for loop in (self, later)]
        count = len(self.statements) + len(later.statements)
        if shapes[0].size != shapes[1].size or count > _MOST_STATEMENTS or later._is_transposition:
            return False
        both = self.statements + later.statements
        if shapes[0].shape != shapes[1].shape:
            both = _reshaped(both, shapes[0].shape) or _reshaped(both, shapes[1].shape)
        first, second = Loop(both[: len(self.statements)]), both[len(self.statements) :]
        known, written = first._known(), {each.target.base for each in first.statements}
        reads = (view for each in second for view in each.arguments if view.base in written)
        reduced = {_broadcast_axes(each.target) for each in both if each.how in REDUCTIONS}
        if not both or self._is_transposition or len(reduced) > 1 or not known.issuperset(reads):
            return False
        self.statements = both
        return True

    def results(self, needed: Container[Buffer]) -> list[Statement]:
        """The others stay in registers."""
        return [s for s in self.statements if s.target.base in needed]

    def calls(self, space: Workspace, needed: Container[Buffer], batch: int) -> list[KernelCall]:
        first = self.statements[0]
        if self._is_transposition:
            return [_transposition(first.target, first.arguments[0])]
        operands: list[View] = []
        values: list[tuple[Any, ...]] = []
        places: dict[View, int] = {}
        results = []
        for target, op, arguments, how in self.statements:
            for view in arguments:
                if view not in places:
                    places[view] = len(values)
                    values.append(("read", len(operands)))
                    operands.append(view)
            values.append((op, *[places[view] for view in arguments]))
            if how == "set":
                places[target] = len(values) - 1
            if target.base in needed:
                results.append((how, len(operands), len(values) - 1))
                operands.append(target)
        kinds = tuple([v.base.op if type(v.base) is Node else "" for v in operands])
        layout = first.target.shape, tuple([view.strides for view in operands])
        form, lengths, strides = _form(*layout, kinds, tuple(values), tuple(results), space.lanes)
        given: list[Argument] = [space.flag, *lengths]
        for view, kind, steps in zip(operands, kinds, strides, strict=True):
            if kind == "number":
                given.append(view.base.options)
            else:
                given += [*(_mask(view, space, batch) if kind else [view]), *steps]
        return [fused_loop(*given, form=form)]

    def _known(self) -> set[View]:
        return {each.target for each in self.statements if each.how == "set"}

    @property
    def _is_transposition(self) -> bool:
        target, op, arguments, how = self.statements[0]
        if (op, how, len(self.statements)) != ("copy", "set", 1) or type(arguments[0].base) is Node:
            return False
        return _transposed_axes(target.shape, target.strides, arguments[0].strides) is not None


def _broadcast_axes(view: View) -> tuple[bool, ...]:
    return tuple([n > 1 and not stride for n, stride in zip(view.shape, view.strides, strict=True)])


def _reshaped(statements: list[Statement], shape: Shape) -> list[Statement]:
    """None of them, if that takes a copy."""
    found = []
    for target, op, arguments, how in statements:
        views = [view.reshape(shape) for view in (target, *arguments)]
        known = [view for view in views if view is not None]
        if len(known) < len(views):
            return []
        found.append(Statement(known[0], op, tuple(known[1:]), how))
    return found


def _merged(
    shape: Shape, strides: list[Shape], key: Callable[[int], Any]
) -> list[tuple[int, Shape]]:
    order = sorted(range(len(shape)), key=key)
    lengths, *steps = (tuple(values[axis] for axis in order) for values in (shape, *strides))
    return merged_axes(lengths, steps)


@lru_cache(4096)
def _form(
    shape: Shape,
    strides: tuple[Shape, ...],
    kinds: tuple[str, ...],
    values: tuple[tuple[Any, ...], ...],
    results: tuple[tuple[str, int, int], ...],
    lanes: int,
) -> tuple[LoopForm, list[int], list[Shape]]:
    """The kernel's form, the lengths of its axes, and each operand's strides along them."""
    totals = [operand for how, operand, _ in results if how in REDUCTIONS]
    in_memory = [place for place, kind in enumerate(kinds) if not kind]
    lead = max((strides[place] for place in in_memory), key=np.count_nonzero)
    axes = _merged(shape, list(strides), lambda axis: -lead[axis]) or [(1, (1,) * len(kinds))]

    def is_reduced(axis: tuple[int, Shape]) -> bool:
        return bool(totals) and not axis[1][totals[0]]

    def cost(place: int) -> float:
        length, steps = axes[place]
        each = sum(_STRIDED_COST if steps[operand] > 1 else 1 for operand in in_memory)
        return (each + len(values) / 4) * -(-length // lanes) / length

    chosen = axes.pop(min(range(len(axes)), key=cost))
    kept, reduced = ([axis for axis in axes if is_reduced(axis) == side] for side in (False, True))
    (reduced if is_reduced(chosen) else kept).append(chosen)
    if len(reduced) == 1:
        reduced = _in_blocks(*reduced[0], lanes if is_reduced(chosen) else 1)
    nest, lanes_axis = kept + reduced, len(kept) - 1 + len(reduced) * is_reduced(chosen)
    along = ("scalar", "vector", "strided")
    form = LoopForm(
        axes=tuple(
            n if n <= _LONGEST_UNROLLED and len(nest) - 3 <= place != lanes_axis and place else 0
            for place, (n, _) in enumerate(nest)
        ),
        lanes_axis=lanes_axis,
        first_reduced=len(kept),
        has_whole_vectors=chosen[0] >= lanes,
        is_ragged=chosen[0] % lanes > 0,
        operands=tuple(k or along[min(step, 2)] for k, step in zip(kinds, chosen[1], strict=True)),
        values=values,
        results=results,
    )
    return form, [n for n, _ in nest], list(zip(*(steps for _, steps in nest), strict=True))


def _in_blocks(length: int, steps: Shape, unit: int) -> list[tuple[int, Shape]]:
    """A long sum as one of shorter ones, each of whole units, if its length has such a factor."""
    blocks = range(_LONGEST_SUM * unit, _LONGEST_SUM * unit // 16, -unit)
    block = next((n for n in blocks if not length % n), length)
    outer = length // block, tuple([block * step for step in steps])
    return [outer, (block, steps)] if length > 4 * _LONGEST_SUM * unit else [(length, steps)]


def _mask(view: View, space: Workspace, batch: int) -> list[Argument]:
    call, rate = view.base.options
    (salt,) = hashed(call, PURPOSE).view(np.int64).tolist()
    threshold, scale = threshold_and_scale(rate)
    per_sample = View.whole(None, view.base.shape).size // batch
    return [space.step, salt, threshold, float(scale), view.offset, per_sample]


@lru_cache(4096)
def _transposed_axes(shape: Shape, to: Shape, by: Shape) -> list[tuple[int, Shape]] | None:
    """The source's contiguous axis, the target's and then the others, if those are two."""
    axes = _merged(shape, [to, by], lambda axis: -to[axis])
    ends = [[axis for axis in axes if axis[1][side] == 1 and axis[0] > 1] for side in (1, 0)]
    if not all(ends) or ends[0][0] == ends[1][0] or ends[0][0][0] * ends[1][0][0] < 24:
        return None
    others = list(axes)
    for end in ends:
        others.remove(end[0])
    return [ends[0][0], ends[1][0], *others]


def _transposition(target: View, source: View) -> KernelCall:
    axes = _transposed_axes(target.shape, target.strides, source.strides)
    assert axes is not None
    (columns, (target_pitch, _)), (rows, (_, source_pitch)), *others = axes
    outer = [number for length, steps in others for number in (length, *steps)]
    sides = target, target_pitch, source, source_pitch
    return memory.transpose(*sides, rows, columns, *outer, form=len(others))
