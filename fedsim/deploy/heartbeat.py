"""A device's signs of life, to the server and to a health check. They stop if it is stuck."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Self

import httpx

from fedsim.deploy.authorities import ROUTE, Authorities
from fedsim.runtimes.flower_internals.fleet import Fleet
from fedsim.runtimes.superlink.device_bundle import DeviceBundle

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 5
STUCK_SECONDS = 300
_BUSY_CPU_SECONDS = 1


class Progress:
    """A process makes progress while it talks to the server or computes, however slowly."""

    def __init__(self) -> None:
        self._at, self._cpu = time.monotonic(), 0.0

    def note(self) -> None:
        self._at = time.monotonic()

    def is_stuck(self) -> bool:
        """To be asked from a thread that does little else, since its own work is left out."""
        if (cpu := time.process_time() - time.thread_time()) > self._cpu + _BUSY_CPU_SECONDS:
            self._at, self._cpu = time.monotonic(), cpu
        return time.monotonic() - self._at > STUCK_SECONDS


class Heartbeat:
    def __init__(self, bundle: DeviceBundle, connect: Callable[[], Fleet]) -> None:
        self._bundle, self._connect = bundle, connect
        self._is_simulated = bundle.settings().simulated  # its server has no proxy
        self._progress, self._ended = Progress(), threading.Event()
        self._heard = time.monotonic()
        self.node: int | None = None
        self.has_new_authorities = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._heard

    def note_progress(self) -> None:
        self._progress.note()

    def _beat(self) -> None:
        was_stuck = False
        while not self._ended.wait(_BEAT_SECONDS if self.node else 0.1):
            if (is_stuck := self._progress.is_stuck()) and not was_stuck:
                logger.warning("This device has computed nothing for %d s.", STUCK_SECONDS)
            if not (was_stuck := is_stuck) and (node := self.node):
                with (
                    suppress(httpx.HTTPError, OSError, ValueError),
                    closing(self._connect()) as fleet,
                ):
                    self._report(fleet, node)

    def _report(self, fleet: Fleet, node: int) -> None:
        if not self._is_simulated:
            # First, so that a device that was heard has the authorities of that time.
            self.has_new_authorities |= Authorities(self._bundle).update(fleet.get(ROUTE))
        fleet.heartbeat(node)
        self._heard = time.monotonic()
        (self._bundle.state / "alive").touch()
