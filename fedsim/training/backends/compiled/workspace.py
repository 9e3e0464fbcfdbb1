"""One thread's memory: a client's weights, and the activations of a slice of its batch.

Whatever the lanes run along is padded with zeros to whole vectors.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedsim.training.backends.compiled.kernels import memory
from fedsim.training.backends.compiled.program import Field, KernelCall, Memory
from fedsim.training.backends.compiled.views import Outside, aligned_zeros, copy
from fedsim.training.layout import Packing

# Rows that lie a multiple of this apart compete for the same few places in the cache.
_ALIASING_BYTES, _LINE_BYTES = 1024, 64


@dataclass(frozen=True)
class Workspace:
    dtype: np.dtype[np.floating]
    lanes: int
    capacity: int
    """The most samples that it holds."""

    def zeros(self, *shape: int) -> Memory:
        return aligned_zeros(shape, self.dtype)

    def whole_vectors(self, count: int) -> int:
        return -(-count // self.lanes) * self.lanes

    def pitch(self, count: int) -> int:
        """How far apart rows of so many numbers lie."""
        padded, size = self.whole_vectors(count), self.dtype.itemsize
        return padded + (_LINE_BYTES // size if padded * size % _ALIASING_BYTES == 0 else 0)

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """A parameter is a matrix: `[outputs, inputs]`, a row of biases or `[patch, filters]`."""
        if len(shape) == 2:
            return shape[0], self.pitch(shape[1])
        return math.prod(shape[1:]), self.pitch(shape[0])

    def activations(self, shape: tuple[int, ...], is_flat: bool, has_errors: bool) -> "Activations":
        stored = (self.pitch(math.prod(shape)),) if is_flat else (*shape[1:], self.pitch(shape[0]))
        errors = self.zeros(self.capacity, *stored) if has_errors else None
        return Activations(shape, self.zeros(self.capacity, *stored), errors)


def parameter_view(stored: Memory, shape: tuple[int, ...]) -> Memory:
    """A stored parameter in PyTorch's shape."""
    if len(shape) == 2:
        return stored[:, : shape[1]]
    if len(shape) == 1:
        return stored[0, : shape[0]]
    filters, channels, *window = shape
    return stored.reshape(*window, channels, -1)[..., :filters].transpose(3, 2, 0, 1)


class Parameters:
    """A number for each parameter, stored end to end: weights, or their gradient.

    Those that are `trained` come first, and `flat` holds only them.
    """

    def __init__(self, space: Workspace, packing: Packing, trained: frozenset[str]) -> None:
        self._shapes = dict(zip(packing.names, map(tuple, packing.shapes), strict=True))
        self._trained, names = trained, sorted(packing.names, key=lambda name: name not in trained)
        shapes = [space.stored_shape(self._shapes[name]) for name in names]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        whole = space.zeros(int(ends[-1]))
        self.flat = whole[: ends[len(trained) - 1]]
        parts = zip(names, np.split(whole, ends[:-1]), shapes, strict=True)
        self.stored = {name: part.reshape(shape) for name, part, shape in parts}

    def load(self, field: str, trained_only: bool = False) -> list[KernelCall]:
        """From the vector at the job's `field`, if there is one."""
        pairs = zip(self._shapes, self._pairs(field), strict=True)
        wanted = (pair for name, pair in pairs if name in self._trained or not trained_only)
        return [copy(own, outside).when(field) for own, outside in wanted]

    def store(self, field: str) -> list[KernelCall]:
        return [copy(outside, own).when(field) for own, outside in self._pairs(field)]

    def add_change(self) -> list[KernelCall]:
        """To the job's sum, if it has one."""
        calls = []
        for (own, total), (_, start) in zip(self._pairs("sum"), self._pairs("start"), strict=True):
            arguments = *copy(total, own).arguments, start.address, Field("weight")
            calls.append(memory.add_change(*arguments).when("sum"))
        return calls

    def padded(self) -> list[Memory]:
        return [v for name, v in self.stored.items() if v.size > math.prod(self._shapes[name])]

    def _pairs(self, field: str) -> list[tuple[Memory, Outside]]:
        pairs, address = [], Field(field)
        for name, shape in self._shapes.items():
            pairs.append((parameter_view(self.stored[name], shape), Outside(address)))
            address += math.prod(shape) * self.flat.itemsize
        return pairs


@dataclass(frozen=True)
class Activations:
    """What passes between two layers: `[samples, features]`, or `[samples, y, x, channels]`.

    An image may be stored either way. Its features are then in PyTorch's order.
    """

    shape: tuple[int, ...]
    """That of one sample in PyTorch."""
    values: Memory
    errors: Memory | None
    """The loss's gradient in the values, if a trained layer comes before them."""

    @property
    def is_flat(self) -> bool:
        return self.values.ndim == 2

    @property
    def pitch(self) -> int:
        return int(self.values.shape[-1])

    @property
    def features(self) -> int:
        """How many numbers of a row are real."""
        return math.prod(self.shape) if self.is_flat else self.shape[0]

    @property
    def rows_per_sample(self) -> int:
        return math.prod(self.values.shape[1:-1])

    def view(self, stored: Memory) -> Memory:
        """The values or the errors in PyTorch's shape."""
        real = stored[..., : self.features]
        return real.reshape(-1, *self.shape) if self.is_flat else real.transpose(0, 3, 1, 2)
