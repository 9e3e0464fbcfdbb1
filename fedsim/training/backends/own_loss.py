"""Training on a strategy's own loss: under `vmap` where that is shown to be exact, or in the loop.

The function holds tensors of one round, so a captured graph of it would not serve the next.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.accelerators import uploaded
from fedsim.core.errors import abridge
from fedsim.core.randomness import (
    GLOBAL_GENERATORS_LOCK,
    Integers,
    global_generator_states,
)
from fedsim.data.samples import Collated
from fedsim.training.backends.base import Backend
from fedsim.training.backends.loop.backend import LoopBackend
from fedsim.training.backends.stacked.gradients import dense
from fedsim.training.backends.vmap.backend import VmapBackend
from fedsim.training.backends.vmap.exact_operations import EXACT_UNDER_VMAP
from fedsim.training.batch_loss import BatchLoss, Forward, LocalBatch, Runner
from fedsim.training.batches import Batch
from fedsim.training.comparison import failure, first_difference, named
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.probing.operations import Operations

logger = logging.getLogger(__name__)


class OwnLossTraining:
    def __init__(self, backend: Backend, obstacle_to_vmap: Callable[[], str | None]) -> None:
        self._backend, self._obstacle_to_vmap = backend, obstacle_to_vmap
        self._loop = LoopBackend(backend.model, backend.settings)
        self._mentioned: set[str] = set()

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        assert problem.loss is not None
        if isinstance(self._backend, LoopBackend):
            return self._backend.descend(run, problem)
        if len(run.clients) > 1:
            batched = _Batched(self._backend, self._loop.reference, problem.loss)
            with GLOBAL_GENERATORS_LOCK:  # the trials watch and borrow the generators
                obstacle = self._obstacle_to_vmap() or batched.obstacle(run, problem)
            if obstacle is None:
                return batched.descend(run, replace(problem, loss=None))
            if obstacle not in self._mentioned:
                self._mentioned.add(obstacle)
                logger.warning(
                    "On the strategy's own loss, clients train one at a time, and not under vmap: "
                    "%s.",
                    obstacle,
                )
        return self._loop.descend(run, problem)


class _Batched(VmapBackend):
    def __init__(self, backend: Backend, reference: Model, loss: BatchLoss) -> None:
        super().__init__(backend.model, backend.settings)
        self._reference, self._loss = reference, loss

    def groups(self, batch: Batch) -> list[Integers]:
        """The function would count padding, and the chunk may be sized for another back end."""
        most = max(1, 2 * self.chunk_bytes // self.bytes_per_client(0, batch.inputs.shape[1], 0))
        alike = (np.flatnonzero(batch.counts == count) for count in np.unique(batch.counts))
        return [piece for rows in alike for piece in np.array_split(rows, -(-len(rows) // most))]

    def client_loss(
        self,
        batch: Batch,
        place: Tensor | int,
        weights: list[Tensor],
        buffers: list[Tensor],
        *samples: Tensor,
    ) -> tuple[Tensor, list[Tensor]]:
        rows = np.arange(len(batch.counts)) if batch.rows is None else batch.rows
        row = uploaded(rows, place.device)[place] if isinstance(place, Tensor) else int(rows[place])

        def own(inputs: Tensor, targets: Tensor) -> Tensor:
            nonlocal buffers
            loss, buffers = self.model.loss(weights, buffers, inputs, targets)
            return loss

        def other(parameters: Tensor, values: list[Tensor]) -> Runner:
            model = self._reference
            model.set_mode(False, 0)
            tensors = model.layout.parameters.split(parameters)
            return Runner(model, lambda *batch: model.loss(tensors, values, *batch)[0])

        return self._loss(Collated(*samples[:2]), row, Runner(self.model, own), other), buffers

    def obstacle(self, run: LocalRun, problem: LocalProblem) -> str | None:
        """Try the first batch of two clients: each alone and watched, and then both together."""
        rows = np.argsort(-run.steps_in(0), kind="stable")[:2]
        batch = replace(next(run.stacked_batches(rows, 0)), rows=rows)
        packing, start = self.model.layout.parameters, problem.start.expand(len(run.clients), -1)
        operations, loss = Operations(), self._loss

        def gradients(places: Integers) -> Tensor:
            weights = packing.stack(start[rows[places]], len(places))
            buffers = [buffer[rows[places]] for buffer in problem.buffers]
            few = batch.select(places, int(batch.counts.min()))
            _, parts = self.gradients(weights, buffers, few)
            return packing.join(list(map(dense, parts)), (len(places),))

        if len(batch.counts) < 2:
            return "only one client trains"
        generators = global_generator_states()
        self._loss = replace(loss, function=partial(_watched, loss.function, operations))
        alone = torch.cat([gradients(np.array([place])) for place in range(2)])
        self._loss = loss
        if generators != global_generator_states():
            return "the loss draws random numbers, and each client needs its own seed"
        if unknown := sorted(set(operations.names) - EXACT_UNDER_VMAP):
            return f"it is not known to be exact for {abridge(unknown, 3)}"
        together: list[Tensor] = []
        if reason := failure(lambda: together.append(gradients(np.arange(2)))):
            return f"it fails on this loss ({reason})"
        found, wanted = (named("gradient", self.model.layout, g) for g in (together[0], alone))
        differs = alone.isfinite().all() and first_difference(found, wanted)
        return f"it differs from plain PyTorch in {differs}" if differs else None


def _watched(
    function: Callable[[LocalBatch], Tensor], operations: Operations, batch: LocalBatch
) -> Tensor:
    """Notes the function's own operations. The module's were checked before round 1."""
    forward = batch.forward

    def unnoted(*arguments: Any, **options: Any) -> Forward:
        before, result = len(operations.names), forward(*arguments, **options)
        del operations.names[before:]
        return result

    vars(batch)["forward"] = unnoted
    with operations:
        return function(batch)
