"""What the batched back ends share: all clients' tensors in one stack, stepping side by side."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedsim.training.backends.base import Backend
from fedsim.training.backends.stacked import optimizers
from fedsim.training.backends.stacked.epochs import Epochs
from fedsim.training.backends.stacked.gradients import Gradient
from fedsim.training.backends.stacked.replay import Replay
from fedsim.training.backends.stacked.stack import Stack
from fedsim.training.batches import Batch
from fedsim.training.local_run import LocalProblem, LocalRun


class StackedBackend(Backend):
    @abstractmethod
    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, Sequence[Gradient]]:
        """Each client's mean loss on its batch, and that loss's gradient for each weight.

        Every tensor has a leading client axis. `buffers` are updated in place.
        """

    def can_replay(self, batch: Batch) -> bool:
        """Whether `gradients` takes nothing from the host but this batch's shape and mask keys."""
        return False

    def python_calls(self, run: LocalRun) -> object:
        """A value that changes if a step would now call other kernels, or with other numbers."""
        return None

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.model.device)

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        stack, packing = self._stack(run, problem), self.model.layout.parameters
        result = problem.start.new_empty((len(stack), packing.size))
        penalty = None
        if (function := problem.terms.penalty) is not None:
            penalty = partial(self._penalty_gradient, function, result.copy_(problem.start))
        trained = [problem.trained is None or name in problem.trained for name in packing.names]
        moments = optimizers.initial_moments(self.settings, stack.part(trained).weights)
        stack = replace(stack, moments=moments)
        into = [*packing.split(result), *problem.buffers, run.work.loss_sum]
        Epochs(self, run, penalty, trained, problem.rule).descend(stack, problem.tolerance, into)
        return result

    def gradient(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        stack = self._stack(run, problem)
        _, gradients = Epochs(self, run).full_gradients(stack)
        return self.model.layout.parameters.join(stack.with_terms(gradients), (len(stack),))

    def _stack(self, run: LocalRun, problem: LocalProblem) -> Stack:
        packing = self.model.layout.parameters
        start = problem.start.expand(len(run.clients), packing.size)
        curvature, offset = problem.terms.as_affine(self.settings.l2_penalty, start)
        return Stack(
            rows=np.arange(len(start)),
            weights=packing.stack(start, len(start)),
            buffers=[buffer.clone() for buffer in problem.buffers],
            moments=[],
            curvature=curvature,
            offset=[] if offset is None else packing.split(offset.expand_as(start)),
            loss_sum=run.work.loss_sum.clone(),
            lr=start.new_full((), run.lr),
        )

    def _penalty_gradient(
        self, penalty: Callable[[Tensor], Tensor], result: Tensor, stack: Stack
    ) -> list[Tensor]:
        """A strategy's own function always sees the whole cohort, with those who have finished."""
        packing, everyone = self.model.layout.parameters, result.clone()
        everyone[stack.rows] = packing.join(stack.weights, (len(stack),))
        with torch.enable_grad():
            (extra,) = torch.autograd.grad(penalty(everyone.requires_grad_()).sum(), everyone)
        return packing.split(extra[stack.rows])
