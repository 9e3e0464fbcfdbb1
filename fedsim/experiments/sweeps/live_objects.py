"""Python objects in a sweep. Each gets a name, which stands for it among the settings."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from fedsim.core import user_code
from fedsim.core.errors import InputError
from fedsim.core.object_checksum import object_checksum
from fedsim.experiments.runs.request import LIVE_KEYS, checked_objects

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
        """Of those objects but the data, which every run has a checksum of."""
        used = (entry for entry in self._used(overrides) if entry in self._checksums)
        return {_ARGUMENTS[key]: self._checksums[key, name] for key, name in used}

    def require_used(self, runs: list[dict[str, Any]]) -> None:
        for key, _ in self._objects.keys() - {entry for run in runs for entry in self._used(run)}:
            raise InputError(
                f"{_ARGUMENTS[key]}=: no run would use it, since the sweep sets {key} for each. "
                f"To compare it with others, put the object itself among the values of {key}."
            )

    def _used(self, overrides: dict[str, Any]) -> list[tuple[str, str]]:
        return [(key, name) for key, name in self._objects if overrides.get(key) == name]

    @cached_property
    def _checksums(self) -> dict[tuple[str, str], str]:
        return {e: object_checksum(v) for e, v in self._objects.items() if e[0] != "data.name"}
