"""Cutting a product into blocks that stay in the cache, and those into tiles that fit registers."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from fedsim.training.backends.compiled.kernels.product import Tile
from fedsim.training.backends.compiled.program import Memory
from fedsim.training.graphs.views import Shape, View, merged_axes

_TILE_ROWS = 6
# A tile of one vector needs more rows, or each multiplication would wait for the one before.
_NARROW_TILE_ROWS = 8
# A block of the right operand should stay in the second-level cache.
_BLOCK_BYTES = 128 * 2**10
_LONGEST_RUN = 1024


class ProductShape(NamedTuple):
    layouts: tuple[View, ...]
    """Of c, the addend, a and b."""
    left_starts: Shape
    right_starts: Shape
    """Where each of the matrices begins that lie side by side along the terms."""
    axes: tuple[int, int, int]
    """How many there are of rows and of terms, and how many of the columns' lie end to end."""
    by_terms: bool


class Block(NamedTuple):
    """One call of the kernel."""

    tile: Tile
    shifts: Shape
    """How far into each operand it begins."""
    c_rows: Memory
    addend_rows: Memory | None
    """None if it adds to what an earlier block has left in c."""
    a_rows: Memory
    a_terms: Memory
    b_lines: Memory
    sizes: Shape
    batch_strides: Memory


@lru_cache(512)
def blocks_of(shape: ProductShape, lanes: int, registers: int, itemsize: int) -> list[Block]:
    (c, addend, a, b), (row_axes, term_axes, lane_axes) = shape.layouts, shape.axes
    rows, apart = np.s_[1 : 1 + row_axes], np.s_[1 + row_axes : len(c.shape) - lane_axes]
    c_rows, addend_rows, a_rows = (_offsets(view, rows) for view in (c, addend, a))
    a_terms = _offsets(a, np.s_[1 + row_axes :], shape.left_starts)
    b_terms = _offsets(b, np.s_[1 : 1 + term_axes], shape.right_starts)
    split, by_terms = len(b.shape) - lane_axes, shape.by_terms
    b_columns, b_apart = _offsets(b, np.s_[split:]), _offsets(b, np.s_[1 + term_axes : split])
    columns, terms = len(b_columns), len(a_terms)
    run = min(terms if by_terms else columns, _LONGEST_RUN)
    across = min(_BLOCK_BYTES // (itemsize * run), _LONGEST_RUN // 2)
    column_block, term_block = (across, run) if by_terms else (run, across)
    corners = np.stack([_offsets(c, apart), _offsets(addend, apart), b_apart], axis=1).tolist()
    blocks = []
    for (to_c, to_addend, to_b), column, term in product(
        corners, range(0, columns, column_block), range(0, terms, term_block)
    ):
        depth, unit = min(terms - term, term_block), 1 if by_terms else lanes
        batch_strides = np.array([view.strides[0] for view in (c, c if term else addend, a, b)])
        for first, extent, width, is_ragged in _strips(
            min(columns - column, column_block), unit, registers // 8
        ):
            n, tallest = column + first, _NARROW_TILE_ROWS if width == 1 else _TILE_ROWS
            blocks += [
                Block(
                    tile=Tile(
                        height, width, by_terms, depth % lanes > 0 if by_terms else is_ragged
                    ),
                    shifts=(
                        to_c + n,
                        to_addend + n,
                        term * by_terms,
                        to_b + (term if by_terms else n),
                    ),
                    c_rows=c_rows[m:],
                    addend_rows=None if term else addend_rows[m:],
                    a_rows=a_rows[m:],
                    a_terms=a_terms[term:],
                    b_lines=b_columns[n:] if by_terms else b_terms[term:],
                    sizes=(count, extent, depth, c.shape[0]),
                    batch_strides=batch_strides,
                )
                for m, count, height in _even_parts(len(c_rows), tallest)
            ]
    return blocks


def _offsets(view: View, axes: slice, starts: Shape = (0,)) -> Memory:
    offsets = np.array(starts, np.int64)
    for length, (stride,) in merged_axes(view.shape[axes], [view.strides[axes]]):
        offsets = (offsets[:, None] + stride * np.arange(length)).ravel()
    return offsets


def _even_parts(total: int, largest: int) -> list[tuple[int, int, int]]:
    """Cut `total` into the fewest parts, of two sizes. For each size: start, extent and size."""
    parts = -(-total // largest)
    size, longer = divmod(total, parts) if parts else (0, 0)
    both = (0, longer * (size + 1), size + 1), (longer * (size + 1), (parts - longer) * size, size)
    return [part for part in both if part[1]]


def _strips(columns: int, unit: int, widest: int) -> list[tuple[int, int, int, bool]]:
    """Start, extent and width of tiles, and whether they are ragged, which only the last can be."""
    parts = _even_parts(-(-columns // unit), widest)
    strips = [(first * unit, extent * unit, width, False) for first, extent, width in parts]
    if columns % unit:
        first, extent, width, _ = strips.pop()
        last = first + extent - width * unit
        strips += [(first, last - first, width, False), (last, columns - last, width, True)]
    return [strip for strip in strips if strip[1]]
