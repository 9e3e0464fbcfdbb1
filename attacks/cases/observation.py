"""All that an attacker has: an honest but curious server's view of one client's round."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedsim.training.layout import Buffers
from fedsim.training.model import Model
from fedsim.training.objective import Pull, Terms
from fedsim.training.recurrent import RECURRENT
from fedsim.training.settings import ClientSettings

from ..client.dropout import Rates
from .space import InputSpace


@dataclass(frozen=True)
class Observation:
    model: Model
    space: InputSpace
    start: Tensor
    end: Tensor
    buffers: Buffers
    end_floats: Tensor
    """The float buffers as the client returned them."""
    samples: int
    steps: int
    settings: ClientSettings
    """The client's settings, with this round's learning rate as `lr`."""
    terms: Terms
    dropout: Rates = field(default_factory=dict)
    """The client's. The attacker's model has none."""
    assumed: tuple[str, ...] = ()
    """The `settings` that nobody gave."""
    rounding: str | None = None
    """What storage in half precision has done to the update, in a sentence."""
    defence: str | None = None
    """A description of the clipping and noise between training and `end`."""
    clients: int = 1
    """Above 1 this is a cohort's mean update, with all their samples and their mean `steps`."""

    @property
    def batch_size(self) -> int:
        size, each = self.settings.batch_size, math.ceil(self.samples / self.clients)
        return each if size == "full" else min(size, each)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.clients / self.batch_size)

    def moved_to(self, model: Model) -> "Observation":
        """With this copy of its model, and on that one's device."""
        device = model.device
        pull, linear = self.terms.pull, self.terms.linear
        return replace(
            self,
            model=model,
            start=self.start.to(device),
            end=self.end.to(device),
            buffers=Buffers(*(part.to(device) for part in self.buffers)),
            end_floats=self.end_floats.to(device),
            terms=Terms(
                pull and Pull(pull.toward.to(device), float(pull.strength)),
                None if linear is None else linear.to(device),
            ),
        )

    @cached_property
    def update(self) -> Tensor:
        return self.end - self.start

    @property
    def is_informative(self) -> bool:
        return bool(self.steps and self.update.any() and self.update.isfinite().all())

    def split(self, flat: Tensor) -> list[Tensor]:
        return self.model.layout.parameters.split(flat)

    def affine(self) -> tuple[float, Tensor]:
        """(c, o) such that weight decay and the strategy's terms have the gradient c u + o."""
        curvature, offset = self.terms.as_affine(self.settings.l2_penalty, self.start[None])
        offset = torch.zeros_like(self.start) if offset is None else offset.reshape(-1)
        return 0.0 if curvature is None else float(curvature), offset

    @property
    def is_one_adam_step(self) -> bool:
        return self.settings.optimizer != "sgd" and self.steps == self.clients == 1

    @cached_property
    def clipping_factor(self) -> float:
        """What clipping multiplied the update by, where the update shows it, and otherwise 1.

        Adam's first step moves most weights by the rate, besides their decay.
        """
        if self.defence is None or not self.is_one_adam_step or not self.is_informative:
            return 1.0
        decay = self.settings.decoupled_decay * self.start
        unclipped = self.settings.lr * (self.update.sign() - decay)
        factors = (self.update / unclipped)[self.update != 0]
        # The largest factors are those of rounding and noise.
        return float(factors.kthvalue(math.ceil(0.75 * len(factors))).values)

    @cached_property
    def mean_gradient(self) -> Tensor:
        """The data's gradient, as if it had been the same at every step.

        SGD's response to that gradient, and to the known terms, is then linear, so both are
        computed and the second is subtracted. Under Adam this is the mean step, without the rate
        and AdamW's decay.
        """
        if self.settings.optimizer != "sgd":
            decay = 1 - (1 - self.settings.lr * self.settings.decoupled_decay) ** self.steps
            descent = -self.update / self.clipping_factor - decay * self.start
            return descent / (self.settings.lr * self.steps)
        curvature, offset = self.affine()
        settings, moved, velocity = self.settings, 0.0, 0.0
        for _ in range(self.steps):
            slope = 1 + curvature * moved
            velocity = settings.momentum * velocity + slope
            direction = slope + settings.momentum * velocity if settings.nesterov else velocity
            moved -= settings.lr * direction
        return self.update / moved - (curvature * self.start + offset)

    @property
    def middle(self) -> float:
        """How far along the update the steps' gradients were taken, on average."""
        return (self.steps - 1) / (2 * self.steps)

    def loss(
        self, weights: list[Tensor], guess: Tensor, targets: Tensor, shares: Tensor | None = None
    ) -> Tensor:
        """The client's loss on one batch, in training mode. The buffers are left as they were."""
        self.model.set_mode(True, len(guess))
        buffers = [buffer[0] for buffer in self.model.layout.stack_buffers(self.buffers, 1)]
        with twice_differentiable(self.model):
            return self.model.loss(weights, buffers, self.space.to_model(guess), targets, shares)[0]


@contextmanager
def twice_differentiable(model: Model) -> Iterator[None]:
    """The fused kernels of attention, and cuDNN's recurrent ones, have no second derivative."""
    uses_cudnn = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = uses_cudnn and RECURRENT.isdisjoint(model.traits.operations)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = uses_cudnn
