"""Taking a stack of clients through their epochs, side by side.

Within an epoch they are ordered by the steps that they have left, so those still stepping are
always the first rows of the stack; between epochs, those who have finished leave it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.randomness import Integers, hashed
from fedsim.training import optimizers
from fedsim.training.backends.base import Gradient, dense
from fedsim.training.batches import Window
from fedsim.training.deferral import Deferral
from fedsim.training.stack import Stack, per_client
from fedsim.training.trainer import Trainer
from fedsim.training.work import Plan, Work


@dataclass(frozen=True)
class Epochs:
    trainer: Trainer
    plan: Plan
    work: Work
    penalty: Callable[[Stack], list[Tensor]] | None = None
    """The gradient of a strategy's own function."""

    @property
    def defers(self) -> bool:
        """A window of one step would only add a product for the objective's terms."""
        return self.trainer.span(self.plan.width) > 1 and self.penalty is None

    def run(
        self, stack: Stack, seeds: NDArray[np.uint64], tolerance: Tensor | None, into: list[Tensor]
    ) -> None:
        """Each client's final weights and buffers go to its rows of `into`."""
        plan, threshold = self.plan, None
        for epoch in count():
            steps = np.minimum(plan.steps - epoch * plan.steps_per_epoch, plan.steps_per_epoch)
            stack, _ = self._regroup(stack, steps, into)
            if tolerance is not None and len(stack):
                losses, gradients = self.full_gradients(stack)
                gradients = self._with_penalty(gradients, stack)
                residual = self.trainer.backend.norms(stack.rows, stack.with_terms(gradients))
                if threshold is None:
                    threshold = torch.empty_like(tolerance)
                    threshold[stack.rows] = tolerance[stack.rows] * residual
                done = (residual <= threshold[stack.rows]).cpu().numpy()
                steps[stack.rows[done]] = 0
                stack, kept = self._regroup(stack, steps, into)
                if len(stack) and self._full_gradient_is_the_step(stack):
                    self.work.full_examples[stack.rows] -= plan.sizes[stack.rows]
                    self.work.step_examples[stack.rows] += plan.sizes[stack.rows]
                    self.work.steps[stack.rows] += 1
                    self.work.loss_sum[stack.rows] += losses[kept]
                    self._step(stack, [gradient[kept] for gradient in gradients])
                    continue
            if not len(stack):
                break
            self._epoch(stack, steps[stack.rows], hashed(epoch, "epoch", seeds))

    def one_window(self, stack: Stack, seeds: NDArray[np.uint64]) -> Deferral:
        """All the steps of a plan that fits one window. The first matrix is left as it was."""
        (window,) = self._windows(stack, self.plan.steps, hashed(0, "epoch", seeds))
        return self._deferred_steps(stack, window, self.work.loss_sum)

    def full_gradients(self, stack: Stack) -> tuple[Tensor, list[Tensor]]:
        """Loss and gradient on all of each client's data, in evaluation mode, slice by slice."""
        sizes = self.plan.sizes[stack.rows]
        width = self.trainer.widest_batch(len(stack), sizes)
        slices = -(-sizes // width)
        order = np.argsort(-slices, kind="stable")
        if not np.array_equal(order, np.arange(len(order))):
            losses, gradients = self.full_gradients(stack[order])
            back = np.argsort(order)
            return losses[back], [gradient[back] for gradient in gradients]
        self.work.full_examples[stack.rows] += sizes
        clients = self.plan.clients[stack.rows]
        seeds = hashed(self.trainer.seed, "full pass", self.plan.round, clients)
        totals: list[Tensor] = []
        for window in self.trainer.batcher.one_pass(clients, slices, width, seeds, False):
            (batch,) = window.batches
            active = stack.first(len(batch.counts))
            losses, parts = self.trainer.backend.gradients(active.weights, active.buffers, batch)
            values = [losses, *map(dense, parts)]
            if slices[0] == 1:
                return values[0], values[1:]
            totals = totals or [torch.zeros_like(value) for value in values]
            shares = torch.from_numpy(batch.counts / sizes[: len(active)])
            for total, value in zip(totals, values, strict=True):
                total[: len(active)].addcmul_(per_client(shares.to(value), value), value)
        return totals[0], totals[1:]

    def _regroup(
        self, stack: Stack, steps: Integers, into: list[Tensor]
    ) -> tuple[Stack, slice | Integers]:
        """Store those with no steps left; return the rest, busiest first, and their places."""
        left = steps[stack.rows]
        finished = np.flatnonzero(left <= 0)
        if len(finished):
            _store(stack if len(finished) == len(stack) else stack[finished], into)
        going = np.lexsort((-self.plan.sizes[stack.rows], -left))[: len(stack) - len(finished)]
        if np.array_equal(going, np.arange(len(going))):
            return stack.first(len(going)), slice(len(going))
        return stack[going], going

    def _epoch(self, stack: Stack, steps: Integers, seeds: NDArray[np.uint64]) -> None:
        loss_sum = self.work.loss_sum.new_zeros(len(stack))
        for window in self._windows(stack, steps, seeds[stack.rows]):
            active = stack.first(len(window.inputs))
            if self.defers:
                self._deferred_steps(active, window, loss_sum).apply()
                continue
            (batch,) = window.batches
            losses, parts = self.trainer.backend.gradients(active.weights, active.buffers, batch)
            if self.penalty is not None:
                parts = self._with_penalty(list(map(dense, parts)), active)
            loss_sum[: len(active)] += losses
            self._step(active, parts)
        self.work.loss_sum[stack.rows] += loss_sum

    def _windows(
        self, stack: Stack, steps: Integers, seeds: NDArray[np.uint64]
    ) -> Iterator[Window]:
        """An epoch's windows, whose steps are counted as done."""
        plan, rows = self.plan, stack.rows
        span = self.trainer.span(plan.width) if self.defers else 1
        self.work.steps[rows] += steps
        self.work.step_examples[rows] += np.minimum(steps * plan.width, plan.sizes[rows])
        batcher = self.trainer.batcher
        return batcher.one_pass(plan.clients[rows], steps, plan.width, seeds, True, span)

    def _deferred_steps(self, stack: Stack, window: Window, loss_sum: Tensor) -> Deferral:
        first = Deferral(stack, window.inputs, self.plan.width, self.plan.lr)
        rest = stack.beyond_first()
        for batch in window.batches:
            active = rest.first(len(batch.counts))
            outputs = first.outputs(*batch.inputs.shape[:2])
            losses, error, gradients = self.trainer.backend.beyond_matrix(
                outputs, active.weights, batch
            )
            first.step(error)
            loss_sum[: len(active)] += losses
            self._step(active, gradients)
        return first

    def _step(self, stack: Stack, gradients: Sequence[Gradient]) -> None:
        optimizers.step(self.trainer.settings, self.plan.lr, stack, gradients)

    def _full_gradient_is_the_step(self, stack: Stack) -> bool:
        one_batch = (self.plan.steps_per_epoch[stack.rows] == 1).all()
        return bool(one_batch) and self.trainer.model.traits.same_in_both_modes

    def _with_penalty(self, gradients: list[Tensor], stack: Stack) -> list[Tensor]:
        if self.penalty is None:
            return gradients
        return [own + part for own, part in zip(gradients, self.penalty(stack), strict=True)]


def _store(stack: Stack, into: list[Tensor]) -> None:
    in_place = np.array_equal(stack.rows, np.arange(len(into[0])))
    rows = slice(None) if in_place else stack.rows
    for target, value in zip(into, stack.weights + stack.buffers, strict=True):
        if not (in_place and target.data_ptr() == value.data_ptr()):
            target[rows] = value
