"""What the batched back ends share: all clients' tensors in one stack, stepping side by side."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.training.backends.base import Backend
from fedsim.training.backends.stacked import optimizers
from fedsim.training.backends.stacked.epochs import Epochs
from fedsim.training.backends.stacked.gradients import Gradient
from fedsim.training.backends.stacked.stack import Stack, norms
from fedsim.training.batches import Batch
from fedsim.training.local_run import LocalProblem, LocalRun


class StackedBackend(Backend):
    can_share_first_weight = False
    """Whether a gradient can be taken while the clients still share their first weight's memory."""

    @abstractmethod
    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, Sequence[Gradient]]:
        """See `Differentiator`."""

    def norms(self, rows: Integers, gradients: Sequence[Tensor]) -> Tensor:
        return norms(gradients)

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        stack, packing = self._stack(run, problem), self.model.layout.parameters
        result = problem.start.new_empty((len(stack), packing.size))
        penalty = None
        if (function := problem.terms.penalty) is not None:
            penalty = partial(self._penalty_gradient, function, result.copy_(problem.start))
        stack = replace(stack, moments=optimizers.initial_moments(self.settings, stack.weights))
        into = packing.split(result) + problem.buffers
        Epochs(self, self, run, penalty).descend(stack, problem.tolerance, into)
        return result

    def gradient(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        stack = self._stack(run, problem, self.can_share_first_weight)
        _, gradients = Epochs(self, self, run).full_gradients(stack)
        return self.model.layout.parameters.join(stack.with_terms(gradients), (len(stack),))

    def _stack(self, run: LocalRun, problem: LocalProblem, borrow_first: bool = False) -> Stack:
        """With `borrow_first`, the first weight is a view of `start`, and not to be changed."""
        packing = self.model.layout.parameters
        start = problem.start.expand(len(run.clients), packing.size)
        curvature, offset = problem.terms.as_affine(self.settings.l2_penalty, start)
        return Stack(
            rows=np.arange(len(start)),
            weights=[
                view if borrow_first and not place else contiguous_copy(view)
                for place, view in enumerate(packing.split(start))
            ],
            buffers=[buffer.clone() for buffer in problem.buffers],
            moments=[],
            curvature=curvature,
            offset=[] if offset is None else packing.split(offset.expand_as(start)),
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


def contiguous_copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)
