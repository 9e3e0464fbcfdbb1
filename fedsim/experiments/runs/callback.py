"""The caller's function for each round: what it asks to be given, and what it has raised."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedsim.core.errors import InputError

Callback = Callable[..., object]

_OFFERED = ("model", "folder", "settings")


@dataclass
class Watcher:
    """What its function raises is the caller's own signal, such as Optuna's `TrialPruned`."""

    function: Callback
    raised: Exception | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(
                f"callback= takes a function of a round's metrics, not {self.function!r}."
            )
        if unknown := [name for name in self._wanted if name not in _OFFERED]:
            raise InputError(
                f"callback=: fedsim has nothing for its argument '{unknown[0]}'. After the round's "
                "metrics it may take model, folder and settings, by those names."
            )

    @classmethod
    def of(cls, callback: "Callback | Watcher | None") -> "Watcher | None":
        return callback if callback is None or isinstance(callback, Watcher) else cls(callback)

    def tell(self, row: dict[str, Any], offers: Mapping[str, Callable[[], object]]) -> object:
        """An offer is taken up only if it is wanted, since the model is a new copy each time."""
        arguments = {name: offers[name]() for name in self._wanted}
        try:
            return self.function(row, **arguments)
        except Exception as error:
            self.raised = error
            raise

    @cached_property
    def _wanted(self) -> list[str]:
        """An argument with a default is the function's own, as in `lambda row, model=model: 0`."""
        try:
            further = list(inspect.signature(self.function).parameters.values())[1:]
        except ValueError:  # a built-in function may have no signature
            return []
        named = (p for p in further if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        return [p.name for p in named if p.default is p.empty]
