"""The `[client]` section: how a client trains."""

import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedsim.core.options import Options
from fedsim.core.randomness import Integers

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8
_MOST_EPOCHS = 10**9


class ClientSettings(Options):
    """Local training. The optimiser starts afresh for each client in each round."""

    epochs: PositiveInt | PositiveFloat = 1
    """Passes over the client's data a round; for the inexact ADMM methods, the most allowed.
    A fraction is rounded to whole steps, at least one."""
    batch_size: PositiveInt | Literal["full"] = 10
    """Samples a step. An epoch's last batch may be smaller."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """The local optimiser, with PyTorch's update rule."""
    lr: PositiveFloat = 0.05
    """The learning rate in round 1. With Adam the default is 0.001."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """SGD's momentum."""
    weight_decay: NonNegativeFloat = 0.0
    """Adds weight_decay/2 |u|^2 to the client's loss. As in `torch.optim`, a parameter that gets
    no gradient in a step is not decayed in it."""
    clip_norm: PositiveFloat | None = None
    """Clips each step's whole gradient, with weight decay and the strategy's terms, to this
    norm."""
    lr_schedule: Literal["constant", "cosine", "linear"] = "constant"
    """How the rate falls toward zero over the run's rounds."""
    lr_decay: float = Field(1.0, gt=0, le=1)
    """A further factor on the rate, applied every `lr_decay_every` rounds."""
    lr_decay_every: PositiveInt = 1
    """Rounds between two applications of `lr_decay`."""

    @model_validator(mode="before")
    @classmethod
    def _default_rate_for_adam(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("optimizer") == "adam":
            return {"lr": 0.001, **given}
        return given

    @model_validator(mode="after")
    def _momentum_is_for_sgd(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError('momentum is for optimizer = "sgd". Set client.momentum = 0')
        return self

    @field_validator("epochs")
    @classmethod
    def _can_end(cls, epochs: float) -> float:
        if epochs > _MOST_EPOCHS:
            raise ValueError(f"so many could never end. Give at most {_MOST_EPOCHS:,}")
        return epochs

    def unused_options(self) -> dict[str, str]:
        return {"lr_decay_every": "client.lr_decay is 1"} if self.lr_decay == 1 else {}

    @property
    def is_plain_sgd(self) -> bool:
        """Whether a step is exactly the rate times the gradient."""
        return self.optimizer == "sgd" and not self.momentum and self.clip_norm is None

    def rate(self, round: int, rounds: int) -> float:
        """The learning rate in `round` of `rounds`."""
        progress = (round - 1) / rounds
        shape = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
        }[self.lr_schedule]
        return self.lr * shape * self.lr_decay ** ((round - 1) // self.lr_decay_every)

    def batch_sizes(self, sizes: Integers) -> Integers:
        """The size of a whole batch for clients with `sizes` samples."""
        return sizes if self.batch_size == "full" else np.minimum(sizes, self.batch_size)
