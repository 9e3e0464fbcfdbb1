"""Each sample's gradient, kept as the two factors of which a layer's is the product."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data.samples import Samples

from ..layers import AttackedLayer, input_hooks, layers_of
from ..observation import Observation
from ..simulation import weights_along

_BATCH = 64
_BLOCK_VALUES = 2**24


@dataclass(frozen=True)
class Factors:
    """A sample's gradient is errors^T inputs. Both are [sample, position, entry]."""

    errors: Tensor
    inputs: Tensor

    def sums(self) -> Tensor:
        """Of the gradients and of their squares, over the samples."""
        errors, inputs = self.errors.flatten(0, 1), self.inputs.flatten(0, 1)
        if self.errors.shape[1] == 1:
            return torch.stack([errors.T @ inputs, errors.square().T @ inputs.square()])
        squares = torch.stack([block.square().sum(dim=0) for block in self._blocks()]).sum(dim=0)
        return torch.stack([errors.T @ inputs, squares])

    def inner(self, matrix: Tensor) -> Tensor:
        return (self.errors @ matrix * self.inputs).sum(dim=(1, 2))

    def weighted_squares(self, weights: Tensor) -> Tensor:
        if self.errors.shape[1] == 1:
            return Factors(self.errors.square(), self.inputs.square()).inner(weights)
        return torch.cat(
            [block.square().flatten(1) @ weights.flatten() for block in self._blocks()]
        )

    def _blocks(self) -> Iterator[Tensor]:
        size = max(1, _BLOCK_VALUES // (self.errors.shape[2] * self.inputs.shape[2]))
        for errors, inputs in zip(self.errors.split(size), self.inputs.split(size), strict=True):
            yield errors.mT @ inputs


@dataclass(frozen=True)
class SampleGradients:
    observed: list[Tensor]
    """The update's mean gradient, as a matrix for each layer."""
    of: Callable[[Samples], Iterator[list[Factors]]]
    """For each batch of the samples, the factors of each layer."""


def by_layer(view: Observation, examples: Samples) -> SampleGradients | None:
    """Of the dense and convolutional layers that are called once, with a row for each sample."""
    products = {layer.module: layer for layer in layers_of(view) if layer.is_product}
    calls: dict[nn.Module, list[int]] = {module: [] for module in products}
    examples = examples[:_BATCH]
    with input_hooks(products, lambda module, given: calls[module].append(len(given))):
        view.loss(view.split(view.start), *examples.tensors)
    layers = [layer for module, layer in products.items() if calls[module] == [len(examples)]]
    observed = [layer.matrix(view.split(view.mean_gradient)) for layer in layers]
    return SampleGradients(observed, lambda x: _factors(view, layers, x)) if layers else None


def one_by_one(view: Observation) -> SampleGradients:
    """For any module: a backward pass for each sample, and all parameters as one row."""
    weights = weights_along(view, view.middle)

    def each(samples: Samples) -> Iterator[list[Factors]]:
        for row in range(len(samples)):
            loss = view.loss(weights, *samples[row : row + 1].tensors)
            parts = torch.autograd.grad(loss, weights, materialize_grads=True)
            flat = torch.cat([part.flatten() for part in parts])
            yield [Factors(flat.new_ones(1, 1, 1), flat.view(1, 1, -1))]

    return SampleGradients([view.mean_gradient[None]], each)


def _factors(
    view: Observation, layers: list[AttackedLayer], samples: Samples
) -> Iterator[list[Factors]]:
    weights = weights_along(view, view.middle)
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def hook(module: nn.Module, given: Any, output: Tensor) -> Tensor:
        inputs[module], outputs[module] = given[0].detach().clone(), output
        return output.clone()  # the next layer may work in place

    count = -(-len(samples) // _BATCH)  # batches of like sizes, for BatchNorm
    for batch in zip(*(part.tensor_split(count) for part in samples.tensors), strict=True):
        with ExitStack() as stack:
            for layer in layers:
                stack.callback(layer.module.register_forward_hook(hook).remove)
            loss = len(batch[0]) * view.loss(weights, *batch)
        wanted = [outputs[layer.module] for layer in layers]
        errors = torch.autograd.grad(loss, wanted, materialize_grads=True)
        yield [
            Factors(_by_position(layer.module, error), layer.patches(inputs[layer.module]))
            for layer, error in zip(layers, errors, strict=True)
        ]


def _by_position(module: nn.Module, errors: Tensor) -> Tensor:
    if isinstance(module, nn.Conv2d):
        return errors.flatten(2).mT
    return errors.reshape(len(errors), -1, errors.shape[-1])
