"""The data specification: all that a server, a device or a saved model must know of the data."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Literal, Self, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from fedsim.core.limits import require_memory
from fedsim.data.arrays.layout import ArrayLayout, ends_in_channels
from fedsim.data.lazy.store import LazySamples
from fedsim.data.samples import IGNORE_INDEX, Collated, Samples, SampleStore, floats_as
from fedsim.data.tables.notation import DecimalMark

Kind = Literal["image", "table", "tensor", "tokens", "objective", "structured"]
TaskName = Literal["classification", "regression"]

_Store = TypeVar("_Store", bound=SampleStore)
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


class InputForm(BaseModel):
    """One of a structured sample's inputs. Where lengths differ, `shape` is an example."""

    model_config = ConfigDict(frozen=True)

    name: str | None
    dtype: str = Field(pattern=r"^(bool|(u?int|b?float|complex)\d+)$")
    shape: tuple[int, ...]
    example: int = 1
    """An integer that the model takes. A one is a token id, a length and a mask's entry."""


class DataSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: Kind
    """A sample is "structured" unless its input is one tensor of one shape."""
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
    decimal_marks: dict[str, DecimalMark] = {}
    """That of each numeric column, where the scenario or the training file showed it."""
    encoding: str | None = None
    sheet: str | None = None
    """The training files' encoding and worksheet, where the scenario named them."""
    text_column: str | None = None
    """The column that the texts were in."""
    tokens: Literal["words", "characters"] = "words"
    """What the `vocabulary` holds."""
    text_length: int | None = None
    """For texts that a pretrained model's tokeniser encodes: the most tokens of one."""
    vocabulary: tuple[str, ...] = ()
    """For text, the word of each token id. Id 0 is the padding, and has the empty word."""
    pixel_range: tuple[float, float] = (0.0, 1.0)
    """Black and white, after `divisor`. A user's function may return images in other units."""
    deep_images: bool = False
    """Whether image files of more than 8 bits a channel were read in their own units."""
    input_scaling: Scaling = Scaling()
    target_scaling: Scaling = Scaling()
    inputs: tuple[InputForm, ...] = ()
    """Those of a structured sample."""
    array_layout: ArrayLayout | None = None
    """For data from .npz or LEAF's files."""
    input_name: str | None = None
    target_name: str | None = None
    """The keys of a sample that is a dict: of its only input, and of its target."""
    positions: bool = False
    """Whether a sample has any number of scored targets, such as one for each token or pixel."""
    target_shape: tuple[int, ...] = ()
    """As it was given, for positions and for regression targets of several axes."""
    ignore_index: int = IGNORE_INDEX
    next_token: bool = False
    """Whether the targets are a language model's tokens. `classes` then serve the partition."""
    multi_label: bool = False
    """Whether `targets` names classes, of which a sample has any number."""
    tokenizer: str | None = None
    """The checksum of the pretrained tokeniser that encodes the texts."""
    padding: int | None = None
    """The id that the model has for padding its token ids."""

    @property
    def is_plain(self) -> bool:
        """Whether a sample is one tensor of one shape, with a target that is always scored."""
        return self.kind != "structured" and not self.positions

    @property
    def has_labels(self) -> bool:
        """Whether each sample has a class or a number of its own."""
        return bool(self.outputs) and (self.next_token or not self.positions)

    @property
    def has_channels_last(self) -> bool:
        """Whether the model gets images whose channels come last."""
        return self.kind == "tensor" and ends_in_channels(self.input_shape)

    @property
    def outputs(self) -> int:
        return len(self.classes or self.targets)

    @property
    def task(self) -> TaskName | None:
        if self.classes or self.next_token or self.multi_label:
            return "classification"
        return "regression" if self.targets else None

    @property
    def indicators(self) -> int:
        return sum(map(len, self.categories.values()))

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        return self.features[: len(self.features) - self.indicators]

    @property
    def feature_columns(self) -> tuple[str, ...]:
        """The columns of a table that its features come from."""
        return *self.numeric_columns, *(name for name, levels in self.categories.items() if levels)

    def with_columns(self, numeric: Sequence[str], categories: dict[str, tuple[str, ...]]) -> Self:
        """For a table with these feature columns."""
        indicators = [f"{name}={level}" for name, levels in categories.items() for level in levels]
        features = (*numeric, *indicators)
        form = {"features": features, "categories": categories, "input_shape": (len(features),)}
        return self.model_copy(update=form)

    @property
    def input_forms(self) -> tuple[InputForm, ...]:
        """What a trained model is served with: floats in the data's own units, or token ids."""
        if self.kind == "structured":
            return self.inputs
        dtype = "int64" if self.kind == "tokens" else "float64"
        return (InputForm(name=self.input_name, dtype=dtype, shape=self.input_shape),)

    @property
    def axes(self) -> tuple[str, ...]:
        """A name for each coordinate of a row of numbers."""
        return self.features or tuple(f"x{axis}" for axis in range(self.input_shape[0]))

    def to_pixels(self, images: Tensor) -> Tensor:
        """From what the model sees to values from 0 (black) to 1 (white)."""
        mean, std = (part.to(images) for part in self.input_scaling.affine(images.dim()))
        black, white = self.pixel_range
        return (images * std + mean - black) / (white - black)

    def from_pixels(self, pixels: Tensor) -> Tensor:
        mean, std = (part.to(pixels) for part in self.input_scaling.affine(pixels.dim()))
        black, white = self.pixel_range
        return (black + (white - black) * pixels - mean) / std

    def expand(self, inputs: Tensor) -> Tensor:
        """A table's inputs with their indicators, if they do not have them yet.

        Until then a categorical column is one number: its category from 1, or 0 for none.
        """
        if not self.categories or inputs.shape[1] == len(self.features):
            return inputs
        numeric = len(self.numeric_columns)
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

    def prepare(self, raw: _Store, dtype: torch.dtype) -> _Store:
        """Samples as the model sees them. Integer inputs, such as token ids, stay as they are."""
        if isinstance(raw, LazySamples):
            padded = raw.padded(self.input_name or "input_ids", self.padding)
            return padded.mapped(lambda batch: self._prepare_batch(batch, dtype))
        assert isinstance(raw, Samples)
        shape = (len(raw), *self.input_shape) if self.fill else raw.inputs.shape
        require_memory(
            raw.inputs.nbytes + math.prod(shape) * dtype.itemsize,
            f"data.name: {len(raw):,} samples, scaled,",
            "Set data.train_size, or make the samples smaller.",
        )
        return type(raw)(*self._prepare_batch(Collated(*raw.tensors), dtype))

    def _prepare_batch(self, batch: Collated, dtype: torch.dtype) -> Collated:
        inputs, targets = batch
        if not isinstance(inputs, Tensor):
            inputs = batch.map(lambda values: floats_as(dtype, values)).inputs
        elif self.fill:
            inputs = self._prepare_table(inputs, dtype).contiguous()
        elif inputs.is_floating_point() or inputs.dtype == torch.uint8:
            inputs = self.input_scaling.apply(inputs, dtype).contiguous()
        else:
            inputs = inputs.contiguous()
        if self.targets and not self.classes:
            targets = self.target_scaling.apply(targets, dtype)
        return Collated(inputs, floats_as(dtype, targets).contiguous())

    def _prepare_table(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """Indicators are not scaled, so the categories' numbers pass through, to be expanded."""
        width, whole = inputs.shape[1], self.input_scaling
        scaling = whole.model_copy(update={"mean": whole.mean[:width], "std": whole.std[:width]})
        fill, rows = inputs.new_tensor(self.fill[:width]), max(1, _BLOCK_VALUES // width)
        scaled = torch.empty_like(inputs, dtype=dtype)
        for block, out in zip(inputs.split(rows), scaled.split(rows), strict=True):
            out.copy_(scaling.apply(torch.where(block.isnan(), fill, block), dtype))
        return self.expand(scaled)
