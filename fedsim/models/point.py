"""The model of an analytic objective: the point itself."""

import torch
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.data.spec import DataSpec
from fedsim.models.source import ModelSource


class _Point(nn.Module):
    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.x = nn.Parameter(start)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.x.expand(len(inputs), -1)


class Point(ModelSource):
    """The argument x of an analytic objective, in float64."""

    start: float | list[float] = 0.0
    """The initial point, or one number for all its coordinates."""

    kinds = ("objective",)

    def build(self, spec: DataSpec) -> nn.Module:
        if isinstance(self.start, list) and len(self.start) != spec.outputs:
            raise InputError(f"model.start: give {spec.outputs} coordinates, or one number.")
        return _Point(torch.tensor(self.start, dtype=torch.float64).expand(spec.outputs).clone())
