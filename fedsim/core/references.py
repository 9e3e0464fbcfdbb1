"""What a function reads from outside itself."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

_GLOBAL_ACCESSES = ("LOAD_GLOBAL", "LOAD_NAME")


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
