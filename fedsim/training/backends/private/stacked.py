"""DP-SGD for a stack of clients, with all their samples in one pass."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from fedsim.core.accelerators import uploaded
from fedsim.core.randomness import Integers
from fedsim.training.backends.fused.backend import backpropagate, example_bytes
from fedsim.training.backends.fused.layers import Layer
from fedsim.training.backends.private.class_weights import kept_class_weights
from fedsim.training.backends.private.mechanism import DPSGD, PoissonBatch, require_covered
from fedsim.training.backends.stacked.backend import StackedBackend
from fedsim.training.backends.stacked.gradients import dense
from fedsim.training.backends.vmap.backend import batchable_attention, fixed_padding_rows
from fedsim.training.batches import Batch
from fedsim.training.dropout import MaskKeys
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings


@dataclass(frozen=True, kw_only=True)
class _LoadedBatch(Batch):
    drawn: PoissonBatch


@dataclass(frozen=True, kw_only=True)
class _PoissonRun(LocalRun):
    mechanism: DPSGD
    batch_sizes: Integers

    def stacked_batches(self, rows: Integers, epoch: int) -> Iterator[Batch]:
        for drawn in self.mechanism.batches(self, rows, epoch, self.batch_sizes[rows]):
            batch = self.batcher.stacked_singly(drawn.rows, drawn.counts, drawn.seeds)
            yield _LoadedBatch(**vars(batch), drawn=drawn)


class PrivateStacked(StackedBackend):
    def __init__(self, model: Model, settings: ClientSettings, mechanism: DPSGD) -> None:
        super().__init__(model, settings)
        self._mechanism = mechanism
        self._is_trained: list[bool] = []
        self._buffers: list[Tensor] = []

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        require_covered(problem)
        names = self.model.layout.parameters.names
        self._is_trained = [problem.trained is None or name in problem.trained for name in names]
        self._buffers = [rows[0] for rows in problem.buffers]  # no step changes them
        sizes = self.settings.batch_sizes(run.sizes)
        poisson = _PoissonRun(**vars(run), mechanism=self._mechanism, batch_sizes=sizes)
        return super().descend(poisson, problem)

    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Tensor]]:
        assert isinstance(batch, _LoadedBatch)
        sums = self._clipped(weights, batch)
        if not sums.sum().isfinite():
            sums = self._without_failures(weights, batch)
        mean = self._mechanism.noised_mean(sums, batch.drawn)
        if self.model.task.sums_loss:
            mean *= uploaded(batch.drawn.expected, mean.device, mean.dtype)[:, None]
        return mean.new_zeros(len(mean)), self.model.layout.parameters.split(mean)

    @abstractmethod
    def _clipped(self, weights: list[Tensor], batch: Batch) -> Tensor:
        """Each client's sum of clipped gradients, `[clients, P]`."""

    def _without_failures(self, weights: list[Tensor], batch: Batch) -> Tensor:
        """Sample by sample, so that one whose gradient is not finite can count as zero."""
        total = weights[0].new_zeros(len(batch.counts), self.model.layout.parameters.size)
        for place in range(batch.inputs.shape[1]):
            one = self._clipped(weights, _columns(batch, np.s_[place : place + 1]))
            total += torch.where(one.isfinite().all(dim=1, keepdim=True), one, 0)
        return total


class PrivateFused(PrivateStacked):
    """The norms come from each layer's inputs and errors, with no gradient stored for a sample."""

    def __init__(
        self, model: Model, settings: ClientSettings, mechanism: DPSGD, chain: list[Layer]
    ) -> None:
        super().__init__(model, settings, mechanism)
        self._chain = chain

    @property
    def example_bytes(self) -> int:
        return example_bytes(self._chain, self.model)

    def _clipped(self, weights: list[Tensor], batch: Batch) -> Tensor:
        _, signals = backpropagate(self._chain, self.model.task, weights, batch)
        trained = compress(signals, self._is_trained)
        squares = torch.stack([layer.squared_norms(*signal) for layer, *signal in trained])
        factors = self._mechanism.clip_factors(squares.sum(dim=0).sqrt())
        by_rank = {3: factors[:, :, None], 5: factors[:, None, None, None]}
        parts = [
            dense(layer.gradient(error * by_rank[error.dim()], kept))
            for layer, error, kept in signals
        ]
        return self.model.layout.parameters.join(parts, (len(factors),))


class PrivateVmap(PrivateStacked):
    """`torch.vmap` over the clients and over their samples."""

    def process_settings(self) -> AbstractContextManager[object]:
        return batchable_attention()

    def _clipped(self, weights: list[Tensor], batch: Batch) -> Tensor:
        packing, (clients, width) = self.model.layout.parameters, batch.shares.shape
        each = packing.size * batch.shares.element_size() + self.model.traits.bytes_per_example
        # Convolutions are slow on a few samples, so they may take more than a chunk's memory.
        most = max(1, 8 * self.chunk_bytes // (clients * each))
        parts = (_columns(batch, np.s_[first : first + most]) for first in range(0, width, most))
        sums = [self._clipped_at_once(weights, part) for part in parts]
        return torch.stack(sums).sum(dim=0)

    def _clipped_at_once(self, weights: list[Tensor], batch: Batch) -> Tensor:
        self.model.set_mode(True, 1)
        shares = batch.shares
        places = torch.arange(shares.numel(), device=shares.device).view_as(shares)
        gradient = torch.func.grad(partial(self._sample_loss, batch.keys))
        of_samples = torch.vmap(gradient, in_dims=(None, 0, 0, 0))
        if len(places) > 1:
            parts = torch.vmap(of_samples)(weights, places, batch.inputs, batch.targets)
        else:  # PyTorch's own kernels are faster
            alone = [weight[0] for weight in weights], places[0], batch.inputs[0], batch.targets[0]
            parts = [part[None] for part in of_samples(*alone)]
        parts = [part.reshape(*places.shape, -1) for part in parts]
        norms = torch.stack([part.norm(dim=2) for part in compress(parts, self._is_trained)])
        factors = self._mechanism.clip_factors(norms.norm(dim=0)) * shares
        return torch.cat([torch.bmm(factors[:, None], part)[:, 0] for part in parts], dim=1)

    def _sample_loss(
        self, keys: MaskKeys, weights: list[Tensor], place: Tensor, inputs: Tensor, target: Tensor
    ) -> Tensor:
        model = self.model
        with model.dropout(keys, place), fixed_padding_rows(model), kept_class_weights(model):
            return model.loss(weights, self._buffers, inputs[None], target[None])[0]


def _columns(batch: Batch, chosen: slice) -> Batch:
    tensors = {name: getattr(batch, name)[:, chosen] for name in ("inputs", "targets", "shares")}
    return replace(batch, keys=MaskKeys(batch.keys.seeds[:, chosen]), **tensors)
