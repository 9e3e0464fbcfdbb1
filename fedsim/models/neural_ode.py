"""Neural ODEs, and their turnpike training."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedsim.data.spec import DataSpec
from fedsim.models.adaptation import unwrapped
from fedsim.models.controlled_flow import Activation, ControlledFlow, Method, OdeNetwork, Solver
from fedsim.models.pictures.trajectories import draw_trajectories
from fedsim.models.source import ModelSource, Trained
from fedsim.training.tasks import Task

_BATCH = 500


@dataclass(frozen=True, kw_only=True)
class Turnpike(Task):
    """Trains on the mean over time of loss(readout(x(t))) + penalty/2 |controls(t)|^2.

    The state then arrives early and rests (Geshkovski and Zuazua 2022).
    """

    at_end: Task
    penalty: float

    @property
    def gives_predictions(self) -> bool:
        return self.at_end.gives_predictions

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.at_end.losses(outputs, targets)

    def totals(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        return self.at_end.totals(outputs, targets)

    def finish(self, means: dict[str, float]) -> dict[str, float]:
        return self.at_end.finish(means)

    def objective(
        self, module: nn.Module, inputs: Tensor, targets: Tensor, shares: Tensor | None
    ) -> Tensor:
        network = unwrapped(module)
        assert isinstance(network, OdeNetwork)
        flow, readouts = network.flow, network.readout(network.trajectory(inputs)[1:])
        along = torch.stack([self.batch_loss(outputs, targets, shares) for outputs in readouts])
        effort = sum(control.square().sum() for control in (flow.w, flow.a, flow.b))
        return along.mean() + self.penalty / 2 * effort / flow.pieces


class FlowOptions(ModelSource):
    width: PositiveInt = 16
    """Neurons in the vector field."""
    pieces: PositiveInt = 4
    """Intervals of time, on each of which the controls are constant."""
    horizon: PositiveFloat = 4.0
    """The final time T."""
    activation: Activation = "relu"
    """The nonlinearity sigma; "clipped" is clip(s, 0, 1)."""
    solver: Method = "euler"
    """Fixed steps by "euler" or "rk4". The others are torchdiffeq's adaptive methods, which are
    differentiated by the adjoint equation and train one client at a time."""
    steps: PositiveInt = 2
    """Steps on each piece. An adaptive solver chooses its own, and reports at these."""
    tolerance: PositiveFloat = 1e-4
    """An adaptive solver's relative and absolute tolerance."""

    def unused_options(self) -> dict[str, str]:
        fixed = self.solver in ("euler", "rk4")
        unused = {"tolerance": f'the solver "{self.solver}" takes fixed steps'} if fixed else {}
        return super().unused_options() | unused

    def _flow(self, dimension: int) -> ControlledFlow:
        """A flow that starts near the identity, whatever its width and horizon."""
        shape = (self.pieces, self.width, dimension)
        return ControlledFlow(
            w=torch.randn(shape) / (2 * self.horizon * math.sqrt(self.width)),
            a=torch.randn(shape) / math.sqrt(dimension),
            b=torch.empty(shape[:2]).uniform_(-1, 1),
            duration=self.horizon / self.pieces,
            activation=self.activation,
            solver=Solver(self.solver, self.steps, self.tolerance),
        )


class NeuralOde(FlowOptions):
    """x' = W(t) sigma(A(t) x + b(t)) on [0, T], and a linear readout of x(T)."""

    lift: PositiveInt | None = None
    """The state's dimension, reached by a trained linear map. Left out: the state is the input."""
    turnpike: bool = False
    """Train on the loss along the whole trajectory, so that the model can be cut short."""
    control_penalty: NonNegativeFloat = 1e-4
    """In turnpike training, the weight of half the controls' mean squared norm."""

    def unused_options(self) -> dict[str, str]:
        unused = {} if self.turnpike else {"control_penalty": "model.turnpike is false"}
        return super().unused_options() | unused

    def build(self, spec: DataSpec) -> nn.Module:
        features = math.prod(spec.input_shape)
        dimension = self.lift or features
        lift = nn.Linear(features, dimension) if self.lift else nn.Identity()
        return OdeNetwork(lift, self._flow(dimension), nn.Linear(dimension, spec.outputs))

    def training_task(self, usual: Task | None, spec: DataSpec) -> Task | None:
        if usual is None or not self.turnpike:
            return usual
        return Turnpike(usual.user_loss, at_end=usual, penalty=self.control_penalty)

    def inspect(self, trained: Trained, folder: Path) -> dict[str, Any]:
        along = inspect_depth(trained, folder / "trajectories.png")
        return {f"half_depth_{name}": value for name, value in along[len(along) // 2].items()}


def inspect_depth(trained: Trained, picture: Path) -> list[dict[str, float]]:
    """The metrics if the model were read out at each of its times, which are also drawn."""
    network, task, samples = trained.module, trained.task, trained.held_out
    assert isinstance(network, OdeNetwork)
    by_batch = []
    for start in range(0, len(samples), _BATCH):
        inputs, targets = samples[start : start + _BATCH].tensors
        readouts = network.readout(network.trajectory(inputs))
        by_batch.append([task.score(outputs, targets) for outputs in readouts])
    along = [task.metrics(*scores) for scores in zip(*by_batch, strict=True)]
    shown = samples[:: math.ceil(len(samples) / _BATCH)]
    states = network.trajectory(shown.inputs)
    horizon = network.flow.duration * network.flow.pieces
    draw_trajectories(states, shown.targets, trained.spec, along, horizon, trained.title, picture)
    return along
