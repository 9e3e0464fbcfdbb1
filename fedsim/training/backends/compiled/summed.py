"""Clients' parameters that are written out only if someone reads them.

A strategy that sends `cohort.descend(z) - z` needs only the clients' weighted sum. The kernels add
that up while each client is still in the cache, and `[clients, P]` never passes through memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedsim.core.randomness import Integers

# Each subtraction, and whether it works in place.
_SUBTRACTIONS = {Tensor.sub: False, Tensor.__sub__: False, torch.sub: False}
_SUBTRACTIONS |= {Tensor.sub_: True, Tensor.__isub__: True}
_PROPERTIES = (Tensor.shape, Tensor.dtype, Tensor.device)


@dataclass(frozen=True)
class TrainedCohort:
    start: Tensor
    sizes: Integers
    change: Tensor
    """The sum over the clients of size * (parameters - start)."""
    parameters: Callable[[bool], Tensor]
    """Gives `[clients, P]`, if need be by training again. If told so, the caller may change it."""


class Summed(Tensor):
    """A tensor `[clients, P]`. Any operation other than subtracting the start makes it real."""

    _trained: TrainedCohort
    _is_change: bool
    _real: Tensor | None

    @staticmethod
    def of(trained: TrainedCohort, is_change: bool = False) -> "Summed":
        shape = len(trained.sizes), len(trained.start)
        made: Summed = Tensor._make_wrapper_subclass(Summed, shape, dtype=trained.start.dtype)
        made._trained, made._is_change, made._real = trained, is_change, None
        return made

    def real_tensor(self) -> Tensor:
        if self._real is None:
            rows = self._trained.parameters(not self._is_change)
            self._real = rows - self._trained.start if self._is_change else rows
        return self._real

    def known_sum(self, weights: Integers) -> Tensor | None:
        """The sum of the rows under these weights, if that is what the kernels added up."""
        is_known = self._real is None and self._is_change
        return (
            self._trained.change
            if is_known and np.array_equal(weights, self._trained.sizes)
            else None
        )

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(getattr(func, "__self__", None) is known for known in _PROPERTIES):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        if func in _SUBTRACTIONS and not kwargs and _is_own_start(*args):
            rows: Summed = args[0]
            if not _SUBTRACTIONS[func]:
                return Summed.of(rows._trained, is_change=True)
            rows._is_change = True
            return rows
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Summed, Summed.real_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_own_start(rows: object, other: object = None, *more: object) -> bool:
    if not isinstance(rows, Summed) or type(other) is not Tensor or more:
        return False
    start = rows._trained.start
    is_untouched = rows._real is None and not rows._is_change and other.dtype == start.dtype
    return is_untouched and not other.requires_grad and torch.equal(other, start)
