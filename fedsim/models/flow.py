"""Neural transport: a normalising flow."""

import math
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.data.spec import DataSpec
from fedsim.models.controlled_flow import Activation, ControlledFlow, Method
from fedsim.models.neural_ode import FlowOptions
from fedsim.models.pictures.densities import draw_density
from fedsim.models.source import Trained
from fedsim.training.tasks import Likelihood, Task

_SHOWN = 1000


class Density(nn.Module):
    """log rho(x) = log N(flow(x); 0, I) + the integral of the divergence along x's path."""

    def __init__(self, flow: ControlledFlow) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, inputs: Tensor) -> Tensor:
        ends, log_determinant = self.flow.with_log_determinant(inputs)
        return log_determinant - (ends.square() + math.log(2 * math.pi)).sum(dim=1) / 2

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Points drawn from the density, scaled as the module's inputs are."""
        w = self.flow.w
        normal = torch.randn(count, w.shape[-1], generator=generator, dtype=w.dtype)
        return self.flow.inverse(normal.to(w.device))


class Flow(FlowOptions):
    """A normalising flow: a neural ODE that carries the inputs' density to the standard normal.

    It is trained by likelihood (Chen et al. 2018), and its loss is the mean of -log density in the
    data's own units. Targets only serve the partition.
    """

    width: PositiveInt = 32
    """Neurons in the vector field."""
    activation: Activation = "tanh"
    """The nonlinearity sigma. The likelihood has a gradient only through a smooth one."""
    solver: Method = "rk4"
    """As for "neural-ode". With coarse steps the density no longer integrates to 1."""

    kinds = ("table", "tensor")

    def build(self, spec: DataSpec) -> nn.Module:
        if len(spec.input_shape) != 1 or spec.categories:
            raise InputError(
                "model.name: a flow takes rows of numbers. Flatten the inputs, and list text "
                "columns in data.ignore."
            )
        return Density(self._flow(spec.input_shape[0]))

    def training_task(self, usual: Task | None, spec: DataSpec) -> Task:
        if self.loss is not None:
            raise InputError("model.loss: a flow is trained by likelihood. Leave model.loss out.")
        return Likelihood(log_volume=_log_volume(spec))

    def inspect(self, trained: Trained, folder: Path) -> dict[str, Any]:
        density, spec = trained.module, trained.spec
        assert isinstance(density, Density)
        scaling, dtype = spec.input_scaling, density.flow.w.dtype
        draw_density(
            lambda points: (density(scaling.apply(points, dtype)) - _log_volume(spec)).exp(),
            scaling.undo(trained.held_out.inputs[:_SHOWN]),
            scaling.undo(density.sample(_SHOWN)),
            spec.axes,
            trained.title,
            folder / "density.png",
        )
        return {}


def _log_volume(spec: DataSpec) -> float:
    scaling = spec.input_scaling
    scales = scaling.divisor * torch.tensor(scaling.std, dtype=torch.float64)
    return float(scales.log().expand(spec.input_shape[0]).sum())
