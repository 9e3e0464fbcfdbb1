"""The kernel of a fused loop: pointwise operations and reductions, in one pass over memory.

Lengths, strides and numbers are its arguments, so that one kernel serves many shapes.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fedsim.core.randomness import GOLDEN_GAMMA, SPLITMIX_ROUNDS, SPLITMIX_SHIFT
from fedsim.training.backends.compiled.kernels import functions
from fedsim.training.backends.compiled.llvm.emitter import (
    LONG,
    WORD,
    Array,
    Emitter,
    Rest,
    Value,
    Variable,
)
from fedsim.training.backends.compiled.program import kernel
from fedsim.training.dropout import MASK_BITS, MASK_ROUNDS


class LoopForm(NamedTuple):
    axes: tuple[int, ...]
    """Outermost first. One that is unrolled has its length here, and the others have 0."""
    lanes_axis: int
    first_reduced: int
    """This axis and those inside it are reduced. The axis of the lanes is one or the last kept."""
    has_whole_vectors: bool
    is_ragged: bool
    operands: tuple[str, ...]
    """Along the lanes each is "vector", "scalar" or "strided"; or it is "number" or "mask"."""
    values: tuple[tuple[Any, ...], ...]
    """Each is an operation with the places of earlier values, or "read" with an operand's."""
    results: tuple[tuple[str, int, int], ...]
    """Each is "set", "add", "sum" or "amax", with the places of an operand and of a value."""


def _larger(k: Emitter, x: Value, y: Value) -> Value:
    return k.where((x < y) | y.is_nan(), y, x)


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, *operands: function(*operands)


def _of_llvm(name: str) -> Callable[..., Value]:
    return lambda k, *operands: k.math(name, *operands)


_OWN = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf")
_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: _plain(getattr(operator, name)) for name in ("add", "sub", "mul", "neg", "lt", "le")},
    **{name: getattr(functions, name) for name in _OWN},
    **{name: _of_llvm(name) for name in ("sqrt", "sin", "cos", "floor", "trunc", "pow")},
    "copy": lambda _, x: x,
    "abs": _of_llvm("fabs"),
    "div": _plain(operator.truediv),
    "eq": _plain(Value.equals),
    "ne": lambda _, x, y: ~x.equals(y),
    "maximum": _larger,
    "minimum": lambda k, x, y: k.where((x > y) | y.is_nan(), y, x),
}
_REDUCTIONS = {"sum": (0.0, _plain(operator.add)), "amax": (-math.inf, _larger)}


@kernel
def fused_loop(k: Emitter, given: Rest, *, form: LoopForm) -> None:
    """The arguments are the flag of faults, the lengths, and then those of each operand."""
    _Loop(k, given, form).emit()


class _Loop:
    def __init__(self, k: Emitter, given: Rest, form: LoopForm) -> None:
        self._k, self._form, self._flag = k, form, given.reals()
        self._lengths = [given.integer() for _ in form.axes]
        self._starts: dict[int, Any] = {}
        """An operand's memory or, for a mask, its place."""
        self._strides: dict[int, list[Value]] = {}
        self._fixed: dict[int, Any] = {}
        for place, kind in enumerate(form.operands):
            if kind == "number":
                self._fixed[place] = k.splat(given.double().to(k.real))
                continue
            if kind == "mask":
                self._fixed[place] = mask = _Mask(k, given)
            self._starts[place] = mask.first if kind == "mask" else given.reals()
            self._strides[place] = [given.integer() for _ in form.axes]
        self._totals: dict[int, Variable] = {}

    def emit(self) -> None:
        self._nest(0, self._starts, None)

    def _nest(self, axis: int, at: dict[int, Any], mask: Value | None) -> None:
        k, form = self._k, self._form
        # Each reduced loop has a total of its own, so that a long sum loses few digits.
        is_inner_loop = form.first_reduced < axis < len(form.axes) and not form.axes[axis]
        has_totals, outer = axis == form.first_reduced or is_inner_loop, dict(self._totals)
        reductions = [r for r in form.results if r[0] in _REDUCTIONS and has_totals]
        for how, operand, _ in reductions:
            self._totals[operand] = Variable(k.splat(_REDUCTIONS[how][0]))
        if axis == len(form.axes):
            self._compute(at, mask)
        else:
            for index, lanes in self._indices(axis):
                inner = {o: start + index * self._stride(o, axis) for o, start in at.items()}
                self._nest(axis + 1, inner, mask if lanes is None else lanes)
        for how, operand, _ in reductions:
            total = self._totals[operand].value
            if is_inner_loop:
                outer[operand].value = _REDUCTIONS[how][1](k, outer[operand].value, total)
                self._totals[operand] = outer[operand]
            elif form.lanes_axis >= axis:
                at[operand][0] = k.over_lanes(lambda x, y: _REDUCTIONS[how][1](k, x, y), total)  # noqa: B023
            else:
                self._store(operand, at, total, mask)

    def _stride(self, operand: int, axis: int) -> Value | int:
        known = {"vector": 1, "scalar": 0} if axis == self._form.lanes_axis else {}
        return known.get(self._form.operands[operand], self._strides[operand][axis])

    def _indices(self, axis: int) -> Iterator[tuple[Value, Value | None]]:
        """Each comes with the mask of its lanes, if it is that of a ragged end."""
        k, form, length = self._k, self._form, self._lengths[axis]
        if axis != form.lanes_axis:
            unrolled = [k.constant(index) for index in range(form.axes[axis])]
            yield from ((index, None) for index in unrolled or k.range(0, length))
            return
        in_vectors = length & -k.lanes if form.has_whole_vectors else k.constant(0)
        if form.has_whole_vectors:
            yield from ((index, None) for index in k.range(0, in_vectors, k.lanes))
        if form.is_ragged:
            yield in_vectors, k.first_lanes(length - in_vectors)

    def _compute(self, at: dict[int, Any], mask: Value | None) -> None:
        k, form, values = self._k, self._form, list[Value]()
        for name, *places in form.values:
            if name == "read":
                values.append(self._read(places[0], at, mask))
                continue
            operands = [values[place] for place in places]
            if name == "where":
                condition = operands[0] if operands[0].is_truth else ~operands[0].equals(0)
                values.append(k.where(condition, *map(self._real, operands[1:])))
            elif name == "bounded":
                values.append(self._bounded(*map(self._real, operands)))
            else:
                values.append(_OPERATIONS[name](k, *map(self._real, operands)))
        for how, operand, place in form.results:
            value = self._real(values[place])
            if how in _REDUCTIONS:
                (neutral, combine), total = _REDUCTIONS[how], self._totals[operand]
                if mask is not None and form.lanes_axis >= form.first_reduced:
                    value = k.where(mask, value, neutral)
                total.value = combine(k, total.value, value)
            else:
                value = value + self._read(operand, at, mask) if how == "add" else value
                self._store(operand, at, value, mask)

    def _real(self, value: Value) -> Value:
        return self._k.where(value, 1, 0) if value.is_truth else value

    def _bounded(self, index: Value, length: Value) -> Value:
        k, is_inside = self._k, (index >= 0) & (index < length)
        with k.when(k.over_lanes(Value.__or__, ~is_inside & self._active)):
            self._flag[0] = 1
        return k.where(is_inside, index, 0)

    def _read(self, operand: int, at: dict[int, Any], mask: Value | None) -> Value:
        k, kind = self._k, self._form.operands[operand]
        self._active = k.first_lanes(k.constant(k.lanes)) if mask is None else mask
        value: Value
        if kind == "number":
            value = self._fixed[operand]
        elif kind == "scalar":
            value = k.splat(at[operand][0])
        elif kind == "vector":
            value = at[operand].vector(0, mask)
        elif kind == "strided":
            value = at[operand].gather(self._strides[operand][self._form.lanes_axis], self._active)
        else:
            value = self._fixed[operand].at(
                at[operand], self._strides[operand][self._form.lanes_axis]
            )
        return value

    def _store(self, operand: int, at: dict[int, Array], value: Value, mask: Value | None) -> None:
        if self._form.operands[operand] == "strided":
            stride = self._strides[operand][self._form.lanes_axis]
            every = self._k.first_lanes(self._k.constant(self._k.lanes))
            at[operand].scatter(stride, value, every if mask is None else mask)
        else:
            at[operand].store(value, mask)


class _Mask:
    """That of `training/dropout.py`. Hashing it again is cheaper than storing it."""

    def __init__(self, k: Emitter, given: Rest) -> None:
        step, salt, threshold, scale = (
            given.reals(LONG),
            given.integer(),
            given.integer(),
            given.double(),
        )
        self.first = given.integer() + step[1] * given.integer()
        """Earlier slices of the batch have had the places before."""
        key = (step[0] ^ salt) + _signed(GOLDEN_GAMMA, 64)
        for shift, factor in SPLITMIX_ROUNDS:
            key = (key ^ (key >> shift)) * _signed(factor, 64)
        key ^= key >> SPLITMIX_SHIFT
        self._halves: list[Value | int] = [k.splat(key.to(WORD)), k.splat((key >> 32).to(WORD)), 0]
        self._k, self._threshold, self._scale = k, threshold.to(WORD), scale.to(k.real)

    def at(self, place: Value, stride: Value) -> Value:
        k = self._k
        bits = k.places(k.constant(0)) * stride.to(WORD) + place.to(WORD)
        for half, (factor, shift) in zip(self._halves, MASK_ROUNDS, strict=True):
            bits = (bits ^ half) * _signed(factor, 32)
            bits ^= bits >> shift
        return k.where((bits >> (32 - MASK_BITS)) >= self._threshold, self._scale, 0)


def _signed(number: int, bits: int) -> int:
    return number - (number >> (bits - 1) << bits)
