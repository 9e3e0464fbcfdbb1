"""A function with many hills, to be learned from few of its points."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec

_HALF_WIDTH = 2.5
_GRID = {1: 2001, 2: 31}
_TEST_GRID = {1: 4000, 2: 100}


def rastrigin(points: Tensor) -> Tensor:
    square = points.square().sum(dim=1)
    hills = 10 * (1 - torch.cos(2 * torch.pi * points)).sum(dim=1)
    return hills - 25 * torch.exp(-square / 1.5) - 10 * torch.exp(-square / 0.5)


class Rastrigin(DataSource):
    """Regression on a grid over [-2.5, 2.5]^d, tested on a finer one (Lengyel and Borovykh).

    f(x) = -25 exp(-|x|^2 / 1.5) - 10 exp(-|x|^2 / 0.5) + 10 d - 10 sum_i cos(2 pi x_i)
    """

    dimension: Literal[1, 2] = 1
    """d."""
    grid: int | None = Field(None, ge=2)
    """Training points along each axis. Left out: 2,001 on the line, and 31 in the plane."""

    def load(self, wanted: Wanted) -> RawData:
        spec = DataSpec(kind="tensor", input_shape=(self.dimension,), targets=("f",))
        train, test = self.grid or _GRID[self.dimension], _TEST_GRID[self.dimension]
        return RawData(spec, self._on_grid(train), self._on_grid(test))

    def _on_grid(self, count: int) -> Samples:
        axis = torch.linspace(-_HALF_WIDTH, _HALF_WIDTH, count, dtype=torch.float64)
        points = torch.cartesian_prod(*[axis] * self.dimension).view(-1, self.dimension)
        return Samples(points, rastrigin(points)[:, None])
