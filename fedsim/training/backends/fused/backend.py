"""Backpropagation through a chain of layers, written as batched matrix products."""

from typing import Any

import torch
from torch import Tensor, nn

from fedsim.training.backends.chains import DROPOUT, Link, pair
from fedsim.training.backends.fused import layers
from fedsim.training.backends.fused.layers import Layer
from fedsim.training.backends.stacked.backend import StackedBackend
from fedsim.training.backends.stacked.gradients import Gradient
from fedsim.training.batches import Batch
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
from fedsim.training.tasks import Task

_aten = torch.ops.aten
_RELU = layers.Activation(
    torch.relu, lambda error, y: _aten.threshold_backward.default(error, y, 0)
)
_ACTIVATIONS = {
    nn.ReLU: _RELU,
    nn.Tanh: layers.Activation(torch.tanh, _aten.tanh_backward.default),
    nn.Sigmoid: layers.Activation(torch.sigmoid, _aten.sigmoid_backward.default),
}


class FusedBackend(StackedBackend):
    def __init__(self, model: Model, settings: ClientSettings, chain: list[Layer]) -> None:
        super().__init__(model, settings)
        self._chain = chain

    @property
    def example_bytes(self) -> int:
        return example_bytes(self._chain, self.model)

    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Gradient]]:
        losses, signals = backpropagate(self._chain, self.model.task, weights, batch)
        return losses, [layer.gradient(error, kept) for layer, error, kept in signals]


def example_bytes(chain: list[Layer], model: Model) -> int:
    extra = sum(layer.extra_values for layer in chain) * model.layout.dtype.itemsize
    return model.traits.bytes_per_example + extra


def backpropagate(
    chain: list[Layer], task: Task, weights: list[Tensor], batch: Batch
) -> tuple[Tensor, list[tuple[Layer, Tensor, Any]]]:
    """The losses and, for each weight, its layer with the arguments of `Layer.gradient`."""
    takes_images, remaining = chain[0].takes_images, iter(weights)
    values = batch.inputs.permute(0, 2, 3, 4, 1) if takes_images else batch.inputs.flatten(2)
    trail: list[tuple[Layer, Any, Any]] = []
    for layer in chain:
        weight = next(remaining) if layer.weights else None
        weight = layer.masks_for(batch) if isinstance(layer, layers.Dropout) else weight
        values, kept = layer.forward(values, weight)
        trail.append((layer, kept, weight))
    losses, error = task.losses_and_errors(values, batch.targets, batch.shares)
    signals = []
    for layer, kept, weight in reversed(trail):
        signals += [(layer, error, kept)] if layer.weights else []
        if len(signals) == len(weights):
            break
        error = layer.backward(error, kept, weight)
    return losses, signals[::-1]


def batched_layers(links: list[Link], model: Model) -> list[Layer] | None:
    """The chain as this back end's layers, if it has them all and every parameter is trained."""
    if (
        tuple(name for link in links for name in link.names.values())
        != model.layout.parameters.names
    ):
        return None
    chain: list[Layer] = []
    for link in links:
        module: Any = link.layer
        kind, on_images = type(module), len(link.before) == 3
        bias = [layers.Bias()] if "bias" in link.names else []
        if kind is nn.Flatten and len(link.after) == 1:
            chain += [layers.ImagesToRows()] if chain and on_images else []
        elif kind is nn.Linear and len(link.before) == 1:
            chain += [layers.Dense(), *bias]
        elif kind is nn.Conv2d and on_images and _is_plain(module):
            patches = module.weight[0].numel() * link.after[1] * link.after[2]
            stride, padding = pair(module.stride), pair(module.padding)
            chain += [layers.Convolution(stride, padding, 2 * patches), *bias]  # and their errors
        elif kind is nn.MaxPool2d and chain and on_images:
            sizes = module.kernel_size, module.stride, module.padding, module.dilation
            size, stride, padding, dilation = map(pair, sizes)
            # A bias and a ReLU keep a window's order, so they can follow it, on fewer numbers.
            place = len(chain)
            while chain[place - 1] is _RELU or isinstance(chain[place - 1], layers.Bias):
                place -= 1
            chain.insert(place, layers.MaxPool((size, stride, padding, dilation, module.ceil_mode)))
        elif kind in _ACTIVATIONS and chain:
            chain.append(_ACTIVATIONS[kind])
        elif kind in DROPOUT and (chain or not on_images):
            call = sum(isinstance(layer, layers.Dropout) for layer in chain)
            shape = (link.before[0], 1, 1) if kind is nn.Dropout2d else link.before
            chain.append(layers.Dropout(call, module.p, shape))
        else:
            return None
    return chain


def _is_plain(layer: nn.Conv2d) -> bool:
    simple = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return simple and not isinstance(layer.padding, str)
