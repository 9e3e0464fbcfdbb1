"""A model's layers, as an attack needs them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsim.training.module_with_loss import path_of

from .observation import Observation


@dataclass(frozen=True)
class Layer:
    module: nn.Module
    parts: dict[str, int]
    """The place of each of its parameters, by its own name, among the trainable ones."""


def layers_of(seen: Observation) -> list[Layer]:
    """The modules that own trainable parameters, in the order in which they were defined."""
    layers: dict[str, Layer] = {}
    for place, name in enumerate(seen.model.layout.parameters.names):
        owner, _, own_name = path_of(name).rpartition(".")
        module = seen.model.with_loss.get_submodule(owner)
        layers.setdefault(owner, Layer(module, {})).parts[own_name] = place
    return list(layers.values())


@torch.no_grad()
def watch(
    seen: Observation, parameters: Tensor, inputs: Tensor, note: Callable[[nn.Module, Tensor], None]
) -> Tensor:
    """The model's outputs in training mode. `note` gets each layer and its input, in turn."""
    model = seen.model
    model.write(parameters, seen.buffers)
    model.set_mode(True, len(inputs))
    hooks = [
        layer.module.register_forward_pre_hook(
            lambda m, given: note(m, given[0]) if given else None
        )
        for layer in layers_of(seen)
    ]
    try:
        outputs = model.task.scores(model.module(inputs.clone()))
    finally:
        for hook in hooks:
            hook.remove()
    return outputs
