"""Recognising a module that is a plain chain of PyTorch's layers, whatever its class or name."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fedsim.core.randomness import seeded
from fedsim.training.model import Model
from fedsim.training.module_with_loss import ModuleWithLoss
from fedsim.training.probing.operations import Operations
from fedsim.training.probing.traits import has_hooks

DROPOUT = nn.Dropout, nn.Dropout2d


class Link(NamedTuple):
    """A layer, with the shapes of one sample before and after it."""

    layer: nn.Module
    before: tuple[int, ...]
    after: tuple[int, ...]
    names: dict[str, str]
    """The model's names for the layer's parameters."""


def _flatten(start_dim: int = 0, end_dim: int = -1) -> nn.Module:
    return nn.Flatten(start_dim, end_dim)


def _view(*shape: Any) -> nn.Module:
    """x.view(x.size(0), -1) or x.view(-1, n). That n is a sample's size, the probes have shown."""
    rows, columns = shape[0] if len(shape) == 1 else shape
    if not isinstance(rows, fx.Node) and (rows != -1 or isinstance(columns, fx.Node)):
        raise ValueError(shape)
    return nn.Flatten()


def _dropout(kind: Callable[[float], nn.Module], p: float, training: bool, inplace: bool) -> Any:
    return kind(p).train(training)


def _max_pool(kernel_size: Any, stride: Any = None, **options: Any) -> nn.Module:
    return nn.MaxPool2d(kernel_size, stride, **options)


def _log_softmax(dim: int, _stacklevel: int = 0, dtype: None = None) -> nn.Module:
    if dtype is not None:
        raise ValueError(dtype)
    return nn.LogSoftmax(dim)


_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "hardtanh": nn.Hardtanh,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "log_softmax": _log_softmax,
    "flatten": _flatten,
    "view": _view,
    "reshape": _view,
    "max_pool2d": _max_pool,
    "avg_pool2d": nn.AvgPool2d,
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
    "dropout": partial(_dropout, nn.Dropout),
    "dropout2d": partial(_dropout, nn.Dropout2d),
}
# The layer that each function, or method of a tensor, stands for.
_FUNCTIONS: dict[object, Callable[..., nn.Module]] = {
    **{name: _LAYERS[name] for name in _LAYERS if hasattr(Tensor, name)},
    **{
        getattr(torch, name): _LAYERS[name]
        for name in _LAYERS
        if hasattr(Tensor, name) and hasattr(torch, name)
    },
    **{getattr(functional, name): _LAYERS[name] for name in _LAYERS if hasattr(functional, name)},
}
_OPERATIONS = {*_LAYERS, "linear", "conv2d", "size", "shape"}
# Those of the built-in losses.
_OPERATIONS |= {"gather", "__getitem__", "neg", "sub", "square", "mul", "mean"}
# In evaluation mode, at least. The trial compares dropout's masks.
_KEEP_VALUES = {"identity", "flatten", "view", "reshape", "size", "shape", "nograd"}
_KEEP_VALUES |= {"dropout", "dropout2d"}


def chain_of(model: Model, examples: Tensor) -> list[Link] | None:
    """The layers that a training pass applies in turn, if that is all that it does.

    Evaluation must apply the same, less dropout. A trace shows that no input changes which layers
    run, but misses hooks, `no_grad` and custom backward passes. Real passes must make its calls.
    """
    traits, task = model.traits, model.task
    if traits.side_effect or traits.mixes_examples or not traits.operations <= _OPERATIONS:
        return None
    if not (traits.is_thread_safe and task.per_example and examples.is_floating_point()):
        return None
    if task.call.preprocess is not None or any(map(has_hooks, model.module.modules())):
        return None
    copied = model.copy_to(model.device).with_loss
    try:
        evaluated = [(layer, layer.training) for layer in _in_turn(copied.train(False).module)]
        layers = list(_in_turn(copied.train().module))
        links = list(_linked(layers, copied.module, examples.clone()))
        modes = product((True, False), repeat=2)
        if any(_real_calls(copied, examples, *mode) != _calls_of(layers) for mode in modes):
            return None
    except Exception:  # anything that cannot be traced is no chain
        return None
    if any(isinstance(layer, DROPOUT) and drops for layer, drops in evaluated):
        return None
    if _lasting([layer for layer, _ in evaluated], copied) != _lasting(layers, copied):
        return None
    used = [name for link in links for name in link.names.values()]
    is_exact = len(set(used)) == len(used) and set(model.layout.parameters.names) <= set(used)
    return links if is_exact and len(links[-1].after) == 1 else None


def _real_calls(owner: ModuleWithLoss, examples: Tensor, training: bool, grad: bool) -> list[str]:
    """A trace runs on stand-ins for tensors, which a module may treat differently."""
    module, inputs = owner.train(training).module, examples.clone()
    with seeded(0, "probe"), torch.set_grad_enabled(grad), Operations() as operations:
        module(inputs)
    return _computing(operations.names)


def _calls_of(layers: list[nn.Module]) -> list[str]:
    return _computing([type(layer).__name__ for layer in layers])


def _computing(names: list[str]) -> list[str]:
    """The names, of layers or of functions, in one spelling and less those that keep the values."""
    plain = (name.lower().replace("_", "").replace("relu6", "hardtanh") for name in names)
    return [name for name in plain if name not in _KEEP_VALUES]


def _lasting(layers: list[nn.Module], owner: nn.Module) -> list[object]:
    """What tells apart the layers other than dropout. A function's layer is made anew each time."""
    own = set(owner.modules())
    kept = [layer for layer in layers if not isinstance(layer, DROPOUT)]
    return [layer if layer in own else (type(layer), vars(layer)) for layer in kept]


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
def _linked(layers: list[nn.Module], module: nn.Module, values: Tensor) -> Iterator[Link]:
    """Layers that do nothing are left out."""
    names = {id(value): name for name, value in module.named_parameters()}
    for layer in layers:
        before = tuple(values.shape[1:])
        if type(layer) not in DROPOUT:
            values, samples = layer(values), len(values)
            if len(values) != samples:
                raise ValueError(f"{layer} changes the number of samples")
        is_idle = isinstance(layer, DROPOUT) and not (layer.training and layer.p)
        if type(layer) is not nn.Identity and not is_idle:
            own = {name: names[id(value)] for name, value in layer.named_parameters()}
            yield Link(layer, before, tuple(values.shape[1:]), own)


def pair(value: Any) -> tuple[int, int]:
    """An option of a layer on images, for each of their axes."""
    first, second = (value, value) if isinstance(value, int) else value
    return first, second
