"""DP-SGD in plain PyTorch, one sample after another. It defines the right answer."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor

from fedsim.training.backends.loop.backend import Client, LoopBackend
from fedsim.training.backends.loop.optimizer import Optimizer
from fedsim.training.backends.private.class_weights import kept_class_weights
from fedsim.training.backends.private.mechanism import DPSGD, PoissonBatch, require_covered
from fedsim.training.batches import ClientBatch
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings


class PrivateLoop(LoopBackend):
    def __init__(self, model: Model, settings: ClientSettings, mechanism: DPSGD) -> None:
        super().__init__(model, settings)
        self.mechanism = mechanism

    def client(self, run: LocalRun, problem: LocalProblem, row: int) -> Client:
        require_covered(problem)
        return _PrivateClient(self, self.model, run, problem, row)


class _PrivateClient(Client):
    _backend: PrivateLoop

    def descend(self, tolerance: Tensor | None) -> None:
        run, rows, mechanism = self._run, self._rows, self._backend.mechanism
        optimizer = Optimizer(self._parameters, self._settings, run.lr)
        sizes = self._settings.batch_sizes(run.sizes[rows])
        for epoch in count():
            if (steps := run.steps_in(epoch)[rows]) <= 0:
                return
            run.count_steps(rows, steps)
            for batch in mechanism.batches(run, rows, epoch, sizes):
                gradient = mechanism.noised_mean(self._clipped(batch), batch)[0]
                if self.model.task.sums_loss:
                    gradient *= int(batch.expected[0])
                parts = self._packing.split(gradient)
                for parameter, part, is_trained in zip(
                    self._parameters, parts, self._is_trained, strict=True
                ):
                    parameter.grad = part if is_trained else None
                self._add_terms()
                self._step(optimizer)

    def _clipped(self, batch: PoissonBatch) -> Tensor:
        """A gradient that is not finite counts as zero: a failed update would tell on it."""
        total = self._parameters[0].new_zeros(1, self._packing.size)
        for sample in self._one_by_one(batch):
            self._zero_grad()
            self._backward(sample)
            gradient = self._gradient()
            if (norm := torch.linalg.vector_norm(gradient)).isfinite():
                total += self._backend.mechanism.clip_factors(norm) * gradient
        return total

    def _forward(self, batch: ClientBatch) -> Tensor:
        with kept_class_weights(self.model):
            return super()._forward(batch)

    def _one_by_one(self, batch: PoissonBatch) -> Iterator[ClientBatch]:
        real = np.s_[0, : batch.counts[0]]
        return self._run.batcher.singly(batch.rows[real], batch.seeds[real])
