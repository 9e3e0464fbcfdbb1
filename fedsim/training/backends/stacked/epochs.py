"""Taking a stack of clients through their epochs, side by side.

Within an epoch they are ordered by the steps that they have left, so those still stepping are
always the first rows of the stack; between epochs, those who have finished leave it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, count
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedsim.core.accelerators import uploaded
from fedsim.core.randomness import Integers
from fedsim.training.backends.stacked import optimizers
from fedsim.training.backends.stacked.gradients import Gradient, dense
from fedsim.training.backends.stacked.replay import Replay
from fedsim.training.backends.stacked.stack import Stack, norms, per_client
from fedsim.training.batches import Batch
from fedsim.training.gradient_rule import Rule, apply_rule
from fedsim.training.local_run import LocalRun

if TYPE_CHECKING:
    from fedsim.training.backends.stacked.backend import StackedBackend


@dataclass(frozen=True)
class Epochs:
    backend: "StackedBackend"
    run: LocalRun
    penalty: Callable[[Stack], list[Tensor]] | None = None
    """The gradient of a strategy's own function."""
    trained: Sequence[bool] = ()
    """For `descend`, which of the weights it trains."""
    rule: Rule | None = None

    def descend(self, stack: Stack, tolerance: Tensor | None, into: list[Tensor]) -> None:
        """Each client's final weights, buffers and sum of losses go to its rows of `into`."""
        run, threshold = self.run, None
        shares_gradient = self.backend.stopping_test_gives_step(run)
        for epoch in count():
            steps = run.steps_in(epoch)
            stack, _ = self._regroup(stack, steps, into)
            if tolerance is not None and len(stack):
                losses, gradients = self.full_gradients(stack)
                gradients = self._with_penalty(gradients, stack)
                residual = norms(list(compress(stack.with_terms(gradients), self.trained)))
                if threshold is None:
                    threshold = torch.empty_like(tolerance)
                    threshold[stack.rows] = tolerance[stack.rows] * residual
                done = (residual <= threshold[stack.rows]).cpu().numpy()
                steps[stack.rows[done]] = 0
                stack, kept = self._regroup(stack, steps, into)
                run.count_full_pass(stack.rows[shares_gradient[stack.rows]], -1)
                if len(stack) and shares_gradient[stack.rows].all():
                    run.count_steps(stack.rows, steps[stack.rows])
                    stack.loss_sum.add_(losses[kept])
                    self._step(stack, [gradient[kept] for gradient in gradients])
                    continue
            if not len(stack):
                break
            run.count_steps(stack.rows, steps[stack.rows])
            stack = self._epoch(stack, run.stacked_batches(stack.rows, epoch))

    def _epoch(self, stack: Stack, batches: Iterable[Batch]) -> Stack:
        """Returns the stack, which may have moved."""
        is_held, active = False, stack
        for batch in batches:
            replays = self._may_replay and self.backend.can_replay(batch)
            replay = self._replay if replays else None
            if replay is not None and replay.is_possible and not is_held:
                active = stack = replay.hold(stack)
                is_held = True
            active = active.first(len(batch.counts))
            if replay is not None and replay.is_possible:
                replay.run(self._train_on, batch, active, tuple(self.trained))
            else:
                self._train_on(batch, active)
        return stack

    @property
    def _may_replay(self) -> bool:
        """A strategy's own functions hold tensors of this round, and may do anything."""
        return self.backend.model.device.type == "cuda" and not (self.rule or self.penalty)

    @cached_property
    def _replay(self) -> Replay:
        if self.backend.replay.is_possible:
            self.backend.replay.expect(self.backend.python_calls(self.run))
        return self.backend.replay

    def full_gradients(self, stack: Stack) -> tuple[Tensor, list[Tensor]]:
        """Loss and gradient on all of each client's data, in evaluation mode, slice by slice."""
        sizes = self.run.sizes[stack.rows]
        width, together = self.backend.full_pass_shape(sizes)
        slices = -(-sizes // width)
        order = np.argsort(-slices, kind="stable")
        if together < len(stack) or not np.array_equal(order, np.arange(len(order))):
            groups = np.split(order, range(together, len(order), together))
            results = [self.full_gradients(stack[group]) for group in groups]
            columns = zip(*([loss, *parts] for loss, parts in results), strict=True)
            losses, *gradients = (torch.cat(column)[np.argsort(order)] for column in columns)
            return losses, gradients
        self.run.count_full_pass(stack.rows)
        totals: list[Tensor] = []
        for batch in self.run.slices(stack.rows, width):
            active = stack.first(len(batch.counts))
            losses, parts = self.backend.gradients(active.weights, active.buffers, batch)
            values = [losses, *map(dense, parts)]
            shares = self.backend.slice_shares(batch.counts, sizes[: len(active)])
            if slices[0] == 1 and (shares == 1).all():
                return values[0], values[1:]
            totals = totals or [torch.zeros_like(value) for value in values]
            factors = uploaded(shares, losses.device, stack.lr.dtype)
            for total, value in zip(totals, values, strict=True):
                total[: len(active)].addcmul_(per_client(factors, value), value)
        return totals[0], totals[1:]

    def _regroup(
        self, stack: Stack, steps: Integers, into: list[Tensor]
    ) -> tuple[Stack, slice | Integers]:
        """Store those with no steps left; return the rest, busiest first, and their places."""
        left = steps[stack.rows]
        finished = np.flatnonzero(left <= 0)
        if len(finished):
            _store(stack if len(finished) == len(stack) else stack[finished], into)
        going = np.lexsort((-self.run.sizes[stack.rows], -left))[: len(stack) - len(finished)]
        if np.array_equal(going, np.arange(len(going))):
            return stack.first(len(going)), slice(len(going))
        return stack[going], going

    def _train_on(self, batch: Batch, stack: Stack) -> None:
        batch = replace(batch, rows=stack.rows)
        if self.rule is None:
            losses, parts = self.backend.gradients(stack.weights, stack.buffers, batch)
        else:
            losses, parts = self._follow(self.rule, batch, stack)
        if self.penalty is not None:
            parts = self._with_penalty(list(map(dense, parts)), stack)
        stack.loss_sum.add_(losses)
        self._step(stack, parts)

    def _follow(self, rule: Rule, batch: Batch, stack: Stack) -> tuple[Tensor, Sequence[Gradient]]:
        """The losses of the rule's first evaluation, and its gradients."""
        packing, shape = self.backend.model.layout.parameters, (len(stack),)
        before, losses = [buffer.clone() for buffer in stack.buffers], batch.shares.new_zeros(shape)

        def differentiate(at: Tensor, is_first: bool) -> Tensor:
            nonlocal losses
            buffers = stack.buffers if is_first else [buffer.clone() for buffer in before]
            own = replace(batch, inputs=batch.inputs.clone(), targets=batch.targets.clone())
            found, parts = self.backend.gradients(packing.stack(at, len(at)), buffers, own)
            losses = found if is_first else losses
            pairs = zip(map(dense, parts), self.trained, strict=True)
            return packing.join([g if kept else torch.zeros_like(g) for g, kept in pairs], shape)

        weights = packing.join(stack.weights, shape)
        gradient, further = apply_rule(rule, stack.rows, weights, differentiate)
        self.run.work.step_examples[stack.rows] += further * batch.counts
        return losses, packing.split(gradient.contiguous())

    def _step(self, stack: Stack, gradients: Sequence[Gradient]) -> None:
        own = list(compress(gradients, self.trained))
        optimizers.step(self.backend.settings, stack.part(self.trained), own)

    def _with_penalty(self, gradients: list[Tensor], stack: Stack) -> list[Tensor]:
        if self.penalty is None:
            return gradients
        return [own + part for own, part in zip(gradients, self.penalty(stack), strict=True)]


def _store(stack: Stack, into: list[Tensor]) -> None:
    in_place = np.array_equal(stack.rows, np.arange(len(into[0])))
    rows = slice(None) if in_place else uploaded(stack.rows, stack.lr.device)
    for target, value in zip(into, [*stack.weights, *stack.buffers, stack.loss_sum], strict=True):
        if not (in_place and target.data_ptr() == value.data_ptr()):
            target[rows] = value
