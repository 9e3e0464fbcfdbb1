"""A checksum of a Python object that covers the user's code in it, and lasts across sessions.

A pickle's would not do: it holds addresses and file names, and leaves out the code.
"""

import dis
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from fedsim.core import user_files
from fedsim.core.locations import is_users_file

_PLAIN = (str, bytes, int, float, complex, type(None), Path, range, torch.dtype, torch.device)


def object_checksum(value: object) -> str:
    digest, waiting = hashlib.sha256(), [value]
    seen: dict[int, object] = {}  # it keeps them alive, or their ids would be used again
    while waiting:
        if isinstance(item := waiting.pop(), _PLAIN):
            digest.update(repr(item).encode())
        elif isinstance(item, np.ndarray | np.generic) and item.dtype != object:
            digest.update(repr((item.dtype, item.shape)).encode() + item.tobytes())
        elif id(item) not in seen:
            seen[id(item)] = item
            waiting += _parts(item)
    return digest.hexdigest()[:16]


def _parts(item: Any) -> Iterator[object]:
    if isinstance(item, torch.Tensor):
        values = item.detach().to_dense().cpu().contiguous().reshape(-1)
        yield from (item.dtype, item.shape, item.requires_grad, values.view(torch.uint8).numpy())
    elif isinstance(item, Mapping):
        yield from (part for pair in item.items() for part in pair)
    elif isinstance(item, list | tuple):
        yield from item
    elif isinstance(item, set | frozenset):
        yield from sorted(map(repr, item))
    elif isinstance(item, ModuleType):
        yield item.__name__
        if is_users_file(file := Path(vars(item).get("__file__") or "")):
            yield user_files.checksum(file)
    elif isinstance(item, CodeType):
        yield from (item.co_code, item.co_names, item.co_consts)
    elif isinstance(item, FunctionType | type):
        yield item.__qualname__
        if _is_users(item):
            yield from _members(item) if isinstance(item, type) else _definition(item)
    elif isinstance(item, MethodType):
        yield from (item.__func__, item.__self__)
    elif isinstance(item, staticmethod | classmethod | property):
        yield item.fget if isinstance(item, property) else item.__func__
    elif isinstance(item, partial):
        yield from (item.func, item.args, item.keywords)
    elif inspect.isroutine(item):
        yield item.__name__
    else:
        yield from (type(item), getattr(item, "__dict__", None))


def _is_users(item: FunctionType | type) -> bool:
    """What has no file was typed into a notebook or a prompt."""
    file = getattr(inspect.getmodule(item), "__file__", None)
    return item.__module__ != "builtins" and (file is None or is_users_file(Path(file)))


def _members(cls: type) -> Iterator[object]:
    """Without what Python and pydantic keep in a class."""
    yield cls.__bases__
    for name, member in vars(cls).items():
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
            yield from (name, member)


def _definition(function: FunctionType) -> Iterator[object]:
    """Its code, and the values that it reads from outside."""
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    yield [cell.cell_contents for cell in function.__closure__ or ()]
    yield [function.__globals__.get(name) for name in _global_names(function.__code__)]


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)
