"""A model's layers, as an attack needs them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsim.training.module_with_loss import path_of

from .observation import Observation

Hook = Callable[[nn.Module, Tensor], None]


@dataclass(frozen=True)
class Layer:
    module: nn.Module
    parts: dict[str, int]
    """The place of each of its parameters, by its own name, among the trainable ones."""


def layers_of(view: Observation) -> list[Layer]:
    """The modules that own trainable parameters, in the order in which they were defined."""
    layers: dict[str, Layer] = {}
    for place, name in enumerate(view.model.layout.parameters.names):
        owner, _, own_name = path_of(name).rpartition(".")
        module = view.model.with_loss.get_submodule(owner)
        layers.setdefault(owner, Layer(module, {})).parts[own_name] = place
    return list(layers.values())


@contextmanager
def input_hooks(modules: Iterable[nn.Module], hook: Hook) -> Iterator[None]:
    """In this block, `hook` gets each of the modules that is called, and its first input."""
    with ExitStack() as stack:
        for module in modules:
            handle = module.register_forward_pre_hook(lambda m, x: hook(m, x[0]) if x else None)
            stack.callback(handle.remove)
        yield


@torch.no_grad()
def forward_with_hook(view: Observation, parameters: Tensor, inputs: Tensor, hook: Hook) -> Tensor:
    """The model's outputs in training mode. `hook` gets each layer and its input, in turn."""
    model = view.model
    model.write(parameters, view.buffers)
    model.set_mode(True, len(inputs))
    with input_hooks([layer.module for layer in layers_of(view)], hook):
        return model.task.scores(model.module(inputs.clone()))
