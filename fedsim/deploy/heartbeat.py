"""A device's signs of life, to the server and to a health check. They stop if it is stuck."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import httpx

from fedsim.deploy.authorities import Authorities
from fedsim.runtimes.flower_internals.fleet import Fleet, digest_of
from fedsim.runtimes.superlink.device_bundle import DeviceBundle
from fedsim.runtimes.superlink.presence import NodeReport

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 15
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
        self._progress, self._heard = Progress(), time.monotonic()
        self._was_stuck = False
        self.authorities = digest_of(Authorities(bundle).read())
        """A digest of those that the device trusts now."""

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._heard

    def note_progress(self) -> None:
        self._progress.note()

    def note_answer(self) -> None:
        self._heard = time.monotonic()
        (self._bundle.state / "alive").touch()

    def report(self, fleet: Fleet, node: int, report: NodeReport) -> None:
        """The answer may bring new certificate authorities."""
        listed = fleet.report(node, report.model_copy(update={"authorities": self.authorities}))
        self.note_answer()
        if listed:
            (authorities := Authorities(self._bundle)).update(listed)
            self.authorities = digest_of(authorities.read())

    @contextmanager
    def beating(self, node: int, report: NodeReport) -> Iterator[None]:
        """For while the device is at work. An idle one is heard as it asks for messages."""
        done = threading.Event()
        threading.Thread(target=self._beat, args=[node, report, done], daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _beat(self, node: int, report: NodeReport, done: threading.Event) -> None:
        while not done.wait(_BEAT_SECONDS):
            # One connection serves until it fails, since a new one costs several beats' traffic.
            with suppress(httpx.HTTPError, OSError, ValueError), closing(self._connect()) as fleet:
                while not self._is_stuck():
                    self.report(fleet, node, report)
                    if done.wait(_BEAT_SECONDS):
                        return

    def _is_stuck(self) -> bool:
        if (is_stuck := self._progress.is_stuck()) and not self._was_stuck:
            logger.warning("This device has computed nothing for %d s.", STUCK_SECONDS)
        self._was_stuck = is_stuck
        return is_stuck
