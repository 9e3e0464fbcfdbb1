"""What an object refers to, and the one walk over users' objects."""

import dis
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch

PLAIN = (str, bytes, int, float, complex, type(None), Path, range, torch.dtype, torch.device)
# Python may or may not share equal ones, and none of them can contain itself.
_WITHOUT_IDENTITY = (*PLAIN, tuple, frozenset, CodeType)
_GLOBAL_ACCESSES = ("LOAD_GLOBAL", "LOAD_NAME")


class Visit(NamedTuple):
    value: Any
    parts: Collection[Any]
    """What the walk goes on to from here."""
    repeats: int | None = None
    """For an object that was met before, its number in the order of first visits."""


def walk(
    roots: Iterable[object],
    parts_of: Callable[[Any], Collection[Any]],
    depth: float = math.inf,
) -> Iterator[Visit]:
    """Depth first, and the last part first, to at most `depth` references from a root."""
    waiting = [(root, depth) for root in roots]
    # It keeps the objects alive, or their ids would be reused.
    seen: dict[tuple[int, float], tuple[int, object]] = {}
    while waiting:
        value, levels_left = waiting.pop()
        key = id(value), levels_left  # a shorter way to an object leads further into it
        if key in seen:
            yield Visit(value, (), repeats=seen[key][0])
            continue
        if not (isinstance(value, _WITHOUT_IDENTITY) or is_array_of_numbers(value)):
            seen[key] = len(seen), value
        parts = parts_of(value) if levels_left else ()
        yield Visit(value, parts)
        waiting += [(part, levels_left - 1) for part in parts]


def contents(value: Any) -> Collection[Any]:
    """What an object holds: its items, what it binds to a function, or its attributes."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set):
        return value
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    attributes: dict[str, Any] = getattr(value, "__dict__", {})
    return attributes.values()


def is_array_of_numbers(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject


def closure_of(function: FunctionType) -> dict[int, Any]:
    """The values of its outer variables, by their place in the closure."""
    values = {}
    for place, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # a variable that has no value yet
            values[place] = cell.cell_contents
    return values


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The global variables that it reads. An attribute of the same name is none of them."""
    scope = function.__globals__
    return {name: scope[name] for name in _global_names(function.__code__) if name in scope}


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)


@lru_cache(4096)
def _global_names(code: CodeType) -> tuple[str, ...]:
    return tuple(
        instruction.argval
        for part in with_inner_code(code)
        for instruction in dis.get_instructions(part)
        if instruction.opname in _GLOBAL_ACCESSES
    )
