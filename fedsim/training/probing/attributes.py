"""What a module holds beside its parameters and buffers, in a form that can be compared."""

import pickle
import zlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.core.references import Visit, contents, walk
from fedsim.training.copying import gradient_hooks

_REGISTERED = ("_modules", "_buffers", "training", "_followers")
_DEEPEST = 4


def attributes(module: nn.Module) -> dict[str, object]:
    """A fingerprint for each plain attribute of the module and its parts, by its path."""
    return {
        f"{path}.{name}": [_fingerprint(visit) for visit in walk([value], _parts, _DEEPEST)]
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in _REGISTERED
    }


def changed(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [path for path in before | after if before.get(path) != after.get(path)]


def _parts(value: Any) -> Collection[Any]:
    return contents(value) if _is_told_by_contents(value) else ()


def _is_told_by_contents(value: Any) -> bool:
    if isinstance(value, Tensor | nn.Module | type):
        return False
    kind: Any = type(value)
    has_plain_state = kind.__getstate__ is object.__getstate__ and hasattr(value, "__dict__")
    return has_plain_state or isinstance(value, dict | list | tuple)


def _fingerprint(visit: Visit) -> object:
    """Of one object, without its parts."""
    value = visit.value
    if visit.repeats is not None:
        return "again", visit.repeats
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, nn.Parameter):
        return id(value), value.requires_grad, [len(kind or ()) for kind in gradient_hooks(value)]
    if isinstance(value, nn.Module | type) or _is_told_by_contents(value):
        return len(visit.parts)
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor):
        flat = value.detach().cpu().to_dense().flatten().contiguous()
        return value.shape, zlib.crc32(flat.view(torch.uint8).numpy().data) if len(flat) else 0
    try:
        return zlib.crc32(pickle.dumps(value))  # such as an array or a random generator
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
        return None
