"""The executor of the batched back ends: a stack of clients that step side by side."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedsim.core.accelerators import uploaded
from fedsim.core.randomness import Integers
from fedsim.training.backends.stacked import optimizers
from fedsim.training.backends.stacked.gradients import Gradient, dense
from fedsim.training.backends.stacked.stack import Stack, norms, per_client, places_of
from fedsim.training.batches import Batch
from fedsim.training.descent import Executor, Norms
from fedsim.training.gradient_rule import Rule, apply_rule
from fedsim.training.local_run import LocalProblem, LocalRun

if TYPE_CHECKING:
    from fedsim.training.backends.stacked.backend import StackedBackend


class StackedExecutor(Executor):
    """Clients who finish leave the stack, for their rows of `result` and of the buffers."""

    def __init__(self, backend: "StackedBackend", run: LocalRun, problem: LocalProblem) -> None:
        self._backend, self._run, self._buffers = backend, run, problem.buffers
        self._penalty, self._rule = problem.terms.penalty, problem.rule
        self._packing = packing = backend.model.layout.parameters
        self._trained = [problem.trained is None or n in problem.trained for n in packing.names]
        start = problem.start.expand(len(run.clients), packing.size)
        self.result = start.new_empty(start.shape)
        if self._penalty is not None:
            self.result.copy_(start)
        curvature, offset = problem.terms.as_affine(backend.settings.l2_penalty, start)
        weights = packing.stack(start, len(start))
        trained = list(compress(weights, self._trained))
        self._stack = Stack(
            rows=np.arange(len(start)),
            weights=weights,
            buffers=[buffer.clone() for buffer in problem.buffers],
            moments=optimizers.initial_moments(backend.settings, trained),
            curvature=curvature,
            offset=[] if offset is None else packing.split(offset.expand_as(start)),
            loss_sum=run.work.loss_sum.clone(),
            lr=start.new_full((), run.lr),
        )

    def retain(self, rows: Integers) -> None:
        stack = self._stack
        if len(rows) < len(stack):
            self._store(stack.of(np.setdiff1d(stack.rows, rows)) if len(rows) else stack)
        self._stack = stack.of(rows)

    def epoch(self, rows: Integers, epoch: int) -> None:
        is_held, active, backend = False, self._stack, self._backend
        # A strategy's own functions hold tensors of this round, and may do anything.
        may_replay = self.result.is_cuda and not (self._rule or self._penalty)
        for batch in self._run.stacked_batches(rows, epoch):
            variant = backend.replayable(batch) if may_replay else None
            if variant and not is_held:
                active = self._stack = backend.replay.hold(self._stack)
                is_held = True
            active = active.first(len(batch.counts))
            if variant:
                backend.replay.run(self._train_on, batch, active, (variant, *self._trained))
            else:
                self._train_on(batch, active)

    def gradient_norms(self, rows: Integers, keeps: bool) -> Norms:
        stack = self._stack
        losses, gradients = self._full_gradients(stack)
        gradients = self._with_penalty(gradients, stack)
        self._tested = (rows, losses, gradients) if keeps else None
        return norms(list(compress(stack.with_terms(gradients), self._trained))).numpy(force=True)

    def step_along_gradient(self, rows: Integers) -> None:
        assert self._tested is not None
        tested, losses, gradients = self._tested
        stack, places = self._stack.of(rows), places_of(rows, tested, losses.device)
        stack.loss_sum.add_(losses[places])
        self._step(stack, [gradient[places] for gradient in gradients])

    def parameters(self, rows: Integers) -> Tensor:
        return self._packing.join(self._stack.of(rows).weights, (len(rows),))

    def gradient(self) -> Tensor:
        stack = self._stack
        _, gradients = self._full_gradients(stack)
        return self._packing.join(stack.with_terms(gradients), (len(stack),))

    def _full_gradients(self, stack: Stack) -> tuple[Tensor, list[Tensor]]:
        """Loss and gradient on all of each client's data, in evaluation mode, slice by slice."""
        sizes = self._run.sizes[stack.rows]
        width, together = self._backend.full_pass_shape(sizes)
        slices = -(-sizes // width)
        order = np.argsort(-slices, kind="stable")
        if together < len(stack) or not np.array_equal(order, np.arange(len(order))):
            groups = np.split(order, range(together, len(order), together))
            results = [self._full_gradients(stack.of(stack.rows[group])) for group in groups]
            columns = zip(*([loss, *parts] for loss, parts in results), strict=True)
            losses, *gradients = (torch.cat(column)[np.argsort(order)] for column in columns)
            return losses, gradients
        totals: list[Tensor] = []
        for batch in self._run.slices(stack.rows, width):
            active = stack.first(len(batch.counts))
            losses, parts = self._backend.gradients(active.weights, active.buffers, batch)
            values = [losses, *map(dense, parts)]
            shares = self._backend.slice_shares(batch.counts, sizes[: len(active)])
            if slices[0] == 1 and (shares == 1).all():
                return values[0], values[1:]
            totals = totals or [torch.zeros_like(value) for value in values]
            factors = uploaded(shares, losses.device, stack.lr.dtype)
            for total, value in zip(totals, values, strict=True):
                total[: len(active)].addcmul_(per_client(factors, value), value)
        return totals[0], totals[1:]

    def _train_on(self, batch: Batch, stack: Stack) -> None:
        batch = replace(batch, rows=stack.rows)
        if self._rule is None:
            losses, parts = self._backend.gradients(stack.weights, stack.buffers, batch)
        else:
            losses, parts = self._follow(self._rule, batch, stack)
        if self._penalty is not None:
            parts = self._with_penalty(list(map(dense, parts)), stack)
        stack.loss_sum.add_(losses)
        self._step(stack, parts)

    def _follow(self, rule: Rule, batch: Batch, stack: Stack) -> tuple[Tensor, Sequence[Gradient]]:
        """The losses of the rule's first evaluation, and its gradients."""
        packing, shape = self._packing, (len(stack),)
        before, losses = [buffer.clone() for buffer in stack.buffers], batch.shares.new_zeros(shape)

        def differentiate(at: Tensor, is_first: bool) -> Tensor:
            nonlocal losses
            buffers = stack.buffers if is_first else [buffer.clone() for buffer in before]
            own = replace(batch, inputs=batch.inputs.clone(), targets=batch.targets.clone())
            found, parts = self._backend.gradients(packing.stack(at, len(at)), buffers, own)
            losses = found if is_first else losses
            pairs = zip(map(dense, parts), self._trained, strict=True)
            return packing.join([g if kept else torch.zeros_like(g) for g, kept in pairs], shape)

        weights = packing.join(stack.weights, shape)
        gradient, further = apply_rule(rule, stack.rows, weights, differentiate)
        self._run.work.step_examples[stack.rows] += further * batch.counts
        return losses, packing.split(gradient.contiguous())

    def _step(self, stack: Stack, gradients: Sequence[Gradient]) -> None:
        own = list(compress(gradients, self._trained))
        optimizers.step(self._backend.settings, stack.part(self._trained), own)

    def _with_penalty(self, gradients: list[Tensor], stack: Stack) -> list[Tensor]:
        """A strategy's own function always sees the whole cohort, with those who have finished."""
        if self._penalty is None:
            return gradients
        everyone = self.result.clone()
        everyone[stack.rows] = self._packing.join(stack.weights, (len(stack),))
        with torch.enable_grad():
            (extra,) = torch.autograd.grad(self._penalty(everyone.requires_grad_()).sum(), everyone)
        parts = zip(gradients, self._packing.split(extra[stack.rows]), strict=True)
        return [gradient + part for gradient, part in parts]

    def _store(self, stack: Stack) -> None:
        rows = places_of(stack.rows, np.arange(len(self.result)), self.result.device)
        targets = [*self._packing.split(self.result), *self._buffers, self._run.work.loss_sum]
        values = [*stack.weights, *stack.buffers, stack.loss_sum]
        for target, value in zip(targets, values, strict=True):
            target[rows] = value
