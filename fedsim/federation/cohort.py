"""The clients' side of a round, as a strategy sees it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedsim.federation.stages.base import Descent, Stage
from fedsim.training.local_training import LocalTraining
from fedsim.training.objective import Pull, Terms
from fedsim.training.settings import ClientSettings


class Cohort:
    """Some of a round's clients, trained together.

    A node calls `Strategy.train` once for each chunk of its clients, from several threads at
    once, so a row of the result must depend on that client alone.
    Numbers that differ by client have the shape `[clients, 1]`,
    which broadcasts against parameters, `[clients, P]`.
    """

    def __init__(
        self,
        training: LocalTraining,
        state: dict[str, Tensor],
        received: dict[str, Tensor],
        stages: Sequence[Stage] = (),
    ) -> None:
        self._training = training
        self._stages = stages
        self.state = state
        """The clients' stored tensors, as `Strategy.client_state` declared them."""
        self.received = received
        """What `Strategy.broadcast` and `Strategy.address` sent."""

    def __len__(self) -> int:
        return len(self._training.clients)

    @property
    def clients(self) -> Tensor:
        """The clients' numbers, `[clients]`."""
        return torch.tensor(self._training.clients)

    @property
    def round(self) -> int:
        return self._training.round

    @property
    def lr(self) -> float:
        """This round's learning rate."""
        return self._training.lr

    @property
    def settings(self) -> ClientSettings:
        """The scenario's `[client]` section."""
        return self._training.trainer.settings

    @property
    def sizes(self) -> Tensor:
        """Each client's number of samples."""
        return self._column(self._training.sizes)

    @property
    def steps(self) -> Tensor:
        """The optimiser steps that each client has taken in this round so far."""
        return self._column(self._training.work.steps)

    def descend(
        self,
        start: Tensor,
        pull: Pull | None = None,
        *,
        linear: Tensor | None = None,
        penalty: Callable[[Tensor], Tensor] | None = None,
        tolerance: float | Tensor | None = None,
    ) -> Tensor:
        """Train with the scenario's optimiser and epochs, and return `[clients, P]`.

        Each client minimises f(u) + pull + <linear, u> + penalty(u), where f is its loss with
        weight decay. `start` and `linear` are `[P]` or `[clients, P]`. `penalty` maps
        `[clients, P]` to `[clients]` and is slower than the other two terms.

        With `tolerance`, a client stops before any epoch at which that objective's gradient, on
        all its data in evaluation mode, has shrunk to `tolerance` times its norm at `start`.

        Every call starts from the round's buffers, and those of the first call are sent. So
        train the shared model first, and a personal one after it.
        """
        tolerances = None if tolerance is None else self._column(tolerance)[:, 0]
        terms = Terms(pull, linear, penalty)
        result = self._training.descend(start, terms, tolerances)
        for stage in self._stages:
            result = result.contiguous()
            descent = Descent(self._training, start.to(result).expand_as(result), terms, tolerances)
            result = stage.after_descent(descent, result)
        return result

    def gradient(self, at: Tensor) -> Tensor:
        """The gradient of each client's loss on all its data, in evaluation mode."""
        return self._training.gradient(at)

    def normal(self, purpose: str) -> Tensor:
        """Standard normal `[clients, P]`, decided by the seed, `purpose`, round and client."""
        return self._training.normal(purpose)

    def _column(self, values: object) -> Tensor:
        trainer = self._training.trainer
        tensor = torch.as_tensor(values, dtype=trainer.model.layout.dtype, device=trainer.device)
        return tensor.reshape(-1, 1).expand(len(self), 1)
