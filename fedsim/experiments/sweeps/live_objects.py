"""Python objects in a sweep. Each gets a name, which stands for it among the settings."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from torch import nn

from fedsim.core import user_code
from fedsim.core.errors import InputError
from fedsim.core.object_checksum import object_checksum
from fedsim.experiments.runs.fingerprints import LIVE_KEYS, object_checksums
from fedsim.experiments.runs.request import checked_objects

_ARGUMENTS = {key: argument for argument, key in LIVE_KEYS.items()}


@dataclass
class LiveObjects:
    _objects: dict[tuple[str, str], Any] = field(default_factory=dict)
    """By key and name."""

    def __bool__(self) -> bool:
        return bool(self._objects)

    def named(self, key: str, value: Any) -> Any:
        """The name of `value` if it is an object that this key can take, and otherwise itself."""
        if key not in _ARGUMENTS or isinstance(value, str | None):
            return value
        checked_objects(**{_ARGUMENTS[key]: value})
        names = (user_code.live_name(value) + f"-{number}" * (number > 1) for number in count(1))
        return next(n for n in names if self._objects.setdefault((key, n), value) is value)

    def of(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """The objects that `overrides` name, by the arguments of `fedsim.run` that take them."""
        return {_ARGUMENTS[key]: self._objects[key, name] for key, name in self._used(overrides)}

    def checksums(self, overrides: dict[str, Any]) -> dict[str, str]:
        """Of the objects that `overrides` name, as they were when the sweep began."""
        return {k: v for entry in self._used(overrides) for k, v in self._checksums[entry].items()}

    def require_used(self, runs: list[dict[str, Any]]) -> None:
        for key, _ in self._objects.keys() - {entry for run in runs for entry in self._used(run)}:
            raise InputError(
                f"{_ARGUMENTS[key]}=: no run would use it, since the sweep sets {key} for each. "
                f"To compare it with others, put the object itself among the values of {key}."
            )

    def _used(self, overrides: dict[str, Any]) -> list[tuple[str, str]]:
        return [(key, name) for key, name in self._objects if overrides.get(key) == name]

    @cached_property
    def _checksums(self) -> dict[tuple[str, str], dict[str, str]]:
        return {
            (key, name): checksums_with_weights({_ARGUMENTS[key]: value})
            for (key, name), value in self._objects.items()
        }


def checksums_with_weights(live: dict[str, Any]) -> dict[str, str]:
    """A module's weights count in a sweep, since every new run starts from them."""
    modules = {argument: v for argument, v in live.items() if isinstance(v, nn.Module)}
    weights = {f"{argument} weights": object_checksum(v) for argument, v in modules.items()}
    return object_checksums(live) | weights
