"""A local run: what the clients of a chunk are to do, and what they have done."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers, hashed
from fedsim.training.batch_loss import BatchLoss
from fedsim.training.batches import Batch, Batcher, ClientBatch, StepSamples
from fedsim.training.gradient_rule import Rule
from fedsim.training.objective import Terms

_Pass = tuple[Integers, Integers, int, NDArray[np.uint64], bool]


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


@dataclass(frozen=True)
class LocalProblem:
    """What the clients minimise, and from where; see `Cohort.descend`."""

    start: Tensor
    """`[clients, P]`, or `[P]` for all alike."""
    buffers: list[Tensor]
    """With a leading client axis. Training updates them in place."""
    terms: Terms = field(default_factory=Terms)
    tolerance: Tensor | None = None
    estimates: bool = False
    """Whether the stopping test goes by how far an epoch has moved, and so takes no pass."""
    trained: frozenset[str] | None = None
    """The parameters to train, if not all. The optimiser does not touch the others."""
    loss: BatchLoss | None = None
    """Only the loop takes it; see `OwnLossTraining`."""
    rule: Rule | None = None


@dataclass(frozen=True)
class LocalRun:
    """Every array has an entry for each client. `rows` are positions in them."""

    batcher: Batcher
    clients: Integers
    sizes: Integers
    lr: float
    width: int
    """The largest batch."""
    steps_per_epoch: Integers
    steps: Integers
    """The most that each may take."""
    batch_seeds: NDArray[np.uint64]
    full_pass_seeds: NDArray[np.uint64]
    work: Work

    def steps_in(self, epoch: int) -> Integers:
        """Zero or less for a client that has finished."""
        return (self.steps - epoch * self.steps_per_epoch).clip(max=self.steps_per_epoch)

    def stacked_batches(self, rows: Integers, epoch: int) -> Iterator[Batch]:
        """An epoch's batches. The clients with the most steps must come first."""
        return self.batcher.one_pass(*self._epoch(rows, epoch))

    def slices(self, rows: Integers, width: int) -> Iterator[Batch]:
        """All the samples in their order, for evaluation mode. The largest must come first."""
        return self.batcher.one_pass(*self._full_pass(rows, width))

    def selections(self, rows: Integers, epoch: int, span: int) -> Iterator[StepSamples]:
        """`stacked_batches`, up to `span` steps at a time."""
        return self.batcher.selections(*self._epoch(rows, epoch), span)

    def full_selections(self, rows: Integers, width: int) -> Iterator[StepSamples]:
        """`slices`, as many at a time as are at hand."""
        return self.batcher.selections(*self._full_pass(rows, width), int(self.sizes.max()))

    def _epoch(self, rows: Integers, epoch: int) -> _Pass:
        seeds = self.epoch_seeds(rows, epoch)
        return self.clients[rows], self.steps_in(epoch)[rows], self.width, seeds, True

    def epoch_seeds(self, rows: Integers | int, epoch: int) -> NDArray[np.uint64]:
        return hashed(epoch, "epoch", self.batch_seeds[rows])

    def _full_pass(self, rows: Integers, width: int) -> _Pass:
        count = -(-self.sizes[rows] // width)
        return self.clients[rows], count, width, self.full_pass_seeds[rows], False

    def batches(self, row: int, epoch: int, steps: int) -> Iterator[ClientBatch]:
        """So many steps of one client's part of `stacked_batches`."""
        (seed,) = self.epoch_seeds(row, epoch)
        return self.batcher.of_client(self.clients[row], steps, self.width, seed, True)

    def slices_of(self, row: int, width: int) -> Iterator[ClientBatch]:
        """One client's part of `slices`."""
        count, seed = -(-self.sizes[row] // width), self.full_pass_seeds[row]
        return self.batcher.of_client(self.clients[row], count, width, seed, False)

    def count_steps(self, rows: Integers, steps: Integers) -> None:
        """So many steps from the beginning of an epoch."""
        self.work.steps[rows] += steps
        self.work.step_examples[rows] += np.minimum(steps * self.width, self.sizes[rows])

    def count_full_pass(self, rows: Integers, passes: int = 1) -> None:
        self.work.full_examples[rows] += passes * self.sizes[rows]
