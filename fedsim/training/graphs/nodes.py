"""The primitives. Each node is a contiguous array of reals, computed from views of earlier ones.

Truth values are 0 and 1, and integers are whole reals. No node changes another.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedsim.training.graphs.views import Shape, View

Operand = View | float
REDUCTIONS = ("sum", "amax")


class NotCapturedError(Exception):
    """Its text says why, as a clause about the model."""


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Node:
    op: str
    shape: Shape
    inputs: tuple[View, ...] = ()
    options: Any = None
    age: int = field(default_factory=count().__next__)
    """Nodes are computed in this order."""
    derived: dict[object, View] = field(default_factory=dict)
    """So that the same thing is not computed from it twice."""


class Input(NamedTuple):
    name: str
    is_state: bool
    """Whether it is a parameter or a buffer."""


class Assembly(NamedTuple):
    places: tuple[View, ...]
    """Where each input goes."""
    fill: float | None
    """None if the inputs leave no gap."""
    adds: bool
    """Whether they are added, and not written over one another."""


class Contraction(NamedTuple):
    """left[batch, *rows, *terms] and right[batch, *terms, *columns] have so many axes of each."""

    rows: int
    terms: int


class Mask(NamedTuple):
    """That of a step's `call`-th dropout; see `training/dropout.py`."""

    call: int
    rate: float


def leaf(op: str, shape: Sequence[int], options: Any) -> View:
    return View.whole(Node(op, tuple(shape), (), options), shape)


@lru_cache(1024)
def number(value: float) -> View:
    return leaf("number", (), float(value))


def constant(values: Tensor) -> View:
    first = values.reshape(-1)[:1]
    if values.numel() and bool((values == first).all()):
        return number(float(first)).expand(tuple(values.shape))
    return leaf("constant", values.shape, values.detach().contiguous().clone())


def number_in(view: View) -> float | None:
    return view.base.options if view.base.op == "number" else None


def is_state(view: View) -> bool:
    return bool(view.base.op == "input" and view.base.options.is_state)


def _node(op: str, shape: Shape, inputs: Sequence[View], options: Any = None) -> View:
    owner = next((view.base for view in inputs if view.base.op != "number"), None)
    known: dict[object, View] = {} if owner is None else owner.derived
    key = op, shape, *inputs, options
    if key not in known:
        known[key] = View.whole(Node(op, shape, tuple(inputs), options), shape)
    return known[key]


@lru_cache(4096)
def _broadcast(*shapes: Shape) -> Shape:
    return np.broadcast_shapes(*shapes)


def _distinct(view: View) -> int:
    return math.prod([n for n, stride in zip(view.shape, view.strides, strict=True) if stride])


_NEUTRAL = {"add": (0, 0), "mul": (1, 1), "sub": (None, 0), "div": (None, 1)}


def pointwise(op: str, *operands: Operand) -> View:
    """The result lies in memory as the largest operand does, so images keep their channels last."""
    views = [each if isinstance(each, View) else number(each) for each in operands]
    shape = _broadcast(*[view.shape for view in views])
    views = [view.expand(shape) for view in views]
    for side, neutral in enumerate(_NEUTRAL.get(op, ())):
        if neutral is not None and number_in(views[side]) == neutral:
            return views[1 - side]
    strides = zip(*[view.strides for view in views], strict=True)
    computed = tuple([n if any(steps) else 1 for n, steps in zip(shape, strides, strict=True)])
    largest = max(views, key=lambda v: (_distinct(v), v.base.op != "mask", -v.base.age))
    order = largest.memory_order()
    inputs = [View(view.base, computed, *view[2:]).permute(order) for view in views]
    return _node(op, inputs[0].shape, inputs).unpermute(order).expand(shape)


def reduced(op: str, values: View, axes: Iterable[int]) -> View:
    """The axes stay, with the length 1."""
    chosen = {axis % len(values.shape) for axis in axes} if values.shape else set()
    shape = tuple(1 if axis in chosen else n for axis, n in enumerate(values.shape))
    if shape == values.shape:
        return values
    order = values.memory_order()
    result = _node(op, tuple(shape[axis] for axis in order), [values.permute(order)])
    return result.unpermute(order)


def assembled(
    shape: Shape, parts: Iterable[tuple[View, View]], fill: float | None = None, adds: bool = False
) -> View:
    """Each part is a place in an array of this shape, and the values for it."""
    ordered = [
        (place.permute(order), values.permute(order))
        for place, values in parts
        for order in [values.memory_order()]
        if place.size
    ]
    places, inputs = zip(*ordered, strict=True)
    return _node("assemble", shape, inputs, Assembly(places, fill, adds))


def reshaped(view: View, shape: Sequence[int]) -> View:
    if (found := view.reshape(shape)) is not None:
        return found
    copy = assembled(view.shape, [(View.whole(None, view.shape), view)])
    return View.whole(copy.base, shape)


def product(left: View, right: View, rows: int = 1, terms: int = 1) -> View:
    """See `Contraction`. The result is `[batch, *rows, *columns]`."""
    shape = left.shape[: 1 + rows] + right.shape[1 + terms :]
    return _node("product", shape, [left, right], Contraction(rows, terms))


def bounded(indices: View, length: int) -> View:
    """The same, but the run stops if one is out of range."""
    return pointwise("bounded", indices, length)


def rows_at(table: View, indices: View) -> View:
    """Of a matrix, by a vector."""
    shape = indices.shape[0], table.shape[1]
    return _node("gather", shape, [table, bounded(indices, table.shape[0])])


def rows_added(length: int, indices: View, rows: View) -> View:
    """A matrix of zeros, to which each of `rows` is added at its index."""
    return _node("scatter", (length, rows.shape[1]), [rows, bounded(indices, length)])


def in_order(outputs: Iterable[View]) -> tuple[list[Node], Counter[Node]]:
    """The nodes that these need, and how often each is read."""
    uses: Counter[Node] = Counter()
    waiting = list(outputs)
    while waiting:
        node = waiting.pop().base
        uses[node] += 1
        if uses[node] == 1:
            waiting += node.inputs
    return sorted(uses, key=lambda node: node.age), uses


def is_whole(view: View) -> bool:
    """Whether it has each number of its node once."""
    in_memory = view.permute(view.memory_order())
    return in_memory.is_contiguous and view.size == math.prod(view.base.shape)
