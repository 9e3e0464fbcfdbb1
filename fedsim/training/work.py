"""What the clients of a chunk are to do in a round, and what they have done."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.randomness import Integers
from fedsim.training.trainer import Trainer


@dataclass(frozen=True)
class Plan:
    round: int
    lr: float
    clients: Integers
    sizes: Integers
    width: int
    """The largest batch."""
    steps_per_epoch: Integers
    steps: Integers
    """The most in one descent."""

    @classmethod
    def of(
        cls, trainer: Trainer, clients: Integers, epochs: NDArray[np.float64], round: int, lr: float
    ) -> "Plan":
        _, sizes = trainer.data.locate(clients)
        widths = trainer.settings.batch_sizes(sizes)
        per_epoch = -(-sizes // widths)
        steps = np.maximum(1, np.floor(epochs * per_epoch + 0.5)).astype(int)
        return cls(round, lr, clients, sizes, int(widths.max()), per_epoch, steps)

    def fits_one_window(self, span: int) -> bool:
        within = self.steps <= np.minimum(span, self.steps_per_epoch)
        return bool(within.all() and (np.diff(self.steps) <= 0).all())


@dataclass(frozen=True)
class Work:
    steps: Integers
    step_examples: Integers
    """Examples whose gradient was computed for a step."""
    full_examples: Integers
    """Examples whose gradient was computed in a pass over all the data, as for a stopping test."""
    loss_sum: Tensor
    """The sum of the steps' batch losses."""

    @classmethod
    def none_yet(cls, clients: int, device: torch.device) -> "Work":
        steps, step_examples, full_examples = np.zeros((3, clients), np.int64)
        loss_sum = torch.zeros(clients, dtype=torch.float64, device=device)
        return cls(steps, step_examples, full_examples, loss_sum)
