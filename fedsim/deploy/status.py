"""What a running server says of itself, in status.json."""

import time
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Awaited:
    by: str
    """Such as "Round 3"."""
    devices: list[str]
    since: float


@dataclass(frozen=True)
class Status:
    time: float
    online: dict[str, bool]
    heard: dict[str, float | None] = field(default_factory=dict)
    run: str | None = None
    awaited: Awaited | None = None
    know_of_rotation: list[str] = field(default_factory=list)
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What each device says of itself."""


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def last_heard(moment: float | None) -> str:
    if moment is None:
        return "not heard since the server began"
    return f"heard {duration(time.time() - moment)} ago"
