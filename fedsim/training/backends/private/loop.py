"""DP-SGD in plain PyTorch, one sample after another. It defines the right answer."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.training.backends.loop.backend import Client, LoopBackend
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

    def epoch(self, rows: Integers, epoch: int) -> None:
        run, mechanism = self._run, self._backend.mechanism
        sizes = self._settings.batch_sizes(run.sizes[rows])
        for batch in mechanism.batches(run, rows, epoch, sizes):
            gradient = mechanism.noised_mean(self._clipped(batch), batch)[0]
            if self.model.task.sums_loss:
                gradient *= int(batch.expected[0])
            parts = zip(self._parameters, self._packing.split(gradient), strict=True)
            self._zero_grad()
            for parameter, part in compress(parts, self._is_trained):
                parameter.grad = part
            self._add_terms()
            self._step()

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
