"""The data specification: all that a server, a device or a saved model must know of the data."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer
from torch import Tensor

from fedsim.core.limits import require_memory
from fedsim.data.samples import Samples

Kind = Literal["image", "table", "tensor", "tokens", "objective"]

_BLOCK_VALUES = 2**19


class Scaling(BaseModel):
    """A model sees (value / divisor - mean) / std.

    `mean` and `std` hold one number, or one for each channel or feature.
    """

    model_config = ConfigDict(frozen=True)

    divisor: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def apply(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        if self == Scaling():
            return values.to(dtype)
        working = torch.promote_types(values.dtype, dtype)
        mean, std = (part.to(working) for part in self.affine(values.dim()))
        return values.to(working, copy=True).div_(self.divisor).sub_(mean).div_(std).to(dtype)

    def undo(self, values: Tensor) -> Tensor:
        mean, std = self.affine(values.dim())
        return (values * std + mean) * self.divisor

    def affine(self, dimensions: int) -> tuple[Tensor, Tensor]:
        """`mean` and `std` in float64, shaped for a batch with so many dimensions."""
        shape = (-1, *[1] * (dimensions - 2))
        mean, std = (
            torch.tensor(v, dtype=torch.float64).view(shape) for v in (self.mean, self.std)
        )
        return mean, std


class DataSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: Kind
    input_shape: tuple[int, ...]
    classes: tuple[str, ...] = ()
    """The class of each label; empty for regression."""
    targets: tuple[str, ...] = ()
    """The name of each target; for an analytic objective, of each coordinate."""
    binary_targets: bool = False
    """Whether the regression targets are labels of 0 and 1, as far as is known."""
    features: tuple[str, ...] = ()
    """A table's inputs: a column's name, or `column=category`."""
    categories: dict[str, tuple[str, ...]] = {}
    """A table's categorical columns, whose indicators follow the numeric features."""
    fill: tuple[float, ...] = ()
    """What stands in for an empty cell of each of a table's features."""
    vocabulary: tuple[str, ...] = ()
    """For text, the word of each token id. Id 0 is the padding, and has the empty word."""
    pixel_range: tuple[float, float] = (0.0, 1.0)
    """Black and white, after `divisor`. A user's function may return images in other units."""
    input_scaling: Scaling = Scaling()
    target_scaling: Scaling = Scaling()

    @model_serializer(mode="wrap")
    def _as_in_format_1(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Devices trust an app by a digest that covers this text, so a new default is left out."""
        return {k: v for k, v in dump(self).items() if k != "binary_targets" or v}

    @property
    def outputs(self) -> int:
        return len(self.classes or self.targets)

    @property
    def indicators(self) -> int:
        return sum(map(len, self.categories.values()))

    @property
    def axes(self) -> tuple[str, ...]:
        """A name for each coordinate of a row of numbers."""
        return self.features or tuple(f"x{axis}" for axis in range(self.input_shape[0]))

    def expand(self, inputs: Tensor) -> Tensor:
        """A table's inputs with their indicators, if they do not have them yet.

        Until then a categorical column is one number: its category from 1, or 0 for none.
        """
        if not self.categories or inputs.shape[1] == len(self.features):
            return inputs
        numeric = len(self.features) - self.indicators
        expanded = inputs.new_zeros(len(inputs), len(self.features))
        expanded[:, :numeric] = inputs[:, :numeric]
        counts = [len(levels) for levels in self.categories.values() if levels]
        for codes, start in zip(inputs.T[numeric:], accumulate([numeric, *counts]), strict=False):
            (rows,) = codes.nonzero(as_tuple=True)
            expanded[rows, codes[rows].long() + (start - 1)] = 1
        return expanded

    def expanded_blocks(self, inputs: Tensor) -> Iterator[Tensor]:
        """Apply `expand` a few rows at a time, since many categories would take much memory."""
        rows = max(1, _BLOCK_VALUES // max(1, math.prod(self.input_shape)))
        return map(self.expand, inputs.split(rows))

    def prepare(self, raw: Samples, dtype: torch.dtype) -> Samples:
        """Samples as the model sees them. Integer inputs, such as token ids, stay as they are."""
        inputs, targets = raw.tensors
        shape = (len(inputs), *self.input_shape) if self.fill else inputs.shape
        require_memory(
            inputs.nbytes + math.prod(shape) * dtype.itemsize,
            f"data.name: {len(inputs):,} samples, scaled,",
            "Set data.train_size, or make the samples smaller.",
        )
        if self.fill:
            inputs = self._prepare_table(inputs, dtype)
        elif inputs.is_floating_point() or inputs.dtype == torch.uint8:
            inputs = self.input_scaling.apply(inputs, dtype)
        if not self.classes:
            targets = self.target_scaling.apply(targets, dtype)
        return Samples(inputs.contiguous(), targets.contiguous())

    def _prepare_table(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """Indicators are not scaled, so the categories' numbers pass through, to be expanded."""
        width, whole = inputs.shape[1], self.input_scaling
        scaling = whole.model_copy(update={"mean": whole.mean[:width], "std": whole.std[:width]})
        fill, rows = inputs.new_tensor(self.fill[:width]), max(1, _BLOCK_VALUES // width)
        scaled = torch.empty_like(inputs, dtype=dtype)
        for block, out in zip(inputs.split(rows), scaled.split(rows), strict=True):
            out.copy_(scaling.apply(torch.where(block.isnan(), fill, block), dtype))
        return self.expand(scaled)
