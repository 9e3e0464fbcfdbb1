"""The resizing and normalisation that a pretrained image model expects."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.nn import functional

from fedsim.core.errors import InputError
from fedsim.data.spec import DataSpec


@dataclass(frozen=True)
class ImagePreprocessing:
    """It is applied batch by batch, after augmentation, so small images stay small in memory."""

    spec: DataSpec
    size: tuple[int, int]
    """The height and width that the model takes."""
    shorter_side: int | None
    """What an image is resized to before its centre is cropped. Without it, `size` itself."""
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.spec.kind != "image" or self.spec.positions:
            raise InputError(
                "model.name: this model takes grey or colour images of one size, with a target for "
                "each image. Resize them in your Dataset, or bring a model of your own."
            )

    def at(self, side: int | None) -> Self:
        return self if side is None else replace(self, size=(side, side), shorter_side=side)

    @property
    def normalises(self) -> bool:
        """Floats that do not lie between 0 and 1 are taken to be normalised already."""
        return self.spec.pixel_range == (0, 1) or self.spec.input_scaling.divisor != 1

    def __call__(self, inputs: Tensor) -> Tensor:
        images = self.spec.to_pixels(inputs)
        if images.shape[2:] != self.size:
            images = self._resized(images)
        images = images.expand(-1, len(self.mean), -1, -1)
        if not self.normalises:
            black, white = self.spec.pixel_range
            return black + (white - black) * images
        mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (images - mean) / std

    def __str__(self) -> str:
        (height, width), side = self.size, self.shorter_side
        text = f"resize to {height}x{width}"
        if side is not None:
            text = f"resize the shorter side to {side}, crop the central {height}x{width}"
        if not self.normalises:
            return f"{text}; the values lie beyond 0 to 1, and are taken to be normalised already"
        mean, std = (", ".join(f"{v:g}" for v in values) for values in (self.mean, self.std))
        return f"{text}; pixels from 0 to 1, less ({mean}), over ({std})"

    def _resized(self, images: Tensor) -> Tensor:
        sides, shorter = images.shape[2:], self.shorter_side
        resized = self.size if shorter is None else [shorter * side // min(sides) for side in sides]
        images = functional.interpolate(images, resized, mode=self.interpolation, antialias=True)
        for axis, (have, want) in enumerate(zip(resized, self.size, strict=True), start=2):
            images = images.narrow(axis, round((have - want) / 2), want)
        return images.clamp(0, 1)  # a cubic overshoots
