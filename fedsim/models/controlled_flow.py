"""The flow of x' = W(t) sigma(A(t) x + b(t)), with controls that are constant on each piece."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

Activation = Literal["relu", "tanh", "clipped"]
Method = Literal["euler", "rk4", "dopri5", "dopri8", "bosh3"]
Field = Callable[[Tensor], Tensor]

# Each activation, and its derivative as a function of its output.
_ACTIVATIONS: dict[Activation, tuple[Field, Field]] = {
    "relu": (torch.relu, torch.sign),
    "tanh": (torch.tanh, lambda output: 1 - output.square()),
    "clipped": (lambda s: s.clamp(0, 1), lambda output: torch.sign(output * (1 - output))),
}


@dataclass(frozen=True)
class Solver:
    method: Method = "euler"
    steps: int = 1
    """Steps a piece; for an adaptive method, the times at which it reports."""
    tolerance: float = 1e-5

    def states(
        self, field: Field, state: Tensor, duration: float, controls: tuple[Tensor, ...]
    ) -> Iterator[Tensor]:
        """The state after each step. `field` depends on no other parameters than `controls`."""
        if self.method not in ("euler", "rk4"):
            yield from self._adaptive(field, state, duration, controls)
            return
        # These are written out: torchdiffeq's fixed steps cost several times as much a call.
        h = duration / self.steps
        for _ in range(self.steps):
            slope = field(state)
            if self.method == "rk4":
                second = field(state.add(slope, alpha=h / 2))
                third = field(state.add(second, alpha=h / 2))
                slope = (slope + 2 * (second + third) + field(state.add(third, alpha=h))) / 6
            state = state.add(slope, alpha=h)
            yield state

    def _adaptive(
        self, field: Field, state: Tensor, duration: float, controls: tuple[Tensor, ...]
    ) -> Iterator[Tensor]:
        from torchdiffeq import odeint_adjoint

        times = torch.linspace(0, duration, self.steps + 1, device=state.device, dtype=state.dtype)
        yield from odeint_adjoint(
            lambda _, x: field(x),
            state,
            times,
            rtol=self.tolerance,
            atol=self.tolerance,
            method=self.method,
            adjoint_params=controls,
        )[1:]


class ControlledFlow(nn.Module):
    """On a piece, x' = sum_k w_k sigma(a_k.x + b_k). `w` and `a` are `[pieces, width, d]`."""

    def __init__(
        self,
        w: Tensor,
        a: Tensor,
        b: Tensor,
        duration: float,
        activation: Activation,
        solver: Solver,
    ) -> None:
        super().__init__()
        self.w, self.a, self.b = nn.Parameter(w), nn.Parameter(a), nn.Parameter(b)
        self.duration = duration
        """How long each piece lasts."""
        self.activation = activation
        self.solver = solver

    @property
    def pieces(self) -> int:
        return len(self.w)

    def forward(self, x: Tensor) -> Tensor:
        return self._final_state(x)

    def trajectory(self, x: Tensor) -> Tensor:
        """The states at time 0 and after each step, `[times, batch, d]`."""
        return torch.stack([x, *self._integrate(x)])

    def inverse(self, x: Tensor) -> Tensor:
        """The flow backward in time, which is that of -w with the pieces reversed."""
        return self._final_state(x, backward=True)

    def with_log_determinant(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The flow, and log det of its Jacobian: the integral of the field's divergence."""
        extended = self._final_state(nn.functional.pad(x, (0, 1)), with_volume=True)
        return extended[..., :-1], extended[..., -1]

    def _final_state(self, state: Tensor, **options: bool) -> Tensor:
        for reached in self._integrate(state, **options):
            state = reached
        return state

    def _integrate(
        self, state: Tensor, backward: bool = False, with_volume: bool = False
    ) -> Iterator[Tensor]:
        pieces = list(zip(self.w, self.a, self.b, strict=True))
        for w, a, b in reversed(pieces) if backward else pieces:
            field = self._field(w, a, b, -1 if backward else 1, with_volume)
            for reached in self.solver.states(field, state, self.duration, (w, a, b)):
                yield reached
            state = reached

    def _field(self, w: Tensor, a: Tensor, b: Tensor, sign: int, with_volume: bool) -> Field:
        sigma, derivative = _ACTIVATIONS[self.activation]

        def velocity(x: Tensor) -> Tensor:
            return sigma(nn.functional.linear(x, a, b)) @ (w if sign > 0 else -w)

        def with_divergence(state: Tensor) -> Tensor:
            hidden = sigma(nn.functional.linear(state[..., :-1], a, b))
            divergence = derivative(hidden) @ (a * w).sum(dim=1, keepdim=True)
            return torch.cat([hidden @ w, divergence], dim=-1)

        return with_divergence if with_volume else velocity


class OdeNetwork(nn.Module):
    """readout(flow(lift(x)))."""

    def __init__(self, lift: nn.Module, flow: ControlledFlow, readout: nn.Module) -> None:
        super().__init__()
        self.lift, self.flow, self.readout = lift, flow, readout

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.readout(self.flow(self.lift(inputs.flatten(1))))
        return outputs

    def trajectory(self, inputs: Tensor) -> Tensor:
        """The states at time 0 and after each step, `[times, batch, dimension]`."""
        return self.flow.trajectory(self.lift(inputs.flatten(1)))

    def cut(self, pieces: int) -> "OdeNetwork":
        """A copy that reads out after its first so many pieces."""
        short = copy.deepcopy(self)
        for name, controls in self.flow.named_parameters():
            setattr(short.flow, name, nn.Parameter(controls.detach()[:pieces].clone()))
        return short


def affine(weight: ArrayLike, bias: ArrayLike) -> nn.Linear:
    """A dense layer in float64 with exactly these values."""
    weight, bias = (torch.as_tensor(values, dtype=torch.float64) for values in (weight, bias))
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
    layer.bias = nn.Parameter(bias.expand(len(weight)).clone())
    return layer
