"""What a thread keeps between slices: a client's weights and state, and the graphs' constants.

All of it has fixed places from zero upward, so threads share their programs. The numbers that a
program needs only while it runs lie below zero.
"""

import math
from collections.abc import Iterable

import numpy as np
from torch import Tensor, nn

from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.compiled.program import Buffer, Memory
from fedsim.training.graphs.views import Shape, View
from fedsim.training.model import Model

# Rows that lie a multiple of this apart compete for the same few places in the cache.
_ALIASING_BYTES, _LINE_BYTES = 1024, 64


class Workspace:
    def __init__(self, model: Model, trained: frozenset[str], target: Target) -> None:
        self.dtype = np.dtype(f"f{model.layout.dtype.itemsize}")
        self.line = _LINE_BYTES // self.dtype.itemsize
        self.lanes, self.registers = (
            target.vector_bits // 8 // self.dtype.itemsize,
            target.registers,
        )
        self.above = self.below = 0
        self._constants: dict[tuple[Shape, bytes], View] = {}
        self.flag, self.weight, self.rate = (self._fixed(()) for _ in range(3))
        """Whether an index was out of range; the weight of the slice's loss; minus the rate."""
        self.step = self._fixed((4,))
        """Two integers: the step's seed, and the place in it of the slice's first sample."""
        layout = model.layout
        kinds = nn.modules.conv._ConvNd
        filters = {id(part.weight) for part in model.module.modules() if isinstance(part, kinds)}
        stored, end, self.trained_size = {}, 0, 0
        for name in sorted(layout.parameters.names, key=lambda name: name not in trained):
            tensor = model.with_loss.tensor(name)
            view, size = self._laid_out(tuple(tensor.shape), id(tensor) in filters)
            stored[name], end = view._replace(offset=end), end + self.whole_lines(size)
            self.trained_size = end if name in trained else self.trained_size
        stored = {name: stored[name] for name in layout.parameters.names}
        self.weights, self.gradient, self.offset = (self._parameters(stored, end) for _ in range(3))
        """Those that are trained come first. Padding is zero."""
        self.moments = self._fixed((2 * self.trained_size,))
        self.buffers = {
            n: self._fixed(tuple(model.with_loss.tensor(n).shape)) for n in layout.buffer_names
        }

    def whole_lines(self, count: int) -> int:
        return -(-count // self.line) * self.line

    def flat(self, parameters: dict[str, View]) -> View:
        """The trained ones, end to end."""
        return View.whole(next(iter(parameters.values())).base, (self.trained_size,))

    def constant(self, values: Tensor | Memory) -> View:
        numbers = np.asarray(values.double() if isinstance(values, Tensor) else values, self.dtype)
        key = numbers.shape, numbers.tobytes()
        if key not in self._constants:
            self._constants[key] = self._fixed(numbers.shape)
        return self._constants[key]

    def allocated(self) -> tuple[Memory, int]:
        """Memory for one thread, and the address of its place zero."""
        raw = np.zeros(self.below + self.above + self.line, self.dtype)
        zero = self.below + -raw.ctypes.data % _LINE_BYTES // self.dtype.itemsize
        for (_, content), view in list(self._constants.items()):
            raw[zero + view.base.place :][: view.size] = np.frombuffer(content, self.dtype)
        return raw, raw.ctypes.data + zero * self.dtype.itemsize

    def _fixed(self, shape: Shape) -> View:
        """With a line to spare, since a vector may be read past its end."""
        buffer = Buffer(math.prod(shape), self.above)
        self.above += self.whole_lines(buffer.size) + self.line
        return View.whole(buffer, shape)

    def _parameters(self, stored: dict[str, View], size: int) -> dict[str, View]:
        buffer = self._fixed((size,)).base
        return {name: view._replace(base=buffer) for name, view in stored.items()}

    def _laid_out(self, shape: Shape, is_filter: bool) -> tuple[View, int]:
        """Rows begin at whole vectors. A convolution's weight is `[*size, channels, filters]`."""
        order = [*range(2, len(shape)), 1, 0] if is_filter else list(range(len(shape)))
        if len(shape) < 2 or 4 * shape[order[-1]] < self.lanes:
            whole = View.whole(None, [shape[axis] for axis in order])
            return whole.unpermute(order), whole.size
        *rows, length = (shape[axis] for axis in order)
        pitch = -(-length // self.lanes) * self.lanes
        pitch += self.line if pitch * self.dtype.itemsize % _ALIASING_BYTES == 0 else 0
        whole = View.whole(None, (*rows, pitch))
        return whole.narrow(-1, 0, length).unpermute(order), whole.size


def outside(field: str, views: Iterable[View]) -> list[View]:
    """Their like, laid end to end in PyTorch's order at the address in this field of the job."""
    buffer, found, offset = Buffer(0, 0, field), [], 0
    for view in views:
        found.append(View.whole(buffer, view.shape)._replace(offset=offset))
        offset += view.size
    return found
