"""A checksum of a Python object that covers the user's code in it, and lasts across sessions.

An object is asked for its state as `copy.deepcopy` asks, so that slots and the state of compiled
types count too. A pickle's checksum would not do: it depends on which equal values happen to be
one object, and leaves out the code. Run folders store checksums, so the parts and their order
must stay as they are.
"""

import copyreg
import hashlib
import inspect
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from fedsim.core import user_files
from fedsim.core.locations import is_users_file
from fedsim.core.references import (
    PLAIN,
    closure_of,
    contents,
    globals_of,
    is_array_of_numbers,
    walk,
    with_inner_code,
)

_PICKLE_PROTOCOL = 4


def object_checksum(value: object, shapes_only: Iterable[Tensor] = ()) -> str:
    """The values of the tensors in `shapes_only` do not count."""
    digest = hashlib.sha256()
    valueless = {id(tensor): tensor for tensor in shapes_only}

    def add(kind: str, content: object) -> None:
        text = repr(content)
        digest.update(f"{kind} {len(text)} {text}".encode())

    def parts_of(item: Any) -> list[object]:
        return list(_form(item) if id(item) in valueless else _parts(item))

    for item, parts, repeats in walk([value], parts_of):
        if isinstance(item, PLAIN):
            add("plain", item)
        elif is_array_of_numbers(item):
            add("array", (item.dtype, item.shape))
            digest.update(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
        elif repeats is not None:
            add("again", repeats)
        else:
            add(type(item).__name__, len(parts))
    return digest.hexdigest()[:16]


def _parts(item: Any) -> Iterable[object]:
    """More than its `contents`: keys, code and hidden state decide how an object behaves too."""
    if isinstance(item, PLAIN) or is_array_of_numbers(item):
        return []
    if isinstance(item, Tensor):
        return [*_form(item), *_values(item)]
    if type(item) in (dict, MappingProxyType):
        return [part for pair in item.items() for part in pair]
    if type(item) in (list, tuple) or isinstance(item, partial):
        return contents(item)
    if isinstance(item, set | frozenset):
        return sorted(item, key=lambda v: repr(v if isinstance(v, (*PLAIN, tuple)) else type(v)))
    if isinstance(item, nn.Module):
        return [type(item), _attributes(item)]
    if isinstance(item, RemovableHandle):  # it holds only a hook's number
        return []
    if isinstance(item, ModuleType):
        file = _users_file(item)
        return [item.__name__, file and user_files.checksum(file)]
    if isinstance(item, CodeType):
        names = item.co_names, item.co_varnames[: item.co_argcount + item.co_kwonlyargcount]
        return [item.co_code, item.co_exceptiontable, names, item.co_consts]
    if isinstance(item, FunctionType):
        return _function(item)
    if isinstance(item, type):
        return _class(item)
    if isinstance(item, MethodType):
        return [item.__func__, *contents(item)]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget, item.fset]
    return _state(item)


def _form(tensor: Any) -> list[object]:
    shape = None if is_lazy(tensor) else tuple(tensor.shape)
    return [tensor.dtype, shape, tensor.requires_grad]


def _values(tensor: Tensor) -> list[object]:
    """One that was computed from parameters, as under `weight_norm`, has none of its own."""
    if is_lazy(tensor) or tensor.is_meta or not tensor.is_leaf:
        return []
    if tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().resolve_conj()
    flat = plain.cpu().reshape(-1).contiguous()
    return [flat.view(torch.uint8).numpy()] if len(flat) > 1 else flat.tolist()


def _attributes(module: nn.Module) -> dict[str, object]:
    """Without the mode, which fedsim sets, and the hooks' numbers, which a session counts up."""
    return {
        name: list(value.values()) if "_hooks" in name and isinstance(value, dict) else value
        for name, value in vars(module).items()
        if name != "training"
    }


def _state(item: Any) -> list[object]:
    try:
        with warnings.catch_warnings(action="ignore"):
            registered: Any = copyreg.dispatch_table.get(type(item))
            recipe = registered(item) if registered else item.__reduce_ex__(_PICKLE_PROTOCOL)
            if isinstance(recipe, str):  # the name of a global, such as a cached function
                return [recipe, getattr(item, "__wrapped__", None)]
            return [list(part) if isinstance(part, Iterator) else part for part in recipe]
    except Exception:  # it cannot be copied, like a lock or an open file
        return [type(item), getattr(item, "__dict__", None)]


def _class(cls: type) -> Iterator[object]:
    yield cls.__qualname__
    if not _is_users(cls):
        yield cls.__module__
        return
    yield cls.__bases__
    for name, member in vars(cls).items():
        # The others are what Python and pydantic keep in a class.
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
            yield from (name, member)


def _function(function: FunctionType) -> Iterator[object]:
    """A library's function counts by its name, and by what it was made from."""
    is_users = _is_users(function)
    yield function.__qualname__
    if is_users or "<locals>" in function.__qualname__:
        yield from (function.__defaults__, function.__kwdefaults__, closure_of(function))
    if not is_users:
        yield function.__module__
        return
    used = globals_of(function)
    yield from (function.__code__, used, vars(function))
    names = [name for code in with_inner_code(function.__code__) for name in code.co_names]
    for module in used.values():
        if isinstance(module, ModuleType) and _users_file(module):  # as in `config.WIDTH = 8`
            yield {name: vars(module)[name] for name in names if name in vars(module)}


def _is_users(item: FunctionType | type) -> bool:
    """What has no file was typed into a notebook or a prompt."""
    file = getattr(inspect.getmodule(item), "__file__", None)
    return item.__module__ != "builtins" and (file is None or is_users_file(Path(file).absolute()))


def _users_file(module: ModuleType) -> Path | None:
    file = Path(vars(module).get("__file__") or "")
    return file if is_users_file(file) else None
