"""Letting the runs in one process share their data. Outside `reusing_data`, nothing is kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_kept: ContextVar[dict[str, tuple[object, object, Any]] | None] = ContextVar("kept", default=None)


@contextmanager
def reusing_data() -> Iterator[None]:
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def reused(
    slot: str, make: Callable[[], _Value], settings: object, source: object = None
) -> _Value:
    """What `make` last gave for this slot, if that was for equal `settings` and this very `source`.

    A slot holds one value, so memory stays that of one run. Nobody may change the value.
    """
    if (kept := _kept.get()) is None:
        return make()
    if slot not in kept or kept[slot][0] != settings or kept[slot][1] is not source:
        kept.pop(slot, None)
        kept[slot] = settings, source, make()
    value: _Value = kept[slot][2]
    return value
