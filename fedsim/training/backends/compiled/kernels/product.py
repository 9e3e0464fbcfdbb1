"""The one matrix product, behind every dense layer and convolution, forward and backward.

    c[m, n] = addend + scale * sum_t a[m, t] b[t, n]

Tables give the offsets of c's rows, and of a's rows and terms. So a can be a matrix, its transpose,
or the patches of images, without being copied. A tile of c stays in registers during the sum.
Lanes hold neighbouring columns n, or, where b is stored transposed, neighbouring terms t.
"""

from collections.abc import Iterator
from functools import partial

from fedsim.training.backends.compiled.llvm.emitter import (
    Array,
    Double,
    Emitter,
    Integers,
    Value,
    Variable,
)
from fedsim.training.backends.compiled.program import kernel

_TILE_ROWS = 6
# A tile of one vector needs more rows, or each multiplication would wait for the one before.
_NARROW_TILE_ROWS = 8


def _product(
    k: Emitter,
    c: Array,
    c_rows: Integers,
    a: Array,
    a_rows: Integers,
    a_terms: Integers,
    b: Array,
    b_pitch: Value,
    rows: Value,
    columns: Value,
    terms: Value,
    scale: Double,
    first_row: Array,
    accumulates: Value,
    column_block: Value,
    term_block: Value,
    *,
    transposed: bool,
) -> None:
    """The addend is c itself if `accumulates`, and otherwise `first_row` for every row.

    A block of b, `term_block` by `column_block`, stays in the cache while all rows of a pass by.
    """
    widest, unit = k.registers // 8, 1 if transposed else k.lanes
    for column in k.range(0, columns, column_block):
        units = k.minimum(columns - column, column_block) / unit
        for term in k.range(0, terms, term_block):
            keeps = k.where(term > 0, 1, accumulates)
            addend = Array(k, k.builder.select((keeps > 0).raw, c.raw, first_row.raw), k.real)
            own_a = a + term if transposed else a
            depth = k.minimum(terms - term, term_block)
            for first, tiles, width in _even_parts(k, units, k.constant(widest)):
                n = column + first * unit
                own_b = b + (n * b_pitch + term if transposed else term * b_pitch + n)
                is_narrow = width.equals(0 if transposed else 1)
                tallest = k.where(is_narrow, k.constant(_NARROW_TILE_ROWS), _TILE_ROWS)
                for m, stack, height in _even_parts(k, rows, tallest):
                    arguments = (c + n, c_rows + m, own_a, a_rows + m, a_terms + term, own_b)
                    counts = (b_pitch, stack * height, tiles * width * unit, depth)
                    finish = (scale.to(k.real), addend + n, keeps)
                    for shape in _tile_shapes(widest, transposed):
                        with k.when((height * 8 + width).equals(shape[0] * 8 + shape[1])):
                            body = partial(_tiles, shape=shape, transposed=transposed)
                            k.call_apart(body, *arguments, *counts, *finish)


def _tile_shapes(widest: int, transposed: bool) -> Iterator[tuple[int, int]]:
    for width in range(1, widest + 1):
        tallest = _NARROW_TILE_ROWS if width == 1 and not transposed else _TILE_ROWS
        yield from ((height, width) for height in range(1, tallest + 1))


def _even_parts(k: Emitter, total: Value, largest: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Cut `total` into the fewest parts, of two sizes. For each size: start, parts and size."""
    parts = (total + largest - 1) / largest
    size = total / parts
    longer = total - parts * size
    for second in k.range(k.where(longer > 0, k.constant(0), 1), 2):
        count = k.where(second > 0, parts - longer, longer)
        yield second * longer * (size + 1), count, size + 1 - second


def _tiles(
    k: Emitter,
    c: Array,
    c_rows: Array,
    a: Array,
    a_rows: Array,
    a_terms: Array,
    b: Array,
    b_pitch: Value,
    rows: Value,
    columns: Value,
    terms: Value,
    scale: Value,
    addend: Array,
    addend_has_rows: Value,
    *,
    shape: tuple[int, int],
    transposed: bool,
) -> None:
    (height, width), unit = shape, 1 if transposed else k.lanes
    for m in k.range(0, rows, height):
        lefts = [a + (a_rows + m)[i] for i in range(height)]
        for n in k.range(0, columns, width * unit):
            sums = [[Variable(k.splat(0)) for _ in range(width)] for _ in range(height)]
            for t in k.range(0, terms, k.lanes if transposed else 1):
                if transposed:
                    rights = [(b + (n + j) * b_pitch).vector(t) for j in range(width)]
                else:
                    panel, term = b + n + t * b_pitch, a_terms[t]
                    rights = [panel.vector(j * unit) for j in range(width)]
                for left, row in zip(lefts, sums, strict=True):
                    factor = left.vector(t) if transposed else k.splat(left[term])
                    for right, total in zip(rights, row, strict=True):
                        total.value = k.fma(factor, right, total.value)
            factor = scale if transposed else k.splat(scale)
            # One row after the other, because the patches of an image overlap.
            for i, row in enumerate(sums):
                offset = (c_rows + m)[i]
                target, before = c + n + offset, addend + n + offset * addend_has_rows
                for j, total in enumerate(row):
                    if transposed:
                        target[j] = k.fma(factor, k.sum_of_lanes(total.value), before[j])
                    else:
                        target[j * unit] = k.fma(factor, total.value, before.vector(j * unit))


product = kernel(partial(_product, transposed=False), "product")
product_with_transpose = kernel(partial(_product, transposed=True), "product_with_transpose")
