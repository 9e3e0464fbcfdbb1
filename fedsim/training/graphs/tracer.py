"""Running real tensors through PyTorch, and noting each ATen operator as nodes.

PyTorch works out every view: a tensor is read by where it lies in its storage. An operator that
works in place is noted as a write to that place, which later reads then find.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fedsim.training.graphs.nodes import (
    NotCapturedError,
    assembled,
    constant,
    pointwise,
    reshaped,
)
from fedsim.training.graphs.rules import RULES, truth
from fedsim.training.graphs.views import View

# The captures of a run and their lowering take about 0.5 ms for each operator.
MOST_OPERATORS = 15_000
LARGEST_INTEGER = 2**24

_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size"}
_NEW = {f"{kind}_like" for kind in ("zeros", "ones", "full", "empty")}
_NEW |= {f"new_{kind}" for kind in ("zeros", "ones", "full", "empty", "empty_strided")}
_LOGICAL = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")}
_NOWHERE = np.zeros(1, np.uint8)


@dataclass
class _Storage:
    length: int
    writes: list[tuple[View, View]] = field(default_factory=list)
    """Each is a place, and the values that were put there."""
    is_constant: bool = False

    def read(self, place: View) -> View:
        for written, values in reversed(self.writes):
            if (found := place.translated(written, values)) is not None:
                return found
            if written is self.writes[0][0] or _overlap(place, written):
                break
        return place._replace(base=assembled((self.length,), self.writes).base)


def _overlap(*places: View) -> bool:
    """NumPy decides it from the addresses alone."""
    shifted = (as_strided(_NOWHERE, (p.offset + 1,), (1,))[p.offset :] for p in places)
    arrays = [as_strided(a, p.shape, p.strides) for a, p in zip(shifted, places, strict=True)]
    return bool(np.shares_memory(arrays[0], arrays[1]))


def _place(tensor: Tensor) -> View:
    return View.of(None, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


class Tracer(TorchDispatchMode):
    """What depends on no `given` tensor is a constant, and is computed now."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype, self._operators = dtype, 0
        self._storages: dict[StorageWeakRef, _Storage] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes seconds

    def given(self, tensor: Tensor, values: View) -> None:
        """`tensor` is new, and stands for these values."""
        length = tensor.untyped_storage().nbytes() // tensor.itemsize
        self._storages[self._key(tensor)] = _Storage(length, [(_place(tensor), values)])

    def read(self, tensor: Tensor) -> View:
        return self._storage(tensor).read(_place(tensor)) if tensor.numel() else _place(tensor)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func._opname
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotCapturedError("it draws random numbers")
        tensors = _tensors([args, *kwargs.values()])
        if name in _NEW or all(map(self._is_constant, tensors)):
            return self._computed_now(func, args, kwargs, tensors)
        if name == "_nested_tensor_from_mask_left_aligned" and args[0].requires_grad:
            return False  # TransformerEncoder asks, but nests nothing that needs a gradient
        if name not in RULES and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or name in _UNMARKED_VIEWS or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if (operators := self._operators + 1) > MOST_OPERATORS:
            raise NotCapturedError(f"a step has more than {MOST_OPERATORS:,} operations")
        self._operators = operators
        if name == "copy_":
            values = self._converted(self.read(args[1]), args[1].dtype, args[0].dtype)
            self._write(args[0], values.expand(tuple(args[0].shape)))
            return func(*args, **kwargs)
        if name in _LOGICAL and all(tensor.dtype == torch.bool for tensor in tensors):
            name = _LOGICAL[name]
        if name in RULES and "out" not in kwargs:
            return self._by_rule(name, func, args, kwargs)
        with self:
            return self._taken_apart(func, args, kwargs)

    def _computed_now(self, func: OpOverload, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        for tensor in tensors if func._schema.is_mutable else ():
            self._storages.pop(self._key(tensor), None)
        result = func(*args, **kwargs)
        return result.zero_() if "empty" in func._opname else result

    def _taken_apart(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        name = func._opname
        if name == "zero_":
            return args[0].copy_(torch.zeros_like(args[0]))
        if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
        if func not in decomposition_table or "out" in kwargs:
            raise NotCapturedError(f"there is no kernel for '{name}'")
        return decomposition_table[func](*args, **kwargs)

    def _by_rule(self, name: str, func: OpOverload, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if name.startswith("index") and any(t.dtype == torch.bool for t in _tensors(args[1])):
            raise NotCapturedError("it selects by a mask, so its shapes depend on the data")
        named = {key: self._viewed(value) for key, value in kwargs.items()}
        found = RULES[name](*map(self._viewed, args), **named)
        pairs = [(result, found)] if isinstance(result, Tensor) else zip(result, found, strict=True)
        for tensor, values in pairs:
            if tensor is not None:
                if name in ("_to_copy", "convert_element_type", "add"):
                    values = self._converted(
                        values, args[0].dtype if name != "add" else torch.int64, tensor.dtype
                    )
                self._require_precision(tensor.dtype)
                self.given(tensor, reshaped(values, tensor.shape))
        return result

    def _converted(self, values: View, before: torch.dtype, after: torch.dtype) -> View:
        self._require_precision(after)
        if after == torch.bool and before != torch.bool:
            return truth(values)
        is_rounded = before.is_floating_point and not after.is_floating_point
        return pointwise("trunc", values) if is_rounded else values

    def _require_precision(self, dtype: torch.dtype) -> None:
        if dtype not in (self.dtype, torch.bool, torch.int64, torch.int32):
            raise NotCapturedError(f"it computes in {dtype} beside {self.dtype}")

    def _viewed(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._viewed(each) for each in value]
        return self.read(value) if isinstance(value, Tensor) else value

    def _write(self, tensor: Tensor, values: View) -> None:
        storage, place = self._storage(tensor), _place(tensor)
        storage.is_constant = False
        earlier = [] if place.size == storage.length else storage.writes
        storage.writes = [write for write in earlier if write[0] != place] + [(place, values)]

    def _is_constant(self, tensor: Tensor) -> bool:
        storage = self._storages.get(self._key(tensor))
        return storage is None or storage.is_constant

    def _storage(self, tensor: Tensor) -> _Storage:
        if (key := self._key(tensor)) not in self._storages:
            length = tensor.untyped_storage().nbytes() // tensor.itemsize
            values = tensor.detach().as_strided((length,), (1,), 0)
            if values.is_complex() or not is_exact(values):
                raise NotCapturedError("it has complex numbers, or integers beyond 16 million")
            everywhere = View.whole(None, (length,))
            self._storages[key] = _Storage(length, [(everywhere, constant(values))], True)
        return self._storages[key]

    def _key(self, tensor: Tensor) -> StorageWeakRef:
        return StorageWeakRef(tensor.untyped_storage())


def is_exact(values: Tensor) -> bool:
    """Whether reals of float32 hold these numbers, and a counter's next ones."""
    if values.is_floating_point() or not values.numel():
        return True
    return max(abs(int(extreme)) for extreme in values.aminmax()) <= LARGEST_INTEGER // 2
