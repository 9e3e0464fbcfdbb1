"""Local training of one chunk of clients.

The clients go through their epochs side by side. Within an epoch they are ordered by the steps
that they have left, so those still stepping are always the first rows of the stack; between
epochs, those who have finished leave it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from fedsim.training.factored import Factored
from fedsim.training.layout import Buffers
from fedsim.training.objective import Terms
from fedsim.training.stack import Stack, norms, per_client
from fedsim.training.trainer import Trainer


@dataclass
class Work:
    """What each client has done in this round."""

    steps: Integers
    step_examples: Integers
    """Examples whose gradient was computed for a step."""
    full_examples: Integers
    """Examples whose gradient was computed in a pass over all the data, as for a stopping test."""
    loss_sum: Tensor
    """The sum of the steps' batch losses."""


class LocalTraining:
    """One round of some clients. Buffers and counts carry over from one call to the next."""

    def __init__(
        self,
        trainer: Trainer,
        clients: Integers,
        epochs: NDArray[np.float64],
        buffers: Buffers,
        round: int,
        lr: float,
    ) -> None:
        self.trainer = trainer
        self.clients = clients
        self.round = round
        self.lr = lr
        self._layout = trainer.model.layout
        _, self.sizes = trainer.data.locate(clients)
        self._widths = trainer.settings.batch_sizes(self.sizes)
        self.steps_per_epoch = -(-self.sizes // self._widths)
        self._step_limit = np.maximum(1, np.floor(epochs * self.steps_per_epoch + 0.5)).astype(int)
        self.buffers = self._layout.stack_buffers(buffers, len(clients))
        zeros = np.zeros(len(clients), np.int64)
        loss_sum = torch.zeros(len(clients), dtype=torch.float64, device=trainer.device)
        self.work = Work(zeros.copy(), zeros.copy(), zeros.copy(), loss_sum)
        self.descents = 0
        self.reported_sizes = self.sizes
        self.attachments: dict[str, Tensor] = {}
        """What stages send to the server beside the strategy's message."""
        self._epochs = epochs
        self._sent_buffers = buffers

    def initial_buffers(self, rows: Integers) -> Buffers:
        """The buffers with which these clients began the round, a row for each."""
        return Buffers(*(flat.expand(len(self.clients), -1)[rows] for flat in self._sent_buffers))

    def again(self, trainer: Trainer, rows: Integers) -> "LocalTraining":
        """The round afresh for some clients: the same batches, on another trainer's data."""
        clients, buffers = self.clients[rows], self.initial_buffers(rows)
        return LocalTraining(trainer, clients, self._epochs[rows], buffers, self.round, self.lr)

    def withhold(self, buffers: bool, size: bool) -> None:
        """Report no loss and, if asked, no change of the float buffers and one sample a client."""
        self.work.loss_sum.fill_(torch.nan)
        if buffers:
            unchanged = self._layout.floats.stack(self._sent_buffers.floats, len(self.clients))
            self.buffers[: len(unchanged)] = unchanged
        if size:
            self.reported_sizes = np.ones_like(self.sizes)

    def descend(self, start: Tensor, terms: Terms, tolerance: Tensor | None) -> Tensor:
        """Train from `start`; see `Cohort.descend`."""
        seeds = hashed(self.trainer.seed, "batches", self.round, self.clients, self.descents)
        self.descents += 1
        start = start.to(self.trainer.device, self._layout.dtype)
        defers = self.trainer.defers and terms.penalty is None
        stack = self._stack(start, terms, borrow_first=defers)
        stack = replace(
            stack, moments=optimizers.initial_moments(self.trainer.settings, stack.weights)
        )
        if defers and tolerance is None and self._is_one_window(start, stack):
            (window,) = self._windows(stack, self._step_limit, hashed(0, "epoch", seeds), defers)
            first = self._deferred_steps(stack, window, self.work.loss_sum)
            return Factored.of(start.clone(), first, stack.weights[1:])
        result = start.new_empty((len(stack), self._layout.parameters.size))
        if terms.penalty is not None:
            result.copy_(start)
        if defers:  # the first matrix is the largest, so it is trained where it will end up
            stack.weights[0] = self._layout.parameters.split(result)[0].copy_(stack.weights[0])
        threshold = None
        for epoch in count():
            steps = np.minimum(
                self._step_limit - epoch * self.steps_per_epoch, self.steps_per_epoch
            )
            stack, _ = self._regroup(stack, steps, result)
            if tolerance is not None and len(stack):
                losses, gradients = self._full_gradients(stack)
                gradients = self._with_penalty(gradients, stack, terms, result)
                residual = norms(stack.with_terms(gradients))
                if threshold is None:
                    threshold = torch.empty_like(tolerance)
                    threshold[stack.rows] = tolerance[stack.rows] * residual
                done = (residual <= threshold[stack.rows]).cpu().numpy()
                steps[stack.rows[done]] = 0
                stack, kept = self._regroup(stack, steps, result)
                if len(stack) and self._full_gradient_is_the_step(stack):
                    self.work.full_examples[stack.rows] -= self.sizes[stack.rows]
                    self.work.step_examples[stack.rows] += self.sizes[stack.rows]
                    self.work.steps[stack.rows] += 1
                    self.work.loss_sum[stack.rows] += losses[kept]
                    self._step(stack, [gradient[kept] for gradient in gradients])
                    continue
            if not len(stack):
                break
            self._epoch(stack, steps[stack.rows], hashed(epoch, "epoch", seeds), terms, result)
        return result

    def gradient(self, at: Tensor) -> Tensor:
        """Each client's gradient on all its data; see `Cohort.gradient`."""
        stack = self._stack(at, Terms(), borrow_first=self.trainer.backend.starts_with_matrix)
        totals = stack.with_terms(self._full_gradients(stack)[1])
        return self._layout.parameters.join(totals, (len(stack),))

    def normal(self, purpose: str) -> Tensor:
        """Standard normal `[clients, P]`; a client's row does not depend on who else trains."""
        rows = torch.empty(
            len(self.clients), self._layout.parameters.size, dtype=self._layout.dtype
        )
        generator = torch.Generator()
        seeds = hashed(self.trainer.seed, purpose, self.round, self.clients)
        for row, seed in zip(rows, seeds.tolist(), strict=True):
            row.normal_(generator=generator.manual_seed(seed))
        return rows.to(self.trainer.device)

    def _stack(self, start: Tensor, terms: Terms, borrow_first: bool) -> Stack:
        """With `borrow_first`, the first weight is a view of `start`, and not to be changed."""
        clients, packing = len(self.clients), self._layout.parameters
        start = start.to(self.trainer.device, packing.dtype).expand(clients, packing.size)
        curvature, offset = terms.as_affine(self.trainer.settings.weight_decay, start)
        return Stack(
            rows=np.arange(clients),
            weights=[
                view
                if borrow_first and not place
                else view.clone(memory_format=torch.contiguous_format)
                for place, view in enumerate(packing.split(start))
            ],
            buffers=[buffer.clone() for buffer in self.buffers],
            moments=[],
            curvature=curvature,
            offset=[] if offset is None else packing.split(offset.expand_as(start)),
        )

    def _regroup(
        self, stack: Stack, steps: Integers, result: Tensor
    ) -> tuple[Stack, slice | Integers]:
        """Store those with no steps left; return the rest, busiest first, and their places."""
        left = steps[stack.rows]
        finished = np.flatnonzero(left <= 0)
        if len(finished):
            self._store(stack if len(finished) == len(stack) else stack[finished], result)
        going = np.lexsort((-self.sizes[stack.rows], -left))[: len(stack) - len(finished)]
        if np.array_equal(going, np.arange(len(going))):
            return stack.first(len(going)), slice(len(going))
        return stack[going], going

    def _store(self, stack: Stack, result: Tensor) -> None:
        in_place = np.array_equal(stack.rows, np.arange(len(result)))
        rows = slice(None) if in_place else stack.rows
        targets = self._layout.parameters.split(result) + self.buffers
        for target, value in zip(targets, stack.weights + stack.buffers, strict=True):
            if not (in_place and target.data_ptr() == value.data_ptr()):
                target[rows] = value

    def _epoch(
        self, stack: Stack, steps: Integers, seeds: NDArray[np.uint64], terms: Terms, result: Tensor
    ) -> None:
        defers = self.trainer.defers and terms.penalty is None
        loss_sum = self.work.loss_sum.new_zeros(len(stack))
        for window in self._windows(stack, steps, seeds[stack.rows], defers):
            if defers:
                active = stack.first(len(window.inputs))
                self._deferred_steps(active, window, loss_sum).apply()
                continue
            (batch,) = window.batches
            active = stack.first(len(batch.counts))
            losses, gradients = self.trainer.backend.gradients(
                active.weights, active.buffers, batch
            )
            if terms.penalty is not None:
                gradients = self._with_penalty([dense(g) for g in gradients], active, terms, result)
            loss_sum[: len(active)] += losses
            self._step(active, gradients)
        self.work.loss_sum[stack.rows] += loss_sum

    def _windows(
        self, stack: Stack, steps: Integers, seeds: NDArray[np.uint64], defers: bool
    ) -> Iterator[Window]:
        """An epoch's windows, whose steps are counted as done."""
        rows, width = stack.rows, int(self._widths.max())
        span = self.trainer.span(width) if defers else 1
        self.work.steps[rows] += steps
        self.work.step_examples[rows] += np.minimum(steps * width, self.sizes[rows])
        return self.trainer.batcher.one_pass(self.clients[rows], steps, width, seeds, True, span)

    def _deferred_steps(self, stack: Stack, window: Window, loss_sum: Tensor) -> Deferral:
        first, rest = Deferral(stack, window.inputs, self.lr), stack.beyond_first()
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

    def _is_one_window(self, start: Tensor, stack: Stack) -> bool:
        """Whether all clients go from one start, on their loss alone, through a single window."""
        steps, span = self._step_limit, self.trainer.span(int(self._widths.max()))
        fits = (steps <= np.minimum(span, self.steps_per_epoch)).all() and (
            np.diff(steps) <= 0
        ).all()
        return bool(fits) and start.dim() == 1 and stack.curvature is None and not stack.offset

    def _step(self, stack: Stack, gradients: Sequence[Gradient]) -> None:
        optimizers.step(self.trainer.settings, self.lr, stack, gradients)

    def _full_gradients(self, stack: Stack) -> tuple[Tensor, list[Tensor]]:
        """Loss and gradient on all of each client's data, in evaluation mode, slice by slice."""
        sizes = self.sizes[stack.rows]
        width = self.trainer.widest_batch(len(stack), sizes)
        slices = -(-sizes // width)
        order = np.argsort(-slices, kind="stable")
        if not np.array_equal(order, np.arange(len(order))):
            losses, gradients = self._full_gradients(stack[order])
            back = np.argsort(order)
            return losses[back], [gradient[back] for gradient in gradients]
        self.work.full_examples[stack.rows] += sizes
        clients = self.clients[stack.rows]
        seeds = hashed(self.trainer.seed, "full pass", self.round, clients)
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

    def _full_gradient_is_the_step(self, stack: Stack) -> bool:
        one_batch = (self.steps_per_epoch[stack.rows] == 1).all()
        return bool(one_batch) and self.trainer.model.traits.same_in_both_modes

    def _with_penalty(
        self, gradients: list[Tensor], stack: Stack, terms: Terms, result: Tensor
    ) -> list[Tensor]:
        """Add the gradient of a strategy's own function, which always sees the whole cohort."""
        if terms.penalty is None:
            return gradients
        everyone = result.clone()
        everyone[stack.rows] = self._layout.parameters.join(stack.weights, (len(stack),))
        with torch.enable_grad():
            (extra,) = torch.autograd.grad(terms.penalty(everyone.requires_grad_()).sum(), everyone)
        parts = self._layout.parameters.split(extra[stack.rows])
        return [gradient + part for gradient, part in zip(gradients, parts, strict=True)]
