"""Each sample's gradient, kept as the two factors of which a layer's is the product."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data.samples import Samples

from ..cases.observation import Observation
from .layers import AttackedLayer, input_hooks, layers_of

_BLOCK_VALUES = 2**24


@dataclass(frozen=True)
class Factors:
    """A sample's gradient is errors^T inputs. Both are [sample, position, entry]."""

    errors: Tensor
    inputs: Tensor

    def sum(self) -> Tensor:
        return self.errors.flatten(0, 1).T @ self.inputs.flatten(0, 1)

    def sum_of_squares(self) -> Tensor:
        if self.errors.shape[1] == 1:
            return Factors(self.errors.square(), self.inputs.square()).sum()
        return torch.stack([block.square().sum(dim=0) for block in self._blocks()]).sum(dim=0)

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


def factored_layers(view: Observation, examples: Samples) -> list[AttackedLayer]:
    """The dense and convolutional layers that are called once, with a row for each sample."""
    products = {layer.module: layer for layer in layers_of(view) if layer.is_product}
    calls: dict[nn.Module, list[int]] = {module: [] for module in products}
    with input_hooks(products, lambda module, given: calls[module].append(len(given))):
        view.loss(view.split(view.start), *examples.tensors)
    return [layer for module, layer in products.items() if calls[module] == [len(examples)]]


def factors_of(
    view: Observation,
    layers: list[AttackedLayer],
    weights: list[Tensor],
    batch: Samples,
    gates: AbstractContextManager[object] | None = None,
) -> list[Factors]:
    """Those of each layer. They are differentiable if the batch's inputs ask for a gradient."""
    differentiable = batch.inputs.requires_grad
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def hook(module: nn.Module, given: Any, output: Tensor) -> Tensor:
        inputs[module] = given[0] if differentiable else given[0].detach().clone()
        outputs[module] = output
        return output.clone()  # the next layer may work in place

    with ExitStack() as stack, gates or nullcontext():
        for layer in layers:
            stack.callback(layer.module.register_forward_hook(hook).remove)
        loss = len(batch) * view.loss(weights, *batch.tensors)
    wanted = [outputs[layer.module] for layer in layers]
    errors = torch.autograd.grad(loss, wanted, create_graph=differentiable, materialize_grads=True)
    return [
        Factors(_by_position(layer.module, error), layer.patches(inputs[layer.module]))
        for layer, error in zip(layers, errors, strict=True)
    ]


def _by_position(module: nn.Module, errors: Tensor) -> Tensor:
    if isinstance(module, nn.Conv2d):
        return errors.flatten(2).mT
    return errors.reshape(len(errors), -1, errors.shape[-1])
