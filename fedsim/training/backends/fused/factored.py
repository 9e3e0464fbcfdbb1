"""Clients' parameters that are computed only if someone reads them.

A strategy that sends `cohort.descend(z) - z` needs only the clients' weighted sum. After a deferred
window that is one matrix product, and `[clients, P]` need never be written.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedsim.training.backends.fused.deferral import Deferral

_SUBTRACTIONS = {Tensor.sub: False, Tensor.__sub__: False, torch.sub: False}
_SUBTRACTIONS |= {Tensor.sub_: True, Tensor.__isub__: True}
_PROPERTIES = (Tensor.shape, Tensor.dtype, Tensor.device)


class Factored(Tensor):
    """A tensor `[clients, P]`. Any operation other than subtracting the start makes it real."""

    _start: Tensor
    _first: Deferral
    _rest: list[Tensor]
    _is_change: bool
    _real: Tensor | None

    @staticmethod
    def of(
        start: Tensor, first: Deferral, rest: list[Tensor], is_change: bool = False
    ) -> "Factored":
        """`first` has the steps of the leading matrix, and `rest` the other weights themselves."""
        shape = len(first.inputs), len(start)
        made: Factored = Tensor._make_wrapper_subclass(
            Factored, shape, dtype=start.dtype, device=start.device
        )
        made._start, made._first, made._rest = start, first, rest
        made._is_change, made._real = is_change, None
        return made

    def real_tensor(self) -> Tensor:
        if self._real is None:
            changes = torch.bmm(self._first.errors.mT, self._first.inputs).flatten(1)
            size = changes.shape[1]
            rest = self._others()
            self._real = torch.cat(
                [changes, rest] if self._is_change else [changes.add_(self._start[:size]), rest],
                dim=1,
            )
        return self._real

    def weighted_sum(self, weights: Tensor) -> Tensor:
        if self._real is not None or not self._is_change:
            return weights @ self.real_tensor()
        errors = (self._first.errors * weights[:, None, None]).flatten(0, 1)
        first = errors.T @ self._first.inputs.flatten(0, 1)
        return torch.cat([first.flatten(), weights @ self._others()])

    def _others(self) -> Tensor:
        parts = [self._first.errors[:, 0, :0], *(weight.flatten(1) for weight in self._rest)]
        joined = torch.cat(parts, dim=1)
        return (
            joined.sub_(self._start[len(self._start) - joined.shape[1] :])
            if self._is_change
            else joined
        )

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(getattr(func, "__self__", None) is known for known in _PROPERTIES):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        if func in _SUBTRACTIONS and not kwargs and _is_own_start(*args):
            rows: Factored = args[0]
            if not _SUBTRACTIONS[func]:
                return Factored.of(rows._start, rows._first, rows._rest, is_change=True)
            rows._is_change = True
            return rows
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Factored, Factored.real_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_own_start(rows: object, other: object = None, *more: object) -> bool:
    if not isinstance(rows, Factored) or type(other) is not Tensor or more:
        return False
    untouched = rows._real is None and not rows._is_change and other.dtype == rows._start.dtype
    return untouched and not other.requires_grad and torch.equal(other, rows._start)
