"""Local training of one chunk of clients."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.randomness import Integers, hashed
from fedsim.training import optimizers
from fedsim.training.epochs import Epochs
from fedsim.training.factored import Factored
from fedsim.training.layout import Buffers
from fedsim.training.objective import Terms
from fedsim.training.sample_space import SampleSpace
from fedsim.training.stack import Stack
from fedsim.training.trainer import Trainer
from fedsim.training.work import Plan, Work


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
        self.plan = Plan.of(trainer, clients, epochs, round, lr)
        self.sizes = self.plan.sizes
        self.buffers = self._layout.stack_buffers(buffers, len(clients))
        self.work = Work.none_yet(len(clients), trainer.device)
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
        trainer, plan, packing = self.trainer, self.plan, self._layout.parameters
        start = start.to(trainer.device, packing.dtype)
        defers = trainer.defers and terms.penalty is None
        stack, epochs = self._stack(start, terms, defers), Epochs(trainer, plan, self.work)
        is_bare = start.dim() == 1 and stack.curvature is None and not stack.offset
        if (
            defers
            and is_bare
            and tolerance is None
            and plan.fits_one_window(trainer.span(plan.width))
        ):
            return Factored.of(start.clone(), epochs.one_window(stack, seeds), stack.weights[1:])
        result = start.new_empty((len(stack), packing.size))
        weights = packing.split(result)
        passes = (plan.steps / plan.steps_per_epoch).mean() * (1 if tolerance is None else 2)
        if defers and trainer.prefers_sample_space(int(plan.sizes.max()), float(passes)):
            space = SampleSpace(trainer, self.clients, stack)
            trained = [torch.empty_like(weight) for weight in space.stack.weights]
            into = trained + self.buffers
            replace(epochs, trainer=space.trainer).run(space.stack, seeds, tolerance, into)
            space.write(trained, weights)
            return result
        if defers:  # the first matrix was borrowed
            first = stack.weights[0]
            is_seldom_touched = epochs.defers  # and then is trained where it will end up
            stack.weights[0] = weights[0].copy_(first) if is_seldom_touched else _own(first)
        if terms.penalty is not None:
            gradient = partial(self._penalty_gradient, terms.penalty, result.copy_(start))
            epochs = replace(epochs, penalty=gradient)
        moments = optimizers.initial_moments(trainer.settings, stack.weights)
        epochs.run(replace(stack, moments=moments), seeds, tolerance, weights + self.buffers)
        return result

    def gradient(self, at: Tensor) -> Tensor:
        """Each client's gradient on all its data; see `Cohort.gradient`."""
        stack = self._stack(at, Terms(), borrow_first=self.trainer.backend.starts_with_matrix)
        _, gradients = Epochs(self.trainer, self.plan, self.work).full_gradients(stack)
        return self._layout.parameters.join(stack.with_terms(gradients), (len(stack),))

    def normal(self, purpose: str) -> Tensor:
        """Standard normal `[clients, P]`; a client's row does not depend on who else trains."""
        return self._random(purpose, Tensor.normal_)

    def uniform(self, purpose: str) -> Tensor:
        return self._random(purpose, Tensor.uniform_)

    def _random(self, purpose: str, fill: Callable[..., Tensor]) -> Tensor:
        size, generator = self._layout.parameters.size, torch.Generator()
        rows = torch.empty(len(self.clients), size, dtype=self._layout.dtype)
        seeds = hashed(self.trainer.seed, purpose, self.round, self.clients)
        for row, seed in zip(rows, seeds.tolist(), strict=True):
            fill(row, generator=generator.manual_seed(seed))
        return rows.to(self.trainer.device)

    def _stack(self, start: Tensor, terms: Terms, borrow_first: bool) -> Stack:
        """With `borrow_first`, the first weight is a view of `start`, and not to be changed."""
        clients, packing = len(self.clients), self._layout.parameters
        start = start.to(self.trainer.device, packing.dtype).expand(clients, packing.size)
        curvature, offset = terms.as_affine(self.trainer.settings.weight_decay, start)
        return Stack(
            rows=np.arange(clients),
            weights=[
                view if borrow_first and not place else _own(view)
                for place, view in enumerate(packing.split(start))
            ],
            buffers=[buffer.clone() for buffer in self.buffers],
            moments=[],
            curvature=curvature,
            offset=[] if offset is None else packing.split(offset.expand_as(start)),
        )

    def _penalty_gradient(
        self, penalty: Callable[[Tensor], Tensor], result: Tensor, stack: Stack
    ) -> list[Tensor]:
        """A strategy's own function always sees the whole cohort, with those who have finished."""
        everyone = result.clone()
        everyone[stack.rows] = self._layout.parameters.join(stack.weights, (len(stack),))
        with torch.enable_grad():
            (extra,) = torch.autograd.grad(penalty(everyone.requires_grad_()).sum(), everyone)
        return self._layout.parameters.split(extra[stack.rows])


def _own(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)
