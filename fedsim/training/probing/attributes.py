"""What a module holds beside its parameters and buffers, in a form that can be compared."""

import pickle
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.training.copying import gradient_hooks

_REGISTERED = ("_modules", "_buffers", "training", "_followers")
_DEEPEST = 4


def attributes(module: nn.Module) -> dict[str, object]:
    """A fingerprint for each plain attribute of the module and its parts, by its path."""
    return {
        f"{path}.{name}": _fingerprint(value, _DEEPEST)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in _REGISTERED
    }


def changed(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [path for path in before | after if before.get(path) != after.get(path)]


def _fingerprint(value: Any, depth: int) -> object:
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, nn.Parameter):
        return id(value), value.requires_grad, [len(kind or ()) for kind in gradient_hooks(value)]
    if isinstance(value, nn.Module) or not depth:
        return None
    if isinstance(value, Tensor):
        flat = value.detach().cpu().to_dense().flatten().contiguous()
        return value.shape, zlib.crc32(flat.view(torch.uint8).numpy().data) if len(flat) else 0
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [_fingerprint(item, depth - 1) for item in items]
    if isinstance(value, torch.Generator):
        return _fingerprint(value.get_state(), depth)
    kind: Any = type(value)
    if kind.__getstate__ is object.__getstate__ and hasattr(value, "__dict__"):
        return _fingerprint(vars(value), depth)
    try:
        return zlib.crc32(pickle.dumps(value))  # such as an array or a random generator
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
        return None
