"""Layers for a stack of clients, each with its own backward pass.

Rows of features are `[clients, batch, features]`. Images are `[clients, channels, height, width,
batch]`: with the batch last, a row of a patch is one long run of memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedsim.training.backends.stacked.gradients import Gradient, Product
from fedsim.training.batches import Batch
from fedsim.training.dropout import masks

Pair = tuple[int, int]


class Layer(ABC):
    weights = 0
    """How many of the stack's tensors are this layer's."""
    takes_images = False
    extra_values = 0
    """How many it holds for each example, beyond those of PyTorch's own layer."""

    @abstractmethod
    def forward(self, x: Tensor, weight: Any) -> tuple[Tensor, Any]:
        """The output, and what `backward` needs. `x` may be overwritten, unless it is the batch."""

    def gradient(self, error: Tensor, kept: Any) -> Gradient:
        raise NotImplementedError

    def squared_norms(self, error: Tensor, kept: Any) -> Tensor:
        """Those of each example's part of `gradient`, `[clients, batch]`."""
        raise NotImplementedError

    @abstractmethod
    def backward(self, error: Tensor, kept: Any, weight: Any) -> Tensor:
        """The error at the input."""


class Dense(Layer):
    weights = 1

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return torch.bmm(x, weight.mT), x

    def gradient(self, error: Tensor, kept: Tensor) -> Gradient:
        return Product(error.mT, kept)

    def squared_norms(self, error: Tensor, kept: Tensor) -> Tensor:
        return error.square().sum(dim=2) * kept.square().sum(dim=2)

    def backward(self, error: Tensor, kept: Tensor, weight: Tensor) -> Tensor:
        return torch.bmm(error, weight)


class Bias(Layer):
    weights = 1

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, None]:
        return x.add_(weight[:, None] if x.dim() == 3 else weight[:, :, None, None, None]), None

    def gradient(self, error: Tensor, kept: None) -> Gradient:
        return error.sum(dim=1) if error.dim() == 3 else error.flatten(2).sum(dim=2)

    def squared_norms(self, error: Tensor, kept: None) -> Tensor:
        return (error if error.dim() == 3 else error.sum(dim=(2, 3)).mT).square().sum(dim=2)

    def backward(self, error: Tensor, kept: None, weight: Tensor) -> Tensor:
        return error


@dataclass(frozen=True)
class Activation(Layer):
    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor, Tensor], Tensor]
    """From the error and the output to the error at the input."""

    def forward(self, x: Tensor, weight: None) -> tuple[Tensor, Tensor]:
        output = self.function(x)
        return output, output

    def backward(self, error: Tensor, kept: Tensor, weight: None) -> Tensor:
        return self.derivative(error, kept)


@dataclass(frozen=True)
class Dropout(Layer):
    """It is given its masks as if they were its weights."""

    call: int
    rate: float
    shape: tuple[int, ...]
    """That of a sample's mask."""

    def masks_for(self, batch: Batch) -> Tensor | None:
        if not batch.training:
            return None
        shape = batch.shares.numel() // batch.keys.seeds.size, *self.shape
        drawn = masks(batch.keys, self.call, self.rate, shape, batch.shares)
        drawn = drawn.view(*batch.shares.shape, *self.shape)
        return drawn.permute(0, 2, 3, 4, 1) if len(self.shape) == 3 else drawn

    def forward(self, x: Tensor, weight: Tensor | None) -> tuple[Tensor, None]:
        return x if weight is None else x * weight, None

    def backward(self, error: Tensor, kept: None, weight: Tensor | None) -> Tensor:
        return error if weight is None else error * weight


@dataclass(frozen=True)
class Convolution(Layer):
    """A product of the filters with the unfolded patches."""

    stride: Pair
    padding: Pair
    extra_values: int = 0

    weights = 1
    takes_images = True

    def forward(
        self, x: Tensor, weight: Tensor
    ) -> tuple[Tensor, tuple[Tensor, torch.Size, torch.Size]]:
        x = padded(x, self.padding).contiguous()
        windows = x.unfold(2, weight.shape[3], self.stride[0]).unfold(
            3, weight.shape[4], self.stride[1]
        )
        patches = windows.permute(0, 1, 5, 6, 2, 3, 4).reshape(len(x), weight[0, 0].numel(), -1)
        output = torch.bmm(weight.flatten(2), patches).unflatten(2, windows.shape[2:5])
        return output, (patches, x.shape, weight.shape)

    def gradient(self, error: Tensor, kept: tuple[Tensor, torch.Size, torch.Size]) -> Gradient:
        return torch.bmm(error.flatten(2), kept[0].mT).view(kept[2])

    def squared_norms(self, error: Tensor, kept: tuple[Tensor, torch.Size, torch.Size]) -> Tensor:
        errors = error.flatten(2, 3).permute(0, 3, 1, 2)
        patches = kept[0].unflatten(2, (-1, error.shape[4])).permute(0, 3, 1, 2)
        errors, patches = errors.contiguous(), patches.contiguous()
        (filters, places), width = errors.shape[2:], patches.shape[2]
        if places * (filters + width) < filters * width:  # |E P'|^2 = <E'E, P'P>
            return torch.sum((errors.mT @ errors) * (patches.mT @ patches), (2, 3)).clamp_(min=0)
        return torch.matmul(errors, patches.mT).square_().sum(dim=(2, 3))

    def backward(
        self, error: Tensor, kept: tuple[Tensor, torch.Size, torch.Size], weight: Tensor
    ) -> Tensor:
        _, _, height, width, _ = kept[1]
        patches = torch.bmm(weight.flatten(2).mT, error.flatten(2))
        patches = patches.view(len(error), *weight.shape[2:], *error.shape[2:])
        # [clients, channels, kh, kw, rows, columns, batch]: first fold the rows, then the columns.
        by_rows = _fold(patches, 2, 3, height, self.stride[0])
        return unpadded(_fold(by_rows, 2, 3, width, self.stride[1]), self.padding)


def padded(images: Tensor, padding: Pair) -> Tensor:
    top, left = padding
    return functional.pad(images, (0, 0, left, left, top, top)) if top or left else images


def unpadded(images: Tensor, padding: Pair) -> Tensor:
    top, left = padding
    return images[:, :, top : images.shape[2] - top, left : images.shape[3] - left]


def _fold(parts: Tensor, across: int, along: int, size: int, stride: int) -> Tensor:
    """Add up the slices `across` an axis, each shifted by its number `along` one of its own."""
    slices = parts.unbind(across)
    shape = list(slices[0].shape)
    reach, shape[along] = (shape[along] - 1) * stride + 1, size
    total = parts.new_zeros(shape)
    for shift, part in enumerate(slices):
        total[(*[slice(None)] * along, slice(shift, shift + reach, stride))].add_(part)
    return total


@dataclass(frozen=True)
class MaxPool(Layer):
    options: tuple[Pair, Pair, Pair, Pair, bool]
    """Size, stride, padding, dilation and ceil_mode."""

    def forward(self, x: Tensor, weight: None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        images = _batch_as_channels(x)
        pooled, where = torch.ops.aten.max_pool2d_with_indices.default(images, *self.options)
        return _batch_last(pooled, x), (images, where)

    def backward(self, error: Tensor, kept: tuple[Tensor, Tensor], weight: None) -> Tensor:
        spread = torch.ops.aten.max_pool2d_with_indices_backward.default(
            _batch_as_channels(error), kept[0], *self.options, kept[1]
        )
        return _batch_last(spread, error)


def _batch_as_channels(x: Tensor) -> Tensor:
    """PyTorch pools fastest with the channels last, and to it our batch can be the channels."""
    return x.flatten(0, 1).permute(0, 3, 1, 2)


def _batch_last(images: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(images.permute(0, 2, 3, 1), 0, like.shape[:2])


class ImagesToRows(Layer):
    def forward(self, x: Tensor, weight: None) -> tuple[Tensor, torch.Size]:
        return x.flatten(1, 3).mT, x.shape

    def backward(self, error: Tensor, kept: torch.Size, weight: None) -> Tensor:
        return error.mT.contiguous().view(kept)
