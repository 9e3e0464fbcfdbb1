"""What each kind of layer adds to the forward pass, the backward pass and the gradients.

A layer is a function from its input's `Activations` to its output's. `LAYERS` lists them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from fedsim.core.randomness import hashed
from fedsim.training.backends.chains import Link, pair
from fedsim.training.backends.compiled.kernels import memory, pointwise, pooling
from fedsim.training.backends.compiled.program import BATCH, Field, KernelCall, Memory
from fedsim.training.backends.compiled.views import Matrix, copy, multiply
from fedsim.training.backends.compiled.workspace import Activations, Workspace, parameter_view
from fedsim.training.dropout import PURPOSE, threshold_and_scale


class Gradient(NamedTuple):
    """That of the parameter `name` is left @ right."""

    name: str
    left: Matrix
    right: Memory


@dataclass
class Passes:
    space: Workspace
    weights: dict[str, Memory]
    trained: frozenset[str]
    forward: list[KernelCall] = field(default_factory=list)
    backward: list[KernelCall] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)
    dropouts: int = 0

    def go_back(self, *calls: KernelCall) -> None:
        """These come before those of the layers that were added earlier."""
        self.backward[:0] = calls


def dense(net: Passes, link: Link, x: Activations) -> Activations:
    """y = x W' + b. W keeps PyTorch's order, with the inputs in the lanes."""
    x, weight = _stored_as(net, x, is_flat=True), net.weights[link.names["weight"]]
    y, bias = _affine_output(net, link, x, is_flat=True)
    inputs, outputs = net.space.whole_vectors(x.features), y.features
    left, target = Matrix.of(x.values[:, :inputs]), Matrix.of(y.values[:, :outputs])
    net.forward.append(multiply(target, left, weight, bias, transposed=True))
    if y.errors is not None:
        errors = Matrix.of(y.errors[:, :outputs])
        net.gradients.append(Gradient(link.names["weight"], errors.T, x.values[:, :inputs]))
        if x.errors is not None:
            target = Matrix.of(x.errors[:, :inputs])
            net.go_back(multiply(target, errors, weight, net.space.zeros(inputs)))
    return y


def convolution(net: Passes, link: Link, x: Activations) -> Activations:
    """y = patches W + b, with the filters in the lanes. The patches are a view of x."""
    layer: Any = link.layer
    x, weight = _padded(net, x, layer), net.weights[link.names["weight"]]
    y, bias = _affine_output(net, link, x, is_flat=False)
    down, across = layer.stride

    def windows(images: Memory) -> Memory:
        """From `[samples, y, x, channels]` to `[samples, y, x, down, across, channels]`."""
        every = sliding_window_view(images, layer.kernel_size, (1, 2))
        return np.moveaxis(every[:, ::down, ::across], 3, 5)

    patches = Matrix.of(windows(x.view(x.values).transpose(0, 2, 3, 1)), 3)
    filters = net.space.whole_vectors(y.features)
    net.forward.append(multiply(Matrix.of(y.values[..., :filters], 3), patches, weight, bias))
    if y.errors is not None:
        rows = y.errors.reshape(-1, y.pitch)[:, :filters]
        net.gradients.append(Gradient(link.names["weight"], patches.T, rows))
    if x.errors is not None and y.errors is not None:
        # Each output adds its errors times the filters to its patch, whose rows are contiguous.
        turned = net.space.zeros(layer.kernel_size[0], y.features, layer.kernel_size[1], x.pitch)
        own = parameter_view(weight, layer.weight.shape).transpose(2, 0, 3, 1)
        calls = [copy(turned[..., : x.features], own), _clear(x.errors)]
        errors = Matrix.of(y.errors[..., : y.features], 3)
        for row, right in enumerate(turned.reshape(*turned.shape[:2], -1)):
            target = Matrix.of(windows(x.errors)[:, :, :, row], 3)
            calls.append(multiply(target, errors, right, x.errors, accumulates=1))
        net.go_back(*calls)
    return y


def _affine_output(
    net: Passes, link: Link, x: Activations, is_flat: bool
) -> tuple[Activations, Memory]:
    """The output of a layer with weights, and the row that it adds."""
    has_errors = x.errors is not None or not net.trained.isdisjoint(link.names.values())
    y = net.space.activations(link.after, is_flat, has_errors)
    if "bias" not in link.names:
        return y, net.space.zeros(y.pitch)
    if y.errors is not None:
        ones = np.broadcast_to(np.ones(1, y.errors.dtype), (*y.errors.shape[:-1], 1))
        rows = y.errors.reshape(-1, y.pitch)[:, : net.space.whole_vectors(y.features)]
        net.gradients.append(Gradient(link.names["bias"], Matrix.of(ones, ones.ndim - 1).T, rows))
    return y, net.weights[link.names["bias"]]


def _padded(net: Passes, x: Activations, layer: Any) -> Activations:
    """A convolution reads images in any order, but gives errors only with the channels last."""
    if isinstance(layer.padding, str):
        totals = [(reach - 1) * (layer.padding == "same") for reach in layer.kernel_size]
    else:
        totals = [2 * side for side in layer.padding]
    if not any(totals):
        return x if x.errors is None else _stored_as(net, x, is_flat=False)
    (channels, height, width), (top, left) = x.shape, (total // 2 for total in totals)
    shape, has_errors = (channels, height + totals[0], width + totals[1]), x.errors is not None
    y = net.space.activations(shape, x.is_flat and not has_errors, has_errors)
    return _moved(net, x, y, np.s_[..., top : top + height, left : left + width])


def _stored_as(net: Passes, x: Activations, is_flat: bool) -> Activations:
    if x.is_flat == is_flat:
        return x
    return _moved(net, x, net.space.activations(x.shape, is_flat, x.errors is not None), ...)


def _moved(net: Passes, x: Activations, y: Activations, part: Any) -> Activations:
    net.forward.append(copy(y.view(y.values)[part], x.view(x.values), batched=True))
    if x.errors is not None and y.errors is not None:
        net.go_back(copy(x.view(x.errors), y.view(y.errors)[part], batched=True))
    return y


def _clear(stored: Memory) -> KernelCall:
    return memory.clear(stored, BATCH * stored[0].size)


def flatten(net: Passes, link: Link, x: Activations) -> Activations:
    return replace(_stored_as(net, x, is_flat=True), shape=link.after)


def pool(net: Passes, link: Link, x: Activations) -> Activations:
    x = _stored_as(net, x, is_flat=False)
    y = net.space.activations(link.after, False, x.errors is not None)
    (rows, row_shares), (columns, column_shares) = (_pooling_windows(link, axis) for axis in (0, 1))
    pixels = rows[:, None, :, None] * x.shape[2] + columns[None, :, None, :]
    shape = np.array([x.values[0].size, y.rows_per_sample, y.pitch, pixels[0, 0].size], np.int64)
    if type(link.layer) is nn.MaxPool2d:
        kernels, kept = (
            (pooling.max_pool, pooling.max_pool_backward),
            net.space.zeros(y.values.size),
        )
    else:
        kernels = pooling.average_pool, pooling.average_pool_backward
        shares = row_shares[:, None, :, None] * column_shares[None, :, None, :]
        kept = shares.ravel().astype(net.space.dtype)
    rest = kept, (pixels * x.pitch).ravel(), BATCH, shape
    net.forward.append(kernels[0](y.values, x.values, *rest))
    if x.errors is not None:
        net.go_back(_clear(x.errors), kernels[1](y.errors, x.errors, *rest))
    return y


def _pooling_windows(link: Link, axis: int) -> tuple[Memory, Memory]:
    """Along one axis, the members of each window and their shares in it.

    The layer itself shows them, on images that are one along a single line and zero elsewhere.
    """
    size = link.before[1 + axis]
    lines = torch.eye(size, dtype=torch.float64)[:, None, :, None]
    images = (lines.mT if axis else lines).expand(size, 1, *link.before[1:])
    pooled = link.layer(images)[:, 0].numpy()
    shares = (pooled[:, 0] if axis else pooled[:, :, 0]).T
    # An average's shares along both axes include those of the first window along the other.
    shares = shares / math.sqrt(shares[0].sum())
    counts = (shares > 0).sum(axis=1, keepdims=True)
    places = np.arange(counts.max())
    members = np.argsort(shares <= 0, axis=1, kind="stable")
    members = np.take_along_axis(members, np.minimum(places, counts - 1), axis=1)
    return members, np.take_along_axis(shares, members, axis=1) * (places < counts)


def _pointwise(
    net: Passes, x: Activations, call: Callable[[Memory], KernelCall], *only: str
) -> None:
    slopes = net.space.zeros(*x.values.shape)
    forward, backward = call(slopes), memory.multiply(x.errors, slopes, BATCH * slopes[0].size)
    for name in only:
        forward, backward = forward.when(name), backward.when(name)
    net.forward.append(forward)
    if x.errors is not None:
        net.go_back(backward)


def dropout(net: Passes, link: Link, x: Activations) -> Activations:
    layer: Any = link.layer
    if type(layer) is nn.Dropout2d:
        x, strides = _stored_as(net, x, is_flat=False), (x.shape[0], 0, 1)
    else:
        strides = math.prod(x.shape), 1, x.rows_per_sample
    (salt,) = hashed(net.dropouts, PURPOSE).view(np.int64).tolist()
    net.dropouts += 1
    place = BATCH, x.rows_per_sample, x.pitch, Field("position"), *strides
    mask = Field("seed"), salt, *threshold_and_scale(layer.p)
    _pointwise(
        net, x, lambda slopes: pointwise.dropout(x.values, slopes, *place, *mask), "training"
    )
    return x


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
# Each activation's kernel, with the two numbers that it takes.
_ACTIVATIONS: dict[type, Callable[[Any], tuple[Callable[..., KernelCall], float, float]]] = {
    nn.ReLU: lambda _: (pointwise.clamp, 0, math.inf),
    nn.ReLU6: lambda _: (pointwise.clamp, 0, 6),
    nn.Hardtanh: lambda layer: (pointwise.clamp, layer.min_val, layer.max_val),
    nn.LeakyReLU: lambda layer: (pointwise.leaky_relu, layer.negative_slope, 0),
    nn.ELU: lambda layer: (pointwise.elu, layer.alpha, 1),
    nn.SELU: lambda _: (pointwise.elu, 1.6732632423543772, 1.0507009873554805),
    nn.Sigmoid: lambda _: (pointwise.sigmoid, 0, 0),
    nn.Tanh: lambda _: (pointwise.tanh, 0, 0),
    nn.SiLU: lambda _: (pointwise.swish, 1, 0),
    nn.Softplus: lambda layer: (pointwise.softplus, layer.beta, layer.threshold),
    nn.GELU: lambda layer: (
        (pointwise.gelu, 0, 0)
        if layer.approximate == "none"
        else (pointwise.swish, _GELU_SLOPE, 0.044715 * _GELU_SLOPE)
    ),
}


def activation(net: Passes, link: Link, x: Activations) -> Activations:
    kernel, *options = _ACTIVATIONS[type(link.layer)](link.layer)
    rest = BATCH * x.rows_per_sample, x.pitch, x.features, *map(float, options)
    _pointwise(net, x, lambda slopes: kernel(x.values, slopes, *rest))
    return x


LAYERS: dict[type, Callable[[Passes, Link, Activations], Activations]] = {
    nn.Linear: dense,
    nn.Conv2d: convolution,
    nn.Flatten: flatten,
    **dict.fromkeys((nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d), pool),
    **dict.fromkeys((nn.Dropout, nn.Dropout2d), dropout),
    **dict.fromkeys(_ACTIVATIONS, activation),
}


def takes(link: Link) -> bool:
    layer: Any = link.layer
    if type(layer) is nn.Conv2d and (layer.groups, layer.dilation) != (1, (1, 1)):
        return False
    if type(layer) is nn.Conv2d and layer.padding_mode != "zeros":
        return False
    if type(layer) is nn.MaxPool2d and pair(layer.dilation) != (1, 1):
        return False
    if type(layer) in (nn.Linear, nn.Flatten):
        return len(link.after) == 1
    on_images = LAYERS.get(type(layer)) in (convolution, pool) or type(layer) is nn.Dropout2d
    return type(layer) in LAYERS and (len(link.before) == 3 or not on_images)
