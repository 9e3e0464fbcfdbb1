"""Backpropagation through a chain of layers, written as batched matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.training.backends.fused.deferral import Deferral
from fedsim.training.backends.fused.factored import Factored
from fedsim.training.backends.fused.layers import Dense, Layer
from fedsim.training.backends.fused.sample_space import SampleSpace
from fedsim.training.backends.stacked.backend import StackedBackend, contiguous_copy
from fedsim.training.backends.stacked.epochs import Epochs
from fedsim.training.backends.stacked.gradients import Gradient
from fedsim.training.backends.stacked.stack import Stack
from fedsim.training.batches import Batch, Window
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings

# Samples whose steps on a first matrix are applied together, and the least matrix worth that.
_WINDOW_SAMPLES = 64
_SMALLEST_DEFERRED = 4096
_LARGEST_SAMPLE_SPACE = 256


class FusedBackend(StackedBackend):
    def __init__(self, model: Model, settings: ClientSettings, chain: list[Layer]) -> None:
        super().__init__(model, settings)
        self._chain = chain
        self.can_share_first_weight = isinstance(chain[0], Dense)
        is_wide = model.layout.parameters.shapes[0].numel() >= _SMALLEST_DEFERRED
        self._defers = isinstance(chain[0], Dense) and settings.is_plain_sgd and is_wide

    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Gradient]]:
        first, inputs = self._chain[0], batch.inputs
        inputs = inputs.permute(0, 2, 3, 4, 1) if first.takes_images else inputs.flatten(2)
        outputs, kept = first.forward(inputs, weights[0])
        losses, error, gradients = self.beyond_matrix(outputs, weights[1:], batch)
        return losses, [first.gradient(error, kept), *gradients]

    def beyond_matrix(
        self, outputs: Tensor, weights: Sequence[Tensor], batch: Batch
    ) -> tuple[Tensor, Tensor, list[Gradient]]:
        """From the first layer's outputs: the losses, its error, and the other gradients."""
        remaining = iter(weights)
        trail: list[tuple[Layer, Any, Any]] = []
        for layer in self._chain[1:]:
            weight = next(remaining) if layer.weights else None
            outputs, kept = layer.forward(outputs, weight)
            trail.append((layer, kept, weight))
        losses, error = self.model.task.losses_and_errors(outputs, batch.targets, batch.shares)
        gradients: list[Gradient] = []
        for layer, kept, weight in reversed(trail):
            if layer.weights:
                gradients.append(layer.gradient(error, kept))
            error = layer.backward(error, kept, weight)
        return losses, error, gradients[::-1]

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        if not self._defers or problem.terms.penalty is not None:
            return super().descend(run, problem)
        start, buffers, tolerance = problem.start, problem.buffers, problem.tolerance
        stack = self._stack(run, problem, borrow_first=True)
        deferred = _DeferredEpochs(self, self, run, fused=self, span=_span(run.width))
        is_bare = start.dim() == 1 and stack.curvature is None and not stack.offset
        if is_bare and tolerance is None and deferred.fit_one_window():
            return Factored.of(start.clone(), deferred.one_window(stack), stack.weights[1:])
        result = start.new_empty((len(stack), start.shape[-1]))
        weights = self.model.layout.parameters.split(result)
        passes = (run.steps / run.steps_per_epoch).mean() * (1 if tolerance is None else 2)
        is_smaller = self._prefers_sample_space(int(run.sizes.max()), float(passes))
        if is_smaller and run.batcher.has_fixed_samples:
            space = SampleSpace(self.beyond_matrix, run.batcher, run.clients, stack)
            trained = [torch.empty_like(weight) for weight in space.stack.weights]
            epochs = Epochs(self, space, replace(run, batcher=space.batcher))
            epochs.descend(space.stack, tolerance, trained + buffers)
            space.write(trained, weights)
        elif deferred.span > 1:  # the first matrix is seldom touched, so it trains where it ends up
            stack.weights[0] = weights[0].copy_(stack.weights[0])
            deferred.descend(stack, tolerance, weights + buffers)
        else:  # a window of one step would only add a product for the objective's terms
            stack.weights[0] = contiguous_copy(stack.weights[0])
            Epochs(self, self, run).descend(stack, tolerance, weights + buffers)
        return result

    def bytes_per_client(self, samples: int, width: int, sample_bytes: int) -> int:
        if not self._defers:
            return super().bytes_per_client(samples, width, sample_bytes)
        # A deferred matrix is read once a window, and need not stay in the cache.
        weights = self.model.layout.parameters.size * self.model.layout.dtype.itemsize // 4
        window = min(samples, width * _span(width)) * sample_bytes
        return weights + window + width * self.model.traits.bytes_per_example

    def _prefers_sample_space(self, samples: int, passes: float) -> bool:
        """Whether `SampleSpace` takes fewer multiplications than so many passes in windows."""
        outputs, inputs = self.model.layout.parameters.shapes[0]
        saved = (passes - 1) * inputs * (2 * outputs + _WINDOW_SAMPLES / 2)
        return samples <= _LARGEST_SAMPLE_SPACE and samples * (inputs + passes * outputs) < saved


def _span(width: int) -> int:
    """The steps in a window, for batches of this width."""
    return max(1, _WINDOW_SAMPLES // width)


@dataclass(frozen=True, kw_only=True)
class _DeferredEpochs(Epochs):
    """Applies the steps on the first matrix window by window; see `Deferral`."""

    fused: FusedBackend
    span: int

    def fit_one_window(self) -> bool:
        within = self.run.steps <= np.minimum(self.span, self.run.steps_per_epoch)
        return bool(within.all() and (np.diff(self.run.steps) <= 0).all())

    def one_window(self, stack: Stack) -> Deferral:
        """All the run's steps. The first matrix is left as it was."""
        self.run.count_steps(stack.rows, self.run.steps)
        (window,) = self._windows(stack.rows, 0)
        return self._deferred_steps(window, stack, self.run.work.loss_sum)

    def _windows(self, rows: Integers, epoch: int) -> Iterator[Window]:
        return self.run.windows(rows, epoch, self.span)

    def _train_on(self, window: Window, stack: Stack, loss_sum: Tensor) -> None:
        self._deferred_steps(window, stack, loss_sum).apply()

    def _deferred_steps(self, window: Window, stack: Stack, loss_sum: Tensor) -> Deferral:
        first = Deferral(stack, window.inputs, self.run.width, self.run.lr)
        rest = stack.beyond_first()
        for batch in window.batches:
            active = rest.first(len(batch.counts))
            outputs = first.outputs(*batch.inputs.shape[:2])
            losses, error, gradients = self.fused.beyond_matrix(outputs, active.weights, batch)
            first.step(error)
            loss_sum[: len(active)] += losses
            self._step(active, gradients)
        return first
