"""Backpropagation through a chain of layers, written as batched matrix products."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fedsim.training.backends.base import Backend, Gradient
from fedsim.training.backends.layers import Dense, Layer
from fedsim.training.batches import Batch
from fedsim.training.model import Model


class FusedBackend(Backend):
    def __init__(self, model: Model, chain: list[Layer]) -> None:
        super().__init__(model)
        self._chain = chain
        self.starts_with_matrix = isinstance(chain[0], Dense)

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
