"""Recognising a module that is a plain chain of layers, whatever its class or name."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fedsim.training.backends.fused import layers, spectral
from fedsim.training.backends.fused.layers import Layer
from fedsim.training.model import Model
from fedsim.training.probing.traits import has_hooks

_aten = torch.ops.aten
_RELU = layers.Activation(
    torch.relu, lambda error, y: _aten.threshold_backward.default(error, y, 0)
)
_ACTIVATIONS = {
    nn.ReLU: _RELU,
    nn.Tanh: layers.Activation(torch.tanh, _aten.tanh_backward.default),
    nn.Sigmoid: layers.Activation(torch.sigmoid, _aten.sigmoid_backward.default),
}


def _flatten(start_dim: int = 0, end_dim: int = -1) -> nn.Module:
    return nn.Flatten(start_dim, end_dim)


def _view(*shape: Any) -> nn.Module:
    """x.view(x.size(0), -1) or x.view(-1, n). That n is a sample's size, the probes have shown."""
    rows, columns = shape[0] if len(shape) == 1 else shape
    if not isinstance(rows, fx.Node) and (rows != -1 or isinstance(columns, fx.Node)):
        raise ValueError(shape)
    return nn.Flatten()


# The layer that each function, or method of a tensor, stands for.
_FUNCTIONS: dict[object, Callable[..., nn.Module]] = {
    **dict.fromkeys((functional.relu, torch.relu, "relu"), nn.ReLU),
    **dict.fromkeys((torch.tanh, "tanh"), nn.Tanh),
    **dict.fromkeys((torch.sigmoid, "sigmoid"), nn.Sigmoid),
    **dict.fromkeys((torch.flatten, "flatten"), _flatten),
    **dict.fromkeys(("view", "reshape"), _view),
    functional.max_pool2d: nn.MaxPool2d,
}
_OPERATIONS = {"linear", "conv2d", "max_pool2d", "relu", "tanh", "sigmoid", "flatten", "view"}
_OPERATIONS |= {"reshape", "size", "shape"}
# Those of the built-in losses.
_OPERATIONS |= {"log_softmax", "gather", "__getitem__", "neg", "sub", "square", "mul", "mean"}


def chain_of(model: Model, examples: Tensor) -> list[Layer] | None:
    """The module as batched layers, if it is made of those alone and all are trainable.

    A trace shows that no input changes which layers run, but misses hooks, `no_grad` and custom
    backward passes. The calls of a real pass show those.
    """
    traits = model.traits
    if traits.side_effect or not traits.operations <= _OPERATIONS or not model.task.per_example:
        return None
    if traits.mixes_examples or not traits.same_in_both_modes or not examples.is_floating_point():
        return None
    if model.task.call.preprocess is not None or any(map(has_hooks, model.module.modules())):
        return None
    try:
        modules = list(_in_turn(model.module))
        used = [id(parameter) for module in modules for parameter in module.parameters()]
        trainable = [id(model.with_loss.tensor(name)) for name in model.layout.parameters.names]
        return _batched(modules, examples.clone()) if used == trainable else None
    except Exception:  # anything that cannot be traced is no chain
        return None


def _in_turn(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _in_turn(child)
    elif type(module).__module__.startswith("torch.nn."):
        yield module
    else:
        previous = None
        for node in fx.Tracer().trace(module).nodes:
            if node.op == "placeholder" and previous is None:
                previous = node
            elif node.target in ("size", getattr) or node.name.startswith("getitem"):
                continue  # a look at a shape; if it is more, the chain breaks at its next use
            elif node.args[:1] != (previous,):
                raise ValueError(f"{node} branches off")
            elif node.op == "call_module":
                previous = node
                yield module.get_submodule(str(node.target))
            elif node.op != "output":
                previous = node
                yield _FUNCTIONS[node.target](*node.args[1:], **node.kwargs)


@torch.no_grad()
def _batched(modules: list[nn.Module], values: Tensor) -> list[Layer] | None:
    chain: list[Layer] = []
    for module in modules:
        inputs, values, dimensions = values.shape, module(values), values.dim() - 1
        if type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
            chain += [layers.ImagesToRows()] if chain and dimensions == 3 else []
        elif type(module) is nn.Linear and dimensions == 1:
            chain += [layers.Dense(), *([layers.Bias()] if module.bias is not None else [])]
        elif type(module) is nn.Conv2d and dimensions == 3 and _is_plain(module):
            convolution = _convolution(module, inputs, values.shape)
            chain += [convolution, *([layers.Bias()] if module.bias is not None else [])]
        elif type(module) is nn.MaxPool2d and chain and dimensions == 3:
            sizes = module.kernel_size, module.stride, module.padding, module.dilation
            size, stride, padding, dilation = map(_pair, sizes)
            # A bias and a ReLU keep a window's order, so they can follow it, on fewer numbers.
            place = len(chain)
            while chain[place - 1] is _RELU or isinstance(chain[place - 1], layers.Bias):
                place -= 1
            chain.insert(place, layers.MaxPool((size, stride, padding, dilation, module.ceil_mode)))
        elif type(module) in _ACTIVATIONS and chain:
            chain.append(_ACTIVATIONS[type(module)])
        elif type(module) is not nn.Identity:
            return None
    return chain if values.dim() == 2 else None


def _convolution(layer: nn.Conv2d, inputs: torch.Size, outputs: torch.Size) -> Layer:
    stride, padding, filters = _pair(layer.stride), _pair(layer.padding), layer.weight.shape
    image = inputs[2] + 2 * padding[0], inputs[3] + 2 * padding[1]
    if stride == (1, 1) and spectral.is_worthwhile(filters, image):
        return spectral.SpectralConvolution(padding)
    return layers.Convolution(stride, padding, filters.numel() * outputs[2:].numel())


def _is_plain(layer: nn.Conv2d) -> bool:
    simple = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return simple and not isinstance(layer.padding, str)


def _pair(value: Any) -> layers.Pair:
    first, second = (value, value) if isinstance(value, int) else value
    return first, second
