"""Convolutions with many channels, as products frequency by frequency.

Along an axis of n points, y_i = sum_j w_j x_(i+j) is 1/n sum_f Re(X_f W_f* exp(i t_f i)), where
X and W are the Fourier transforms and t_f = 2 pi f / n. With p = 0, 2 pi/3 and 4 pi/3,

    Re(a b c) = 4/3 sum_p Re(a exp(i p)) Re(b exp(i p)) Re(c exp(i p))

so a pair of frequencies takes three real products. A 5x5 filter on a 12x12 image then needs 289
for each pair of channels, in place of 1,600.

Mathieu, Henaff and LeCun, "Fast Training of Convolutional Networks through FFTs", ICLR 2014.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.training.backends.fused.layers import Layer, Pair, padded, unpadded
from fedsim.training.backends.stacked.gradients import Gradient

# The transforms run far below the speed of a large product, so a small saving is none.
_WORTHWHILE_SHARE = 0.4


class _Bases(NamedTuple):
    """For one axis, the matrices from points to spectral terms."""

    image: Tensor
    filter: Tensor
    output: Tensor


@cache
def _bases(points: int, kernel: int, dtype: torch.dtype, device: torch.device) -> _Bases:
    terms: list[tuple[float, float, float]] = []
    for frequency in range(points // 2 + 1):
        angle = 2 * math.pi * frequency / points
        is_real = 2 * frequency % points == 0
        thirds = [(angle, 2 * math.pi * third / 3, 8 / 3) for third in range(3)]
        terms += [(angle, 0, 1)] if is_real else thirds
    angles, phases, factors = torch.tensor(terms, dtype=torch.float64).T[..., None]
    turns = angles * torch.arange(points)
    waves = (turns + phases).cos()
    matrices = (phases - turns).cos(), waves[:, :kernel], waves[:, : points - kernel + 1]
    image, filter, output = (matrix.to(device, dtype) for matrix in matrices)
    return _Bases(image, filter, output * (factors / points).to(output))


def is_worthwhile(filters: Sequence[int], image: Pair) -> bool:
    """For filters of this shape, at stride 1 on images of this padded size."""
    outputs, inputs, *kernel = filters
    result = [points - reach + 1 for points, reach in zip(image, kernel, strict=True)]
    rows, columns = ((3 * points - 1) // 2 for points in image)
    transforms = sum(
        channels * rows * width * (height + columns)
        for channels, (height, width) in ((inputs, image), (outputs, result))
    )
    direct = math.prod(filters) * math.prod(result)
    return rows * columns * inputs * outputs + transforms < _WORTHWHILE_SHARE * direct


@dataclass
class _Kept:
    bases: tuple[_Bases, _Bases]
    images: Tensor
    filters: Tensor
    errors: Tensor | None = None

    def transformed(self, error: Tensor) -> Tensor:
        if self.errors is None:
            self.errors = _to_spectrum([b.output for b in self.bases], error.permute(2, 3, 0, 1, 4))
        return self.errors


@dataclass(frozen=True)
class SpectralConvolution(Layer):
    padding: Pair

    weights = 1
    takes_images = True

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, _Kept]:
        x = padded(x, self.padding)
        down, across = (
            _bases(x.shape[2 + axis], weight.shape[3 + axis], x.dtype, x.device) for axis in (0, 1)
        )
        images = _to_spectrum([down.image, across.image], x.permute(2, 3, 0, 1, 4))
        filters = _to_spectrum([down.filter, across.filter], weight.permute(3, 4, 0, 1, 2))
        output = _from_spectrum([down.output, across.output], torch.bmm(filters, images))
        return output.permute(2, 3, 0, 1, 4).contiguous(), _Kept((down, across), images, filters)

    def gradient(self, error: Tensor, kept: _Kept) -> Gradient:
        spectrum = torch.bmm(kept.transformed(error), kept.images.mT)
        return _from_spectrum([b.filter for b in kept.bases], spectrum).permute(2, 3, 4, 0, 1)

    def backward(self, error: Tensor, kept: _Kept, weight: Tensor) -> Tensor:
        spectrum = torch.bmm(kept.filters.mT, kept.transformed(error))
        errors = _from_spectrum([b.image for b in kept.bases], spectrum).permute(2, 3, 0, 1, 4)
        return unpadded(errors, self.padding).contiguous()


def _to_spectrum(matrices: list[Tensor], points: Tensor) -> Tensor:
    """From `[height, width, clients, a, b]` to `[terms x clients, a, b]`."""
    return _along_both(matrices[0], matrices[1], points).view(-1, *points.shape[3:])


def _from_spectrum(matrices: list[Tensor], spectrum: Tensor) -> Tensor:
    down, across = matrices
    points = _along_both(down.T, across.T, spectrum.view(len(down), len(across), -1))
    return points.view(*points.shape[:2], -1, *spectrum.shape[1:])


def _along_both(down: Tensor, across: Tensor, values: Tensor) -> Tensor:
    halfway = (down @ values.flatten(1)).view(len(down), values.shape[1], -1)
    return torch.bmm(across.expand(len(down), -1, -1), halfway)
