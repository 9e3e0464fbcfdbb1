"""DP-SGD for a stack of clients, with all their samples in one pass."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from fedsim.core.accelerators import uploaded
from fedsim.core.randomness import Integers
from fedsim.training.backends.fused.backend import evaluated, example_bytes, lone_products
from fedsim.training.backends.fused.evaluation import strided
from fedsim.training.backends.private.class_weights import kept_class_weights
from fedsim.training.backends.private.mechanism import DPSGD, PoissonBatch, require_covered
from fedsim.training.backends.stacked.backend import StackedBackend
from fedsim.training.backends.vmap.backend import batchable_attention, fixed_padding_rows
from fedsim.training.batches import Batch
from fedsim.training.dropout import MaskKeys
from fedsim.training.graphs.steps import CapturedSteps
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

    def groups(self, batch: Batch) -> list[Integers]:
        return []

    def gradients_at_once(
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

    def _clipped(self, weights: list[Tensor], batch: Batch) -> Tensor:
        """Each client's sum of clipped gradients, `[clients, P]`."""
        clients, width = batch.shares.shape
        # Convolutions are slow on a few samples, so they may take more than a chunk's memory.
        most = max(1, 8 * self.chunk_bytes // (clients * self._bytes_per_sample))
        parts = (_columns(batch, np.s_[first : first + most]) for first in range(0, width, most))
        return reduce(torch.add, (self._clipped_at_once(weights, part) for part in parts))

    @property
    def _bytes_per_sample(self) -> int:
        layout = self.model.layout
        return layout.parameters.size * layout.dtype.itemsize + self.example_bytes

    @abstractmethod
    def _clipped_at_once(self, weights: list[Tensor], batch: Batch) -> Tensor: ...

    def _without_failures(self, weights: list[Tensor], batch: Batch) -> Tensor:
        """Sample by sample, so that one whose gradient is not finite can count as zero."""
        total = weights[0].new_zeros(len(batch.counts), self.model.layout.parameters.size)
        for place in range(batch.inputs.shape[1]):
            one = self._clipped(weights, _columns(batch, np.s_[place : place + 1]))
            total += torch.where(one.isfinite().all(dim=1, keepdim=True), one, 0)
        return total


class PrivateFused(PrivateStacked):
    """The graph of one sample runs for all. A gradient that is a product is not written out:

    its norm comes from its factors, and the clipped sum is one product over all the samples.
    """

    def __init__(
        self, model: Model, settings: ClientSettings, mechanism: DPSGD, steps: CapturedSteps
    ) -> None:
        super().__init__(model, settings, mechanism)
        self._steps = steps

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        self._steps.refresh(True)
        names = self.model.layout.parameters.names
        self._graph = self._steps.gradient(1, True, problem.trained or frozenset(names), False)
        self._products = lone_products(self._graph)
        return super().descend(run, problem)

    @property
    def example_bytes(self) -> int:
        return example_bytes(self._steps)

    @property
    def _bytes_per_sample(self) -> int:
        gradients = self._graph.gradients.items()
        written = sum(view.size for name, view in gradients if name not in self._products)
        return written * self.model.layout.dtype.itemsize + self.example_bytes

    def _clipped_at_once(self, weights: list[Tensor], batch: Batch) -> Tensor:
        graph, packing, (clients, width) = (
            self._graph,
            self.model.layout.parameters,
            batch.shares.shape,
        )
        state = [weight[:, None] for weight in weights] + [b[None, None] for b in self._buffers]
        singly = {
            name: getattr(batch, name)[:, :, None] for name in ("inputs", "targets", "shares")
        }
        left_out = set(self._products.values())
        values = evaluated(graph, self.model, state, replace(batch, **singly), left_out)
        operands = {
            name: [side[:, :, 0].expand(clients, width, -1, -1) for side in values.operands(node)]
            for name, node in self._products.items()
        }
        written = {
            name: values.read(view).expand(clients, width, *view.shape).reshape(clients, width, -1)
            for name, view in graph.gradients.items()
            if name not in operands
        }
        squares = [part.square().sum(dim=2) for part in written.values()]
        squares += [_squared_norms(*pair) for pair in operands.values()]
        factors = (
            self._mechanism.clip_factors(torch.stack(squares).sum(dim=0).sqrt()) * batch.shares
        )
        sums = {name: torch.bmm(factors[:, None], part) for name, part in written.items()}
        for name, (left, right) in operands.items():
            scaled = (right * factors[:, :, None, None]).flatten(1, 2)
            total = torch.bmm(left.mT.flatten(1, 2).mT, scaled)
            sums[name] = strided(total, 1, graph.gradients[name])
        parts = zip(packing.names, weights, strict=True)
        return packing.join(
            [sums[n] if n in sums else torch.zeros_like(w) for n, w in parts], (clients,)
        )


def _squared_norms(left: Tensor, right: Tensor) -> Tensor:
    """Those of left @ right. For few terms, |L R|^2 = <L'L, R R'> is cheaper."""
    (rows, terms), columns = left.shape[2:], right.shape[3]
    if terms == 1:
        return left.square().sum(dim=(2, 3)) * right.square().sum(dim=(2, 3))
    if terms * (rows + columns) < rows * columns:
        return torch.sum((left.mT @ left) * (right @ right.mT), (2, 3)).clamp_(min=0)
    return torch.matmul(left, right).square_().sum(dim=(2, 3))


class PrivateVmap(PrivateStacked):
    """`torch.vmap` over the clients and over their samples."""

    def process_settings(self) -> AbstractContextManager[object]:
        return batchable_attention()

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
