"""The space in which an attack searches: pixels in [0, 1], or else the model's own inputs."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedsim.data.spec import DataSpec
from fedsim.data.tokenizer import Tokenizer
from fedsim.federation.stages.recording.store import NO_TOKEN

_CHROMA_WEIGHT = 3.0
_SMOOTH_FROM_PIXELS = 32 * 32


@dataclass(frozen=True)
class InputSpace:
    spec: DataSpec
    dtype: torch.dtype
    tokenizer: Tokenizer | None = None
    """With one, a text is a row of its ids that is filled up with `NO_TOKEN`."""

    @property
    def is_text(self) -> bool:
        return self.spec.kind == "tokens" or self.tokenizer is not None

    @property
    def text_length(self) -> int:
        return self.spec.text_length or math.prod(self.spec.input_shape)

    @property
    def has_classes(self) -> bool:
        """Whether a sample's target is one class."""
        return bool(self.spec.classes) and not self.spec.positions

    @property
    def column_sizes(self) -> list[int]:
        """Of a table: how many numbers a row has, and then each categorical column's indicators."""
        sizes = [len(levels) for levels in self.spec.categories.values() if levels]
        return [self.spec.input_shape[0] - sum(sizes), *sizes]

    @property
    def is_image(self) -> bool:
        return self.spec.kind == "image"

    @property
    def levels(self) -> float:
        """The steps from black to white in the stored images; 255 where they came as floats."""
        black, white = self.spec.pixel_range
        steps = self.spec.input_scaling.divisor * (white - black)
        return steps if steps.is_integer() and steps > 2 else 255

    def to_model(self, guess: Tensor) -> Any:
        if self.tokenizer is not None:
            is_token = guess != NO_TOKEN
            ids = guess.where(is_token, self.tokenizer.padding)
            return {"input_ids": ids, "attention_mask": is_token.long()}
        return self.spec.from_pixels(guess) if self.is_image else guess

    def as_text(self, ids: list[int]) -> str:
        if self.tokenizer is not None:
            return str(self.tokenizer.own.decode(ids))
        return " ".join(self.spec.vocabulary[token] for token in ids)

    def from_model(self, inputs: Tensor) -> Tensor:
        return self.spec.to_pixels(inputs).clamp(0, 1) if self.is_image else inputs

    def to_original_units(self, guess: Tensor) -> Tensor:
        """Images stay in [0, 1]; a table's rows get their columns' units back."""
        mean, std = self._scaling(guess)
        return guess if self.is_image else guess * std + mean

    def clamp_(self, guess: Tensor) -> None:
        if self.is_image:
            guess.clamp_(0, 1)
        elif indicators := self.spec.indicators:
            guess[:, -indicators:].clamp_(0, 1)

    def settled(self, guess: Tensor) -> Tensor:
        """Within the bounds, and in a table with one category a column, or none."""
        guess = guess.nan_to_num()
        self.clamp_(guess)
        if not self.spec.indicators:
            return guess
        numbers, *columns = guess.split(self.column_sizes, dim=1)
        chosen = [
            functional.one_hot(column.argmax(dim=1), column.shape[1])
            * (column.sum(dim=1, keepdim=True) >= 0.5)
            for column in columns
        ]
        return torch.cat([numbers, *chosen], dim=1)

    def mean_input(self, count: int) -> Tensor:
        """The data's mean as far as the server knows it, and otherwise grey."""
        zeros = torch.zeros(count, *self.spec.input_shape, dtype=self.dtype)
        known = any(self.spec.input_scaling.mean)
        return self.from_model(zeros) if known or not self.is_image else zeros + 0.5

    def synthetic_inputs(self, count: int, generator: torch.Generator) -> Tensor:
        """Random inputs that need no data: for images, noise with a natural spectrum."""
        noise = torch.randn(count, *self.spec.input_shape, generator=generator, dtype=self.dtype)
        if self.is_image:
            height, width = noise.shape[2:]
            squares = torch.fft.fftfreq(height)[:, None] ** 2 + torch.fft.fftfreq(width) ** 2
            coloured = noise.mean(dim=1, keepdim=True) + 0.2 * noise
            noise = torch.fft.ifft2(torch.fft.fft2(coloured) * (squares + height**-2) ** -0.6).real
            noise = self.mean_input(count) + 0.25 * noise / noise.std()
        self.clamp_(noise)
        return noise

    def total_variation(self, guess: Tensor) -> Tensor:
        """The mean absolute difference between neighbouring pixels."""
        if not self.is_image:
            return guess.new_zeros(())
        return guess.diff(dim=2).abs().mean() + guess.diff(dim=3).abs().mean()

    def colour_tv(self, guess: Tensor) -> Tensor:
        """Isotropic total variation with shared edges, which charges more for changes of hue."""
        if not self.is_image:
            return guess.new_zeros(())
        grey = guess.mean(dim=1, keepdim=True)
        parts = torch.cat([3**0.5 * grey, _CHROMA_WEIGHT * (guess - grey)], dim=1)
        across = functional.pad(parts.diff(dim=3), (0, 1))
        down = functional.pad(parts.diff(dim=2), (0, 0, 0, 1))
        # In a very small image every pixel is near an edge, so smoothness says little.
        trust = min(1.0, guess[0, 0].numel() / _SMOOTH_FROM_PIXELS)
        return trust * ((across.square() + down.square()).sum(dim=1) + 1e-4).sqrt().mean()

    def _scaling(self, like: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = self.spec.input_scaling.affine(like.dim())
        return mean.to(like), std.to(like)
