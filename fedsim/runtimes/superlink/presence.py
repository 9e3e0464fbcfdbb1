"""What a server knows of each node: whether it is there, and what it says of itself."""

import threading
import time
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat

_LONGEST_TICK = 3


class NodeReport(BaseModel):
    """Sent when a node joins, whenever it changes, and as the heartbeat of a node at work."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: str = Field(max_length=100)
    problem: str = Field("", max_length=1000)
    """Why it refused or failed at its last message."""
    resting_until: str = Field("", max_length=5)
    """The time of day, while it is outside its owner's hours."""
    has_new_data: bool = False
    epsilon: NonNegativeFloat | None = None
    max_epsilon: NonNegativeFloat | None = None
    authorities: str = Field("", max_length=64)
    """A digest of the certificate authorities that it trusts."""


class Presence(NamedTuple):
    node: int = 0
    online: bool = False
    """Whether it was heard lately, and takes messages."""
    heard: float | None = None
    """When, in seconds since 1970. None if not since the server began."""
    report: NodeReport | None = None

    @property
    def has_problem(self) -> bool:
        return bool(self.report and self.report.problem)


class AwakeClock:
    """Seconds in which this process ran. Nobody is late or silent because the server slept.

    It must be read about once a second, since it takes any longer gap for a pause.
    """

    def __init__(self) -> None:
        self._seconds, self._last_read, self._lock = 0.0, time.monotonic(), threading.Lock()

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._seconds += min(now - self._last_read, _LONGEST_TICK)
            self._last_read = now
            return self._seconds
