"""What a module does, found by running a copy of it on a few samples.

The traits decide which shortcuts are exact for it. None depends on timing, so the same scenario
always trains the same way.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsim.randomness import seeded
from fedsim.tasks import Task
from fedsim.training.layout import copy_sharing_frozen


@dataclass(frozen=True)
class Traits:
    draws_random_numbers: bool
    mixes_examples: bool
    """An example's output depends on the rest of its batch, so padding would change it."""
    same_in_both_modes: bool
    """A training pass equals an evaluation pass and leaves the buffers alone."""
    constants: tuple[str, ...]
    """Buffers outside the `state_dict` of a module whose training changes no buffer."""
    pointwise_norms: tuple[str, ...]
    """BatchNorm layers that see one value a channel from each example."""
    bytes_per_example: int
    """What a backward pass keeps for each example."""
    convolution_work: int
    """Multiplications in convolutions for each example."""


def find_traits(module: nn.Module, task: Task, inputs: Tensor, targets: Tensor) -> Traits:
    """Probe `module` with a batch of an even size, at least four."""
    module = copy_sharing_frozen(module).train()
    buffers = [buffer.clone() for buffer in module.buffers()]
    half = len(inputs) // 2
    with seeded(0, "probe"):
        generators = _generator_states()
        pointwise_norms, convolution_work = _watch_layers(module, inputs)
        draws = generators != _generator_states()
        kept = _bytes_kept(module, task, inputs, targets)
        kept_for_half = _bytes_kept(module, task, inputs[:half], targets[:half])
        with torch.no_grad():
            whole, part = module(inputs), module(inputs[:half])
            stateless = all(map(torch.equal, buffers, module.buffers()))
            evaluated = module.eval()(inputs)
    normalises = any(isinstance(layer, _BatchNorm) for layer in module.modules())
    independent = all(
        a.dim() > 0 and a[:half].shape == b.shape and torch.allclose(a[:half], b, 1e-4, 1e-6)
        for a, b in zip(_tensors(whole), _tensors(part), strict=True)
    )
    same_outputs = all(map(torch.equal, _tensors(whole), _tensors(evaluated)))
    unsaved = sorted(dict(module.named_buffers()).keys() - module.state_dict().keys())
    return Traits(
        draws_random_numbers=draws,
        mixes_examples=normalises or not stateless or not independent,
        same_in_both_modes=stateless and same_outputs and not draws,
        constants=tuple(unsaved) if stateless else (),
        pointwise_norms=pointwise_norms,
        bytes_per_example=max((kept - kept_for_half) // half, inputs[0].nbytes),
        convolution_work=convolution_work,
    )


def _generator_states() -> tuple[object, ...]:
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return torch_state, random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _watch_layers(module: nn.Module, inputs: Tensor) -> tuple[tuple[str, ...], int]:
    names = {layer: name for name, layer in module.named_modules()}
    pointwise_norms: list[str] = []
    work: list[int] = []

    def watch(layer: nn.Module, _: object, output: Any) -> None:
        if isinstance(layer, _BatchNorm) and output.numel() == len(inputs) * layer.num_features:
            pointwise_norms.append(names[layer])
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            work.append(output.numel() * layer.weight[0].numel())

    hooks = [layer.register_forward_hook(watch) for layer in names]
    module(inputs)
    for hook in hooks:
        hook.remove()
    return tuple(pointwise_norms), sum(work) // len(inputs)


def _bytes_kept(module: nn.Module, task: Task, inputs: Tensor, targets: Tensor) -> int:
    sizes: list[int] = []

    def measure(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel() * tensor.element_size())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
        loss = task.objective(module, inputs, targets, None)
    loss.backward()
    return sum(sizes)


def _tensors(outputs: object) -> Iterator[Tensor]:
    if isinstance(outputs, Tensor):
        yield outputs
    elif isinstance(outputs, dict | list | tuple):
        for part in outputs.values() if isinstance(outputs, dict) else outputs:
            yield from _tensors(part)
