"""Backpropagation through a chain of dense layers, written as batched matrix products."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fedsim.training.backends.base import Backend, Gradient, Product
from fedsim.training.batches import Batch
from fedsim.training.model import Model

# Each activation, and its derivative as a function of its output.
_ACTIVATIONS: dict[type, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    nn.ReLU: (torch.relu, torch.sign),
    nn.Tanh: (torch.tanh, lambda output: 1 - output.square()),
    nn.Sigmoid: (torch.sigmoid, lambda output: output * (1 - output)),
}


def dense_chain(model: Model, input_dimensions: int) -> list[nn.Module] | None:
    """The module's layers if it is only dense layers and activations in turn, all trainable."""
    if any(_is_customised(module) for module in model.module.modules()):
        return None
    layers = list(_unnest(model.module))
    first = layers[0] if layers else None
    if type(first) is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1):
        layers = layers[1:]
    elif input_dimensions != 1:
        return None
    if not all(type(layer) is nn.Linear or type(layer) in _ACTIVATIONS for layer in layers):
        return None
    used = [id(parameter) for layer in layers for parameter in layer.parameters()]
    trainable = [id(model.module.get_parameter(name)) for name in model.layout.parameters.names]
    return layers if used == trainable else None


def _unnest(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _unnest(child)
    else:
        yield module


def _is_customised(module: nn.Module) -> bool:
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return any(hooks) or "forward" in vars(module)


class FusedBackend(Backend):
    def __init__(self, model: Model, layers: list[nn.Module]) -> None:
        super().__init__(model)
        self._layers = layers

    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Gradient]]:
        values = [batch.inputs.flatten(2)]
        matrices: list[Tensor] = []
        remaining = iter(weights)
        for layer in self._layers:
            if isinstance(layer, nn.Linear):
                matrices.append(next(remaining))
                output = torch.bmm(values[-1], matrices[-1].mT)
                values.append(
                    output if layer.bias is None else output.add_(next(remaining)[:, None])
                )
            else:
                values.append(_ACTIVATIONS[type(layer)][0](values[-1]))

        losses, error = self._output_error(values[-1], batch)
        gradients: list[Gradient] = []
        for layer in reversed(self._layers):
            output = values.pop()
            if not isinstance(layer, nn.Linear):
                error = error * _ACTIVATIONS[type(layer)][1](output)
                continue
            if layer.bias is not None:
                gradients.append(error.sum(dim=1))
            gradients.append(Product(error.mT, values[-1]))
            matrix = matrices.pop()
            if not matrices:
                break
            error = torch.bmm(error, matrix)
        return losses, gradients[::-1]

    def _output_error(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each client's loss, and its gradient with respect to the outputs."""
        shares = batch.shares(outputs.dtype)
        leaf = outputs.detach().requires_grad_()
        with torch.enable_grad():
            each = self.model.task.losses(leaf.flatten(0, 1), batch.targets.flatten(0, 1))
            losses = (each.view_as(shares) * shares).sum(dim=1)
            (error,) = torch.autograd.grad(losses.sum(), leaf)
        return losses.detach(), error
