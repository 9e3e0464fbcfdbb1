"""`torch.optim`'s SGD, Adam and AdamW, through its functions.

Its classes would import the compiler, which takes longer than a small run.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedsim.training.settings import ADAM_EPSILON, ClientSettings


class Optimizer:
    def __init__(self, parameters: list[Tensor], settings: ClientSettings, lr: float) -> None:
        self._parameters, self._settings = parameters, settings
        self._options: dict[str, Any] = {"lr": lr, "maximize": False}
        self._options["weight_decay"] = settings.decoupled_decay  # an L2 penalty is in `grad`
        self._velocities: dict[Tensor, Tensor | None] = dict.fromkeys(parameters)
        self._moments = {
            p: (torch.zeros_like(p), torch.zeros_like(p), torch.zeros(()))
            for p in (parameters if settings.optimizer != "sgd" else [])
        }

    @torch.no_grad()
    def step(self) -> None:
        """A parameter without a gradient is passed over, and so is its state."""
        reached = [p for p in self._parameters if p.grad is not None]
        gradients = [p.grad for p in reached if p.grad is not None]
        if self._settings.optimizer != "sgd":
            means, squares, steps = ([self._moments[p][k] for p in reached] for k in range(3))
            first, second = self._settings.betas
            options = {"beta1": first, "beta2": second, "eps": ADAM_EPSILON, **self._options}
            options |= {"amsgrad": False, "decoupled_weight_decay": True}
            adam(reached, gradients, means, squares, [], steps, **options)
            return
        velocities = [self._velocities[p] for p in reached]
        options = {"momentum": self._settings.momentum, **self._options}
        sgd(
            reached, gradients, velocities, dampening=0, nesterov=self._settings.nesterov, **options
        )
        self._velocities.update(zip(reached, velocities, strict=True))
