"""Calls of the copying and multiplying kernels, from NumPy views of the memory that they work on.

A view's strides say where each number lies, so a layer can describe its operands by slicing and
transposing, as it would for NumPy itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedsim.training.backends.compiled.kernels import memory, product
from fedsim.training.backends.compiled.program import BATCH, Argument, Field, KernelCall, Memory

_ALIGNMENT = 64
# A block of a product's right operand should stay in the second-level cache.
_BLOCK_BYTES = 128 * 2**10
_LONGEST_RUN = 1024


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[np.floating]) -> Memory:
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    first = -raw.ctypes.data % _ALIGNMENT
    return raw[first : first + size].view(dtype).reshape(shape)


def _strides(view: Memory) -> list[int]:
    return [stride // view.itemsize for stride in view.strides]


class Outside(NamedTuple):
    """A contiguous array whose address the job gives."""

    address: Field


def copy(target: Memory | Outside, source: Memory | Outside, batched: bool = False) -> KernelCall:
    """With `batched`, the first axis is the samples', and only the batch's are copied."""
    shape = next(side.shape for side in (target, source) if not isinstance(side, Outside))
    contiguous = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    sides = [contiguous if isinstance(s, Outside) else _strides(s) for s in (target, source)]
    found = list(zip(shape, *sides, strict=True))
    axes: list[tuple[int, int, int]] = []
    for length, to, by in sorted(found[batched:], key=lambda axis: -axis[1]):
        if axes and axes[-1][1:] == (length * to, length * by):
            axes[-1] = axes[-1][0] * length, to, by
        elif length > 1:
            axes.append((length, to, by))
    axes = found[:batched] + [(1, 0, 0)] * (memory.COPY_AXES - batched - len(axes)) + axes
    addresses = (side.address if isinstance(side, Outside) else side for side in (target, source))
    return memory.copy(*addresses, BATCH if batched else axes[0][0], np.array(axes, np.int64))


class Axis(NamedTuple):
    offsets: Memory
    length: Field | int

    @classmethod
    def of(cls, view: Memory, axes: slice, batched: bool) -> "Axis":
        """These axes of `view` as one. With `batched`, the first is the samples'."""
        offsets, lengths = np.zeros(1, np.int64), view.shape[axes]
        for length, stride in zip(lengths, _strides(view)[axes], strict=True):
            offsets = (offsets[:, None] + stride * np.arange(length)).ravel()
        return cls(offsets, BATCH * (len(offsets) // lengths[0]) if batched else len(offsets))


@dataclass(frozen=True)
class Matrix:
    data: Memory
    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, view: Memory, row_axes: int = 1, batched: bool = True) -> "Matrix":
        rows = Axis.of(view, slice(row_axes), batched)
        return cls(view, rows, Axis.of(view, slice(row_axes, None), False))

    @property
    def T(self) -> "Matrix":
        return Matrix(self.data, self.columns, self.rows)


def multiply(
    target: Matrix,
    left: Matrix,
    right: Memory,
    first_row: Memory,
    *,
    accumulates: Argument = 0,
    scale: Argument = 1.0,
    transposed: bool = False,
) -> KernelCall:
    """target = scale * left @ right, plus `first_row` in every row or plus what target held.

    With `transposed` it is left @ right.T. The rows of `target` and `right` must be contiguous, and
    so must those of `left` if `transposed`. What the lanes run along must be whole vectors.
    """
    columns, terms = len(target.columns.offsets), left.columns.length
    run = min(len(left.columns.offsets) if transposed else columns, _LONGEST_RUN)
    across = min(_BLOCK_BYTES // (right.itemsize * run), _LONGEST_RUN // 2)
    blocks = (across, run) if transposed else (run, across)
    return (product.product_with_transpose if transposed else product.product)(
        *(target.data, target.rows.offsets),
        *(left.data, left.rows.offsets, left.columns.offsets),
        *(right, _strides(right)[0]),
        *(left.rows.length, columns, terms),
        *(scale, first_row, accumulates, *blocks),
    )
