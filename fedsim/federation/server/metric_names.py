"""Keeping a strategy's logs apart from the engine's metrics."""

import logging
from collections.abc import Collection
from typing import Any

from fedsim.federation.messages import STRATEGY_LOG

logger = logging.getLogger(__name__)


class MetricNames:
    """A log has its own name unless the engine may write that, and then `strategy_` before it."""

    def __init__(self, reserved: Collection[str]) -> None:
        """`reserved` has the names that the engine writes in only some of this run's rounds."""
        self._reserved = reserved
        self._renamed: set[str] = set()

    def resolve(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """From `metrics` whose logs are marked with `STRATEGY_LOG`, to those to write."""
        resolved = {self._name(key, metrics): value for key, value in metrics.items()}
        if columns := metrics.get("clients"):
            taken = metrics | columns
            resolved["clients"] = {self._name(key, taken): v for key, v in columns.items()}
        return resolved

    def _name(self, key: str, taken: Collection[str]) -> str:
        name = key.removeprefix(STRATEGY_LOG)
        if name == key or not (name in taken or name in self._reserved):
            return name
        if name not in self._renamed:
            self._renamed.add(name)
            logger.warning(
                "The engine has a metric '%s', so the strategy's log of that name is written as "
                "'strategy_%s'.",
                *(name, name),
            )
        return f"strategy_{name}"
