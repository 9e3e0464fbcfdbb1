"""The one matrix product, behind every dense layer, convolution and attention, in both passes.

    c[m, n] = addend[m, n] + scale * sum_t a[m, t] b[t, n]

Tables give the offsets of rows and of terms. So a can be a matrix, its transpose, the patches of
images, or several matrices side by side, without being copied. A tile of c stays in registers
during the sum. Lanes hold neighbouring columns n, or, where b is transposed, neighbouring terms t.
"""

from collections.abc import Iterable
from typing import NamedTuple

from fedsim.training.backends.compiled.llvm.emitter import (
    Array,
    Emitter,
    Integers,
    Value,
    Variable,
)
from fedsim.training.backends.compiled.program import kernel

_UNROLLED = 4


class Tile(NamedTuple):
    height: int
    width: int
    """In vectors or, if b is transposed, in numbers."""
    is_transposed: bool
    is_ragged: bool
    """Whether what the lanes run along ends within a vector."""


@kernel
def product(
    k: Emitter,
    c: Array,
    c_rows: Integers,
    addend: Array,
    addend_rows: Integers,
    a: Array,
    a_rows: Integers,
    a_terms: Integers,
    b: Array,
    b_lines: Integers,
    scale: Array,
    rows: Value,
    columns: Value,
    terms: Value,
    batches: Value,
    batch_strides: Integers,
    *,
    form: Tile,
) -> None:
    """`b_lines` has the offsets of b's terms or, if it is transposed, of its columns.

    Tiles must fill the rows and the columns. A ragged one that is not transposed stands alone.
    """
    unit = 1 if form.is_transposed else k.lanes
    length = terms if form.is_transposed else columns
    in_vectors = length / k.lanes * k.lanes if form.is_ragged else length
    last = k.first_lanes(length - in_vectors) if form.is_ragged else None
    for batch in k.range(0, batches):
        out, before, left, right = (
            array + batch * batch_strides[place] for place, array in enumerate((c, addend, a, b))
        )
        for m in k.range(0, rows, form.height):
            lefts = [left + (a_rows + m)[i] for i in range(form.height)]
            for n in k.range(0, columns, form.width * unit):
                sums = [[Variable(k.splat(0)) for _ in range(form.width)] for _ in lefts]
                if form.is_transposed:
                    rights = [right + (b_lines + n)[j] for j in range(form.width)]
                    for t in k.range(0, in_vectors, k.lanes):
                        _add_terms(
                            k, sums, [x.vector(t) for x in lefts], [x.vector(t) for x in rights]
                        )
                    if last is not None:
                        ends = ([x.vector(in_vectors, last) for x in xs] for xs in (lefts, rights))
                        _add_terms(k, sums, *ends)
                else:
                    for t in _unrolled(k, terms):
                        # Lanes past the last column read whatever follows, and are never stored.
                        panel, term = right + n + b_lines[t], a_terms[t]
                        vectors = [panel.vector(j * unit) for j in range(form.width)]
                        _add_terms(k, sums, (k.splat(x[term]) for x in lefts), vectors)
                factor = scale[0] if form.is_transposed else k.splat(scale[0])
                # One row after the other, because the patches of an image overlap.
                for i, row in enumerate(sums):
                    target, added = out + n + (c_rows + m)[i], before + n + (addend_rows + m)[i]
                    for j, total in enumerate(row):
                        if form.is_transposed:
                            target[j] = k.fma(factor, k.sum_of_lanes(total.value), added[j])
                        else:
                            value = k.fma(factor, total.value, added.vector(j * unit))
                            (target + j * unit).store(value, last if j == form.width - 1 else None)


def _unrolled(k: Emitter, count: Value) -> Iterable[Value]:
    whole = count & -_UNROLLED
    for first in k.range(0, whole, _UNROLLED):
        yield from (first + n for n in range(_UNROLLED))
    yield from k.range(whole, count)


def _add_terms(
    k: Emitter, sums: list[list[Variable]], lefts: Iterable[Value], rights: list[Value]
) -> None:
    for left, row in zip(lefts, sums, strict=True):
        for right, total in zip(rights, row, strict=True):
            total.value = k.fma(left, right, total.value)
