"""Strided views, as NumPy has them, of something that need not be in memory yet."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

Shape = tuple[int, ...]


@lru_cache(4096)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * (n != 1) for axis, n in enumerate(shape))


class View(NamedTuple):
    """An axis of length 1 has the stride 0, so that views of the same numbers are equal."""

    base: Any
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, base: Any, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "View":
        kept = tuple([0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)])
        return cls(base, tuple(shape), kept, offset)

    @classmethod
    def whole(cls, base: Any, shape: Sequence[int]) -> "View":
        return cls(base, tuple(shape), contiguous_strides(tuple(shape)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == contiguous_strides(self.shape)

    def permute(self, order: Sequence[int]) -> "View":
        shape, strides = [self.shape[a] for a in order], [self.strides[a] for a in order]
        return View(self.base, tuple(shape), tuple(strides), self.offset)

    def unpermute(self, order: Sequence[int]) -> "View":
        return self.permute(sorted(range(len(order)), key=order.__getitem__))

    def moved(self, source: int, destination: int) -> "View":
        """With one axis in another place."""
        order = list(range(len(self.shape)))
        order.insert(destination % len(order), order.pop(source))
        return self.permute(order)

    def expand(self, shape: Shape) -> "View":
        """Broadcast, by NumPy's rules."""
        if shape == self.shape:
            return self
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return View(self.base, shape, strides, self.offset)

    def narrow(self, axis: int, first: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, step * self.strides[axis]
        return View.of(self.base, shape, strides, self.offset + first * self.strides[axis])

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """None if that takes a copy."""
        return View.whole(None, shape).translated(View.whole(None, self.shape), self)

    def translated(self, old: "View", new: "View") -> "View | None":
        """This part of `old`, as the same part of `new`, which has the shape of `old`.

        None if it reaches outside `old`, or if no strides describe it in `new`.
        """
        if self[1:] == old[1:]:
            return new
        found = _translated(self.shape, self.strides, self.offset - old.offset, *old[1:3], new[2])
        return found and View(new.base, self.shape, found[0], new.offset + found[1])

    def memory_order(self) -> list[int]:
        """The axes, outermost first. Those along which it is broadcast keep their places."""
        order = list(range(len(self.shape)))
        real = [axis for axis in order if self.strides[axis]]
        for place, axis in zip(real, sorted(real, key=lambda a: -self.strides[a]), strict=True):
            order[place] = axis
        return order


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Each axis's length and strides. Neighbours that are contiguous in every view become one."""
    axes: list[tuple[int, Shape]] = []
    for length, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if length == 1:
            continue
        if axes and axes[-1][1] == tuple([length * step for step in steps]):
            axes[-1] = axes[-1][0] * length, steps
        else:
            axes.append((length, steps))
    return axes


@lru_cache(4096)
def _translated(
    shape: Shape, strides: Shape, offset: int, old_shape: Shape, old: Shape, new: Shape
) -> tuple[Shape, int] | None:
    order = sorted(range(len(old)), key=lambda axis: -old[axis])
    lengths, *both = (tuple(values[axis] for axis in order) for values in (old_shape, old, new))
    axes = merged_axes(lengths, both)
    if offset < 0:
        return None
    reach, new_offset, new_strides = [], 0, []
    for _, (before, after) in axes:
        index, offset = divmod(offset, before)
        reach.append(index)
        new_offset += index * after
    for length, stride in zip(shape, strides, strict=True):
        place = next((k for k, (_, steps) in enumerate(axes) if steps[0] <= stride), None)
        if stride and (place is None or stride % axes[place][1][0]):
            return None
        if place is None:
            new_strides.append(0)
            continue
        before, after = axes[place][1]
        reach[place] += (length - 1) * (stride // before)
        new_strides.append(stride // before * after)
    if offset or any(last >= length for last, (length, _) in zip(reach, axes, strict=True)):
        return None
    return tuple(new_strides), new_offset
