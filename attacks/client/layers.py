"""A model's layers, as an attack needs them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.data.samples import Collated
from fedsim.training.module_with_loss import path_of

from ..cases.observation import Observation

Hook = Callable[[nn.Module, Tensor], None]


@dataclass(frozen=True)
class AttackedLayer:
    module: nn.Module
    parts: dict[str, int]
    """The place of each of its parameters, by its own name, among the trainable ones."""

    @property
    def is_product(self) -> bool:
        """Whether its gradient is a sum of outer products, each of an error and an input."""
        module = self.module
        convolves = isinstance(module, nn.Conv2d) and module.groups == 1
        named = "weight" in self.parts and set(self.parts) <= {"weight", "bias"}
        return named and (convolves or self.is_dense)

    @property
    def is_dense(self) -> bool:
        return isinstance(self.module, nn.Linear) or self._is_transposed

    @property
    def _is_transposed(self) -> bool:
        """GPT-2's dense layers, in transformers, hold their weight as [input, output]."""
        return type(self.module).__name__ == "Conv1D"

    def matrix(self, tensors: list[Tensor]) -> Tensor:
        """Its share of the model's tensors. The bias is the weight of a last, constant input."""
        weight = tensors[self.parts["weight"]].flatten(1)
        weight = weight.T if self._is_transposed else weight
        if "bias" not in self.parts:
            return weight
        return torch.cat([weight, tensors[self.parts["bias"]][:, None]], dim=1)

    def parts_of(self, matrix: Tensor, like: list[Tensor]) -> dict[int, Tensor]:
        """Undo `matrix`: its tensors, by their places."""
        place, found = self.parts["weight"], {}
        if "bias" in self.parts:
            matrix, found[self.parts["bias"]] = matrix[:, :-1], matrix[:, -1]
        return found | {
            place: (matrix.T if self._is_transposed else matrix).reshape_as(like[place])
        }

    def patches(self, inputs: Tensor) -> Tensor:
        """The vectors that `matrix` multiplies, as [sample, position, entry]."""
        if isinstance(module := self.module, nn.Conv2d):
            inputs = functional.unfold(inputs, *window(module)).mT
        rows = inputs.reshape(len(inputs), -1, inputs.shape[-1])
        return functional.pad(rows, (0, 1), value=1) if "bias" in self.parts else rows


def window(module: nn.Conv2d) -> tuple[Any, Any, Any, Any]:
    """The kernel's size, dilation, padding and stride, as `unfold` and `fold` take them."""
    padding: Any = module.padding
    if isinstance(padding, str):
        reach = zip(module.kernel_size, module.dilation, strict=True)
        padding = [(padding == "same") * step * (size - 1) // 2 for size, step in reach]
    return module.kernel_size, module.dilation, padding, module.stride


def layers_of(view: Observation) -> list[AttackedLayer]:
    """The modules that own trainable parameters, in the order in which they were defined."""
    layers: dict[str, AttackedLayer] = {}
    for place, name in enumerate(view.model.layout.parameters.names):
        owner, _, own_name = path_of(name).rpartition(".")
        module = view.model.with_loss.get_submodule(owner)
        layers.setdefault(owner, AttackedLayer(module, {})).parts[own_name] = place
    return list(layers.values())


@contextmanager
def input_hooks(modules: Iterable[nn.Module], hook: Hook) -> Iterator[None]:
    """In this block, `hook` gets each of the modules that is called, and its first input."""
    with ExitStack() as stack:
        for module in modules:
            handle = module.register_forward_pre_hook(lambda m, x: hook(m, x[0]) if x else None)
            stack.callback(handle.remove)
        yield


class _ReachedError(Exception):
    """Ends a forward pass at the last layer that matters."""


def inputs_of(modules: Sequence[nn.Module], forward: Callable[[], object]) -> list[Tensor]:
    """What each module gets in this forward pass, which ends as soon as all have been reached."""
    seen: dict[nn.Module, Tensor] = {}

    def hook(module: nn.Module, values: Tensor) -> None:
        seen[module] = values
        if len(seen) == len(modules):
            raise _ReachedError

    with input_hooks(modules, hook), suppress(_ReachedError):
        forward()
    return [seen[module] for module in modules]


@torch.no_grad()
def forward_with_hook(view: Observation, parameters: Tensor, inputs: Any, hook: Hook) -> Tensor:
    """The model's outputs in training mode. `hook` gets each layer and its input, in turn."""
    model = view.model
    model.write(parameters, view.buffers)
    batch = Collated(inputs, torch.zeros(0)).clone()
    model.set_mode(True, len(batch.leaves()[0]))
    with input_hooks([layer.module for layer in layers_of(view)], hook):
        scores = model.task.scores(model.task.call(model.module, batch.inputs, None))
    return scores.reshape(-1, 1) if scores.dim() < 2 else scores  # a squeezed logit
