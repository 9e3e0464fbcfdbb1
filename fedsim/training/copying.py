"""Deep copies of modules that behave as the original does.

`copy.deepcopy` shares functions, so a lambda or a hook that refers to the module would go on using
the original. It also fails on lazy buffers and on tensors that were computed from parameters.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer

from fedsim.core.references import closure_of, contents, globals_of, walk

_Module = TypeVar("_Module", bound=nn.Module)

_ATOMIC = (type(None), int, float, complex, str, bytes, type, ModuleType)
# A longer collection is data, which holds no layers and would be slow to search.
_LONGEST_SEARCHED = 10_000


def copy_module(
    module: _Module, shared: Iterable[Tensor] = (), outside: Iterable[object] = ()
) -> tuple[_Module, dict[int, Any]]:
    """A copy in which every reference to a part of `module` leads to that part's copy.

    With it comes each object's copy, by the original's id.

    The `shared` parameters keep their memory. Like functions, the objects in `outside` are copied
    only if they refer to the module.
    """
    owned, foreign = _owned_objects(module, {id(value) for value in outside})
    bound = _referring_to(owned, foreign)
    beside = [*foreign, *(other for value in bound.values() for other in _references(value))]
    memo: dict[int, Any] = {id(v): v for v in beside if id(v) not in bound and id(v) not in owned}
    memo |= {id(value): nn.Parameter(value.data, value.requires_grad) for value in shared}
    for key, value in owned.items():
        if isinstance(value, UninitializedBuffer):
            kind: Any = type(value)
            memo[key] = kind(value.requires_grad, value.device, value.dtype)
        elif isinstance(value, Tensor) and not value.is_leaf:
            memo[key] = value.detach().clone()
    rebound = owned.keys() | bound.keys()
    functions = [value for value in bound.values() if isinstance(value, FunctionType)]
    memo |= {id(function): _unfilled_copy(function, rebound) for function in functions}
    result = copy.deepcopy(module, memo)
    for function in functions:
        _fill(function, rebound, memo)
    for parameter in result.parameters():
        if not parameter.is_leaf:  # TorchScript's copies would pass gradients on to the originals
            parameter.detach_().requires_grad_()
    return result, memo


def reachable(root: object, stop: Collection[int] = ()) -> list[Any]:
    """`root` and all that it refers to, also through functions, up to the ids in `stop`."""
    visits = walk([root], lambda value: () if id(value) in stop else _references(value))
    return list({id(value): value for value, _, _ in visits if id(value) not in stop}.values())


def methods_naming(objects: Iterable[object], target: object) -> Iterator[FunctionType]:
    """The methods of these objects that use `target` as a global, which no copy can redirect."""
    for kind in {base for value in objects for base in type(value).__mro__}:
        for method in vars(kind).values():
            if isinstance(method, FunctionType) and not str(method.__module__).startswith("torch."):
                used = [*_globals(method).values(), *closure_of(method).values()]
                yield from [method] if any(v is target for v in used) else []


def _owned_objects(root: object, outside: set[int]) -> tuple[dict[int, Any], list[Any]]:
    """All that a deep copy duplicates, by id, and the functions and outside objects among it."""

    def is_foreign(value: object) -> bool:
        return isinstance(value, FunctionType) or id(value) in outside

    visits = walk([root], lambda value: () if is_foreign(value) else _references(value))
    objects = {id(value): value for value, _, _ in visits}
    owned = {key: value for key, value in objects.items() if not is_foreign(value)}
    return owned, list(filter(is_foreign, objects.values()))


def _referring_to(owned: dict[int, Any], roots: list[Any]) -> dict[int, Any]:
    """The objects that lie on a path from one of `roots` to an owned object, by id."""
    referrers = defaultdict(list)
    visits = walk(roots, lambda value: () if id(value) in owned else _references(value))
    for value, parts, _ in visits:
        for part in parts:
            referrers[id(part)].append(value)
    nearest = [value for key in referrers.keys() & owned.keys() for value in referrers[key]]
    return {id(value): value for value, _, _ in walk(nearest, lambda value: referrers[id(value)])}


def _references(value: Any) -> list[Any]:
    """Those that may lead to a part of a module."""
    found = contents(value)
    if isinstance(value, FunctionType):
        found = [*closure_of(value).values(), *_globals(value).values()]
        found += [value.__defaults__, value.__kwdefaults__]
    elif isinstance(value, Tensor):
        found = [*found, *gradient_hooks(value)]
    elif isinstance(value, dict | list | tuple | set) and len(found) > _LONGEST_SEARCHED:
        found = []
    return [other for other in found if not _is_atomic(other)]


def _is_atomic(value: object) -> bool:
    """Python shares equal constants, so that a function and a module may hold one by chance."""
    return isinstance(value, _ATOMIC) or (type(value) is tuple and all(map(_is_atomic, value)))


def gradient_hooks(value: Tensor) -> list[dict[int, Any] | None]:
    """Those of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    return [value._backward_hooks, value._post_accumulate_grad_hooks]


def _globals(function: FunctionType) -> dict[str, Any]:
    """Those that it uses, but not the functions of other modules, which lead through libraries."""
    return {
        name: value
        for name, value in globals_of(function).items()
        if not isinstance(value, FunctionType) or value.__module__ == function.__module__
    }


class _Globals(dict[str, Any]):
    """A function's globals with some replaced. The others stay live: the user may set them."""

    def __init__(self, others: dict[str, Any]) -> None:
        super().__init__({name: others[name] for name in ("__builtins__",) if name in others})
        self._others = others

    def __missing__(self, name: str) -> Any:
        return self._others[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._others


def _unfilled_copy(function: FunctionType, rebound: set[int]) -> FunctionType:
    """It must exist before the module's copy, which holds it, and is filled after it."""
    cells = list(function.__closure__ or ())
    for place, value in closure_of(function).items():
        cells[place] = CellType() if id(value) in rebound else cells[place]
    scope = function.__globals__
    if any(id(value) in rebound for value in _globals(function).values()):
        scope = _Globals(scope)
    made = FunctionType(function.__code__, scope, function.__name__, None, tuple(cells))
    made.__module__, made.__qualname__ = function.__module__, function.__qualname__
    vars(made).update(vars(function))
    return made


def _fill(function: FunctionType, rebound: set[int], memo: dict[int, Any]) -> None:
    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if id(value) in rebound else value

    made = memo[id(function)]
    for place, value in closure_of(function).items():
        made.__closure__[place].cell_contents = copied(value)
    for name, value in _globals(function).items():
        if id(value) in rebound:
            made.__globals__[name] = copied(value)
    made.__defaults__ = copied(function.__defaults__)
    made.__kwdefaults__ = copied(function.__kwdefaults__)
