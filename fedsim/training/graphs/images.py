"""The rules for convolutions and pooling. An image's windows are a view of it, and not a copy.

Arguments are `[samples, channels, *space]`, as in PyTorch. Results have their channels last in
memory, where vectors run along them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsim.training.graphs.nodes import (
    NotCapturedError,
    assembled,
    constant,
    pointwise,
    product,
    reduced,
    reshaped,
)
from fedsim.training.graphs.views import Shape, View

_LINEAR = ["avg_pool2d", "_adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"]
_LINEAR += ["reflection_pad2d", "replication_pad2d"]
SEPARABLE = (*_LINEAR, *(f"{name}_backward" for name in _LINEAR))


def padded(x: View, widths: Sequence[int], value: float = 0) -> View:
    """`widths` are pairs, from the last axis backward. One below zero cuts."""
    shape, firsts = list(x.shape), [0] * len(x.shape)
    for place, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        shape[-place] += before + after
        firsts[-place] = max(before, 0)
        x = x.narrow(-place, max(-before, 0), x.shape[-place] + min(before, 0) + min(after, 0))
    if tuple(shape) == x.shape:
        return x
    order = x.memory_order()
    whole = View.whole(None, [shape[axis] for axis in order])
    inside = whole.unpermute(order)
    for axis, first in enumerate(firsts):
        inside = inside.narrow(axis, first, x.shape[axis])
    return assembled(whole.shape, [(inside, x)], fill=value).unpermute(order)


class _Windows(NamedTuple):
    """Each field has an entry for each axis of space."""

    space: Shape
    counts: Shape
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @classmethod
    def of(cls, space: Shape, *options: Sequence[int], rounds_up: bool = False) -> "_Windows":
        size, stride, padding, dilation = (tuple(o) * (len(space) // len(o)) for o in options)
        counts = []
        for n, k, s, p, d in zip(space, size, stride, padding, dilation, strict=True):
            last = (n + 2 * p - d * (k - 1) - 1 + (s - 1) * rounds_up) // s
            counts.append(last + (not rounds_up or last * s < n + p))
        return cls(space, tuple(counts), size, stride, padding, dilation)

    @property
    def padded_space(self) -> Shape:
        return tuple(
            max(n + p, (count - 1) * s + d * (k - 1) + 1)
            for n, count, k, s, p, d in zip(*self, strict=True)
        )

    def read(self, x: View, fill: float = 0) -> View:
        """`[samples, *counts, *size, channels]`."""
        ends = zip(self.padding, self.space, self.padded_space, strict=True)
        widths = [width for p, n, total in reversed(list(ends)) for width in (p, total - n - p)]
        return self._in(padded(x, widths, fill).moved(1, -1))

    def added_up(self, values: View) -> View:
        """The images to which each window's values are added: the transpose of `read`."""
        shape = values.shape[0], *self.padded_space, values.shape[-1]
        place = self._in(View.whole(None, shape))
        tiles = self.stride == self.size and set(self.dilation) == {1}
        fill = None if tiles and place.size == math.prod(shape) else 0
        images = assembled(shape, [(place, values)], fill, adds=not tiles)
        for axis, (first, length) in enumerate(zip(self.padding, self.space, strict=True), 1):
            images = images.narrow(axis, first, length)
        return images.moved(-1, 1)

    def _in(self, images: View) -> View:
        samples, *steps, channel = images.strides
        between = [step * stride for step, stride in zip(steps, self.stride, strict=True)]
        within = [step * dilation for step, dilation in zip(steps, self.dilation, strict=True)]
        shape = images.shape[0], *self.counts, *self.size, images.shape[-1]
        return View.of(images.base, shape, (samples, *between, *within, channel), images.offset)


class _Convolution:
    """Operands of products get a first axis for the groups, and have their channels last."""

    def __init__(self, shape: Shape, weight: View, options: Sequence[Any], groups: int) -> None:
        self._windows = _Windows.of(shape[2:], weight.shape[2:], *options)
        self._groups, self._axes = groups, len(shape) - 1
        """Of the pixels with their samples; as many are those of a patch with its channels."""
        by_group = reshaped(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
        self._filters = by_group.moved(2, -1)
        """`[groups, filters, *size, channels]`."""
        self._is_depthwise = groups > 1 and weight.shape[:2] == (groups, 1)
        self._taps = reshaped(weight, (groups, *weight.shape[2:])) if self._is_depthwise else weight
        self._shape = weight.shape

    def forward(self, x: View) -> View:
        patches = self._windows.read(x)
        if self._is_depthwise:
            terms = pointwise("mul", patches, self._taps.moved(0, -1))
            sums = reduced("sum", terms, range(self._axes, 2 * self._axes - 1))
            return reshaped(sums, (*patches.shape[: self._axes], self._groups)).moved(-1, 1)
        sums = product(self._split(patches), self._filters.moved(1, -1), self._axes, self._axes)
        return self._joined(sums).moved(-1, 1)

    def input_gradient(self, errors: View) -> View:
        if self._is_depthwise:
            patches = pointwise("mul", self._by_window(errors), self._taps.moved(0, -1))
        else:
            rows = self._split(errors.moved(1, -1))
            patches = self._joined(product(rows, self._filters, self._axes, 1))
        return self._windows.added_up(patches)

    def weight_gradient(self, x: View, errors: View) -> View:
        patches, axes = self._windows.read(x), self._axes
        if self._is_depthwise:
            sums = reduced("sum", pointwise("mul", patches, self._by_window(errors)), range(axes))
            return reshaped(sums.moved(-1, 0), self._shape)
        turned = self._split(patches).permute(
            [0, *range(axes + 1, 2 * axes + 1), *range(1, axes + 1)]
        )
        sums = product(turned, self._split(errors.moved(1, -1)), axes, axes)
        return reshaped(sums.moved(-1, 1).moved(-1, 2), self._shape)

    def _by_window(self, errors: View) -> View:
        last = errors.moved(1, -1)
        return reshaped(last, (*last.shape[:-1], *[1] * (self._axes - 1), last.shape[-1]))

    def _split(self, x: View) -> View:
        return reshaped(x, (*x.shape[:-1], self._groups, x.shape[-1] // self._groups)).moved(-2, 0)

    def _joined(self, x: View) -> View:
        return reshaped(x.moved(0, -2), (*x.shape[1:-1], self._groups * x.shape[-1]))


def convolution(x: View, weight: View, bias: View | None, *options: Any) -> View:
    """A transposed convolution is the input gradient of an ordinary one."""
    stride, padding, dilation, transposed, output_padding, groups = options
    if transposed:
        sizes = zip(
            x.shape[2:], weight.shape[2:], stride, padding, dilation, output_padding, strict=True
        )
        space = [(n - 1) * s - 2 * p + d * (k - 1) + 1 + more for n, k, s, p, d, more in sizes]
        result = _Convolution((*x.shape[:2], *space), weight, options[:3], groups).input_gradient(x)
    else:
        result = _Convolution(x.shape, weight, options[:3], groups).forward(x)
    return result if bias is None else pointwise("add", result.moved(1, -1), bias).moved(-1, 1)


def convolution_gradients(
    errors: View, x: View, weight: View, _: object, *options: Any
) -> tuple[View, View, View]:
    transposed, groups = options[3], options[5]
    bias = reduced("sum", errors, [0, *range(2, len(x.shape))])
    layer = _Convolution((errors if transposed else x).shape, weight, options[:3], groups)
    if transposed:
        return layer.forward(errors), layer.weight_gradient(errors, x), bias
    return layer.input_gradient(errors), layer.weight_gradient(x, errors), bias


def _pooling(
    x: View,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[_Windows, View]:
    """The windows, and for each of their members its place in the image, counted row by row."""
    if len(x.shape) != 4:
        raise NotCapturedError("it pools an image without an axis of samples")
    windows = _Windows.of(x.shape[2:], size, stride or size, padding, dilation, rounds_up=ceil_mode)
    places = torch.arange(math.prod(x.shape[2:])).view(1, 1, *x.shape[2:])
    return windows, windows.read(constant(places), math.inf)


def max_pool(x: View, *options: Any) -> tuple[View, View]:
    """As in PyTorch, the first of equal values wins."""
    windows, places = _pooling(x, *options)
    members, shape = windows.read(x, -math.inf), (x.shape[0], *windows.counts, x.shape[1])
    best = reduced("amax", members, (3, 4))
    earliness = pointwise(
        "where", pointwise("eq", members, best), pointwise("neg", places), -math.inf
    )
    winners = pointwise("neg", reduced("amax", earliness, (3, 4)))
    return reshaped(best, shape).moved(-1, 1), reshaped(winners, shape).moved(-1, 1)


def max_pool_gradient(errors: View, x: View, *options: Any) -> View:
    windows, places = _pooling(x, *options[:-1])
    shape = x.shape[0], *windows.counts, 1, 1, x.shape[1]
    errors, winners = (reshaped(each.moved(1, -1), shape) for each in (errors, options[-1]))
    return windows.added_up(pointwise("where", pointwise("eq", winners, places), errors, 0))


def _adaptive(x: View, counts: Sequence[int]) -> list[list[int]]:
    """The size and the stride of the pooling that gives so many windows."""
    if any(length % count for length, count in zip(x.shape[-2:], counts, strict=True)):
        raise NotCapturedError("its adaptive max-pooling has windows of several sizes")
    return [[length // count for length, count in zip(x.shape[-2:], counts, strict=True)]] * 2


def adaptive_max_pool(x: View, counts: Sequence[int]) -> tuple[View, View]:
    return max_pool(x, *_adaptive(x, counts))


def adaptive_max_pool_gradient(errors: View, x: View, winners: View) -> View:
    return max_pool_gradient(errors, x, *_adaptive(x, errors.shape[-2:]), winners)


def separable(operator: Callable[..., Tensor], x: View, *options: Any) -> View:
    """A linear map that treats rows and columns apart, as two products.

    The operator itself shows their matrices, on images that are one along a single line.
    """
    if len(x.shape) != 4:
        raise NotCapturedError("it resamples an image without an axis of samples")
    samples, channels, height, width = x.shape

    def applied(images: Tensor) -> Tensor:
        def resized(option: Any) -> Any:
            if isinstance(option, View):
                return images.new_zeros(len(images), 1, *option.shape[2:])
            is_shape = isinstance(option, list) and len(option) == 4 and "upsample" in str(operator)
            return [len(images), 1, *option[2:]] if is_shape else option

        return operator(images.expand(-1, 1, height, width).contiguous(), *map(resized, options))[
            :, 0
        ]

    of_rows = applied(torch.eye(height, dtype=torch.float64)[:, None, :, None])
    of_columns = applied(torch.eye(width, dtype=torch.float64)[:, None, None, :])
    total = of_rows.sum(dim=0)
    row, column = divmod(int(total.argmax()), total.shape[1])
    down = constant(of_rows[:, :, column].T).expand((samples, total.shape[0], height))
    across = constant(of_columns[:, row].T / total[row, column])
    rows = reshaped(product(down, x.moved(1, -1)), (samples * total.shape[0], width, channels))
    result = product(across.expand((rows.shape[0], *across.shape)), rows)
    return reshaped(result, (samples, *total.shape, channels)).moved(-1, 1)
