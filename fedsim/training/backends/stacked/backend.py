"""What the batched back ends share: all clients' tensors in one stack, stepping side by side."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.training.backends.base import Backend
from fedsim.training.backends.stacked.executor import StackedExecutor
from fedsim.training.backends.stacked.gradients import Gradient, dense
from fedsim.training.backends.stacked.replay import Replay
from fedsim.training.backends.stacked.stack import places_of
from fedsim.training.batches import Batch
from fedsim.training.descent import drive
from fedsim.training.local_run import LocalProblem, LocalRun


class StackedBackend(Backend):
    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, Sequence[Gradient]]:
        """Each client's mean loss on its batch, and that loss's gradient for each weight.

        Every tensor has a leading client axis. `buffers` are updated in place.
        """
        groups = self.groups(batch)
        if not (len(groups) > 1 or (groups and batch.is_padded)):
            return self.gradients_at_once(weights, buffers, batch)
        losses = weights[0].new_empty(len(batch.counts))
        gradients = [torch.empty_like(weight) for weight in weights]
        for rows in groups:
            group = batch.select(rows, int(batch.counts[rows[0]]))
            index = places_of(rows, np.arange(len(losses)), losses.device)
            own_buffers = [buffer[index] for buffer in buffers]
            loss, parts = self.gradients_at_once([w[index] for w in weights], own_buffers, group)
            found = [loss, *map(dense, parts), *own_buffers]
            for whole, part in zip([losses, *gradients, *buffers], found, strict=True):
                whole[index] = part.to(whole.dtype)
        return losses, gradients

    @abstractmethod
    def gradients_at_once(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, Sequence[Gradient]]:
        """The same, for one of the `groups`."""

    def replayable(self, batch: Batch) -> Hashable | None:
        """What decides the kernels of `gradients` beside the shapes, if nothing else does."""
        return None

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.model.device)

    def groups(self, batch: Batch) -> list[Integers]:
        """The clients that must run apart from the others, and without padding, if any must."""
        if not batch.is_padded or self.can_pad(batch):
            return []
        return [np.flatnonzero(batch.counts == count) for count in np.unique(batch.counts)]

    def can_pad(self, batch: Batch) -> bool:
        """No mask can hide padding from BatchNorm or a batch-mean loss."""
        return self.model.is_separable

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        executor, rows = StackedExecutor(self, run, problem), np.arange(len(run.clients))
        drive(executor, run, problem, rows, self.stopping_test_gives_step(run))
        return executor.result

    def gradient(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        return StackedExecutor(self, run, problem).gradient()
