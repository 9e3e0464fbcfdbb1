"""The `[client]` section: how a client trains."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedsim.core import user_code
from fedsim.core.errors import suggest
from fedsim.core.options import Options
from fedsim.core.randomness import Integers

ADAM_EPSILON = 1e-8
CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_MOST_EPOCHS = 10**9
_OPTIMIZER_DEFAULTS = {"adam": {"lr": 0.001}, "adamw": {"lr": 0.001, "weight_decay": 0.01}}
_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
}
_Beta = Annotated[float, Field(ge=0, lt=1)]


def whole_steps(epochs: NDArray[np.float64], per_epoch: Integers) -> Integers:
    return np.asarray(np.maximum(1, np.floor(epochs * per_epoch + 0.5)).astype(int))


class ClientSettings(Options):
    """Local training. The optimiser starts afresh for each client in each round."""

    epochs: PositiveInt | PositiveFloat = 1
    """Passes over the client's data a round; for the inexact ADMM methods, the most allowed.
    A fraction is rounded to whole steps, at least one."""
    steps: PositiveInt | None = Field(None, le=_MOST_EPOCHS)
    """Optimiser steps a round, in place of `epochs`. A client goes through its data as often as
    that takes."""
    batch_size: PositiveInt | Literal["full"] = 10
    """Samples a step. An epoch's last batch may be smaller."""
    evaluation_batch_size: PositiveInt | None = None
    """Samples a batch in evaluation, also on the server. Left out: by the model's size."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The local optimiser, with PyTorch's update rule."""
    lr: PositiveFloat = 0.05
    """The learning rate, before any schedule. With Adam and AdamW the default is 0.001."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """SGD's momentum."""
    nesterov: bool = False
    """Whether that momentum is Nesterov's."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """How slowly Adam's means of the gradient and of its square move."""
    weight_decay: NonNegativeFloat = 0.0
    """Adds weight_decay/2 |u|^2 to the client's loss. As in `torch.optim`, a parameter that gets
    no gradient in a step is not decayed in it. AdamW shrinks the weights instead, by default with
    0.01."""
    clip_norm: PositiveFloat | None = None
    """Clips each step's whole gradient, with weight decay and the strategy's terms, to this
    norm."""
    autocast: Literal["bfloat16"] | None = None
    """Train under `torch.autocast` with this type. Weights and evaluation keep their precision."""
    warmup_rounds: NonNegativeInt = 0
    """In so many first rounds, the learning rate rises in equal steps to its full value."""
    lr_schedule: str | tuple[float, ...] = "constant"
    """One of "constant", "cosine" and "linear", which fall toward zero from the warm-up's end to
    the run's. Or each round's factor on `lr`: as a list, whose last entry holds on, or as a
    "file.py:function" of (round, rounds)."""
    lr_decay: float = Field(1.0, gt=0, le=1)
    """A further factor on the learning rate, applied every `lr_decay_every` rounds."""
    lr_decay_every: PositiveInt = 1
    """Rounds between two applications of `lr_decay`."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_optimizer(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return _OPTIMIZER_DEFAULTS.get(str(given.get("optimizer")), {}) | given

    @model_validator(mode="after")
    def _momentum_is_for_sgd(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError('momentum is for optimizer = "sgd". Set client.momentum = 0')
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs SGD with momentum. Set client.momentum = 0.9")
        return self

    @field_validator("epochs")
    @classmethod
    def _can_end(cls, epochs: float) -> float:
        if epochs > _MOST_EPOCHS:
            raise ValueError(f"so many could never end. Give at most {_MOST_EPOCHS:,}")
        return epochs

    @field_validator("betas", mode="before")
    @classmethod
    def _is_a_pair(cls, given: Any) -> Any:
        if not (isinstance(given, list | tuple) and len(given) == 2):
            raise ValueError("give two numbers, as in [0.9, 0.999]")
        return given

    @field_validator("lr_schedule")
    @classmethod
    def _is_a_schedule(cls, given: str | tuple[float, ...]) -> str | tuple[float, ...]:
        if not isinstance(given, str):
            if not given or min(given) <= 0:
                raise ValueError("give a factor above 0 for each round")
        elif given not in _SHAPES and not user_code.is_reference(given):
            hint = suggest(given, [*_SHAPES, "a list of factors", "a file.py:function"])
            raise ValueError(f"there is no schedule '{given}'. {hint}")
        return given

    def unused_options(self) -> dict[str, str]:
        unused = {"lr_decay_every": "client.lr_decay is 1"} if self.lr_decay == 1 else {}
        unused |= {"betas": 'client.optimizer is "sgd"'} if self.optimizer == "sgd" else {}
        return unused | ({"epochs": "client.steps takes its place"} if self.steps else {})

    @property
    def l2_penalty(self) -> float:
        """The weight decay that is part of the loss."""
        return 0.0 if self.optimizer == "adamw" else self.weight_decay

    @property
    def decoupled_decay(self) -> float:
        return self.weight_decay - self.l2_penalty

    def epochs_of(self, sizes: Integers) -> NDArray[np.float64]:
        """A round's passes over the data, for clients with `sizes` samples."""
        if self.steps is None:
            return np.full(len(sizes), float(self.epochs))
        sizes = np.maximum(sizes, 1)
        return np.asarray(self.steps / np.ceil(sizes / self.batch_sizes(sizes)))

    def steps_of(self, sizes: Integers) -> Integers:
        """A round's steps, for clients with `sizes` samples."""
        sizes = np.maximum(sizes, 1)
        return whole_steps(self.epochs_of(sizes), -(-sizes // self.batch_sizes(sizes)))

    @property
    def is_plain_sgd(self) -> bool:
        """Whether a step is exactly the rate times the gradient."""
        return self.optimizer == "sgd" and not self.momentum and self.clip_norm is None

    def rate(self, round: int, rounds: int) -> float:
        """The learning rate in `round` of `rounds`. A function must have become a list."""
        schedule, warmup = self.lr_schedule, self.warmup_rounds
        if isinstance(schedule, str):
            shape = _SHAPES[schedule](max(round - 1 - warmup, 0) / max(rounds - warmup, 1))
        else:
            shape = schedule[min(round, len(schedule)) - 1]
        shape *= round / warmup if round < warmup else 1
        return self.lr * shape * self.lr_decay ** ((round - 1) // self.lr_decay_every)

    def batch_sizes(self, sizes: Integers) -> Integers:
        """The size of a whole batch for clients with `sizes` samples."""
        return sizes if self.batch_size == "full" else np.minimum(sizes, self.batch_size)
