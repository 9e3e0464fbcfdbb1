"""A device as a SuperNode: it takes the server's messages and uploads its replies, over any link.

Every request may be repeated, and is, until the SuperLink answers. Only handing out a message
cannot be: if that answer is lost, so is the message. A node therefore begins a new session
whenever it may have lost one, and now and then while it has none. At a new session the server
sends again whatever it still awaits.
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import httpx
from flwr.app import Message

from fedsim.deploy.heartbeat import Heartbeat
from fedsim.runtimes.flower_internals.fleet import REQUEST_SECONDS, Fleet
from fedsim.runtimes.flower_internals.objects import Download, MessageGoneError, Upload
from fedsim.runtimes.superlink.polling import Patience

logger = logging.getLogger(__name__)

_IDLE_SESSION_SECONDS = 10
_LONGEST_PAUSE = 2
_QUIET_SECONDS = 20  # a shorter outage is not worth a line in the log
_FIRST_RATE, _LEAST_RATE = 2**15, 2**10  # bytes a second, which an upload's time limit allows for

_Answer = TypeVar("_Answer")


class Connection:
    """A session with a SuperLink. Any of httpx's errors that it lets through ends the session."""

    def __init__(self, fleet: Fleet, heartbeat: Heartbeat, known: dict[str, bytes]) -> None:
        """`known` keeps the last message's pieces, which the next may share or complete."""
        self._fleet, self._heartbeat, self._known = fleet, heartbeat, known
        self.node = fleet.activate()
        self._rate = float(_FIRST_RATE)

    def serve(self, handle: Callable[[Message], Message], renews: bool) -> None:
        idle_since, patience = time.monotonic(), Patience(1)
        while not self._heartbeat.has_new_authorities:
            self._heartbeat.note_progress()
            if (offered := self._fleet.next_message(self.node, self._known)) is not None:
                self._answer(*offered, handle)
                idle_since, patience = time.monotonic(), Patience(1)
            elif renews and time.monotonic() - idle_since > _IDLE_SESSION_SECONDS:
                self.node, idle_since = self._fleet.activate(), time.monotonic()
            else:
                time.sleep(patience.next_wait())

    def _answer(self, run: int, download: Download, handle: Callable[[Message], Message]) -> None:
        pull, patience = partial(self._fleet.pull_object, self.node, run), Patience(1)
        try:
            while (message := download.advance(partial(self._repeat, pull))) is None:
                time.sleep(patience.next_wait())
        except MessageGoneError:  # the server has sent another in its place
            return
        finally:
            kept = dict(download.contents)
            self._known.clear()
            self._known.update(kept)
        reply = Upload(handle(message))
        session, missing = self._fleet.announce(self.node, reply)
        for id in missing:
            self._repeat(self._push, run, session, id, reply.content(id))

    def _push(self, run: int, session: str, id: str, content: bytes) -> None:
        """Buffers hide an upload's progress, so one that times out on a live link gets longer."""
        seconds = REQUEST_SECONDS + len(content) / self._rate
        try:
            self._fleet.push_object(self.node, run, session, id, content, seconds)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            if self._heartbeat.silent_seconds < seconds:
                self._rate = max(self._rate / 2, _LEAST_RATE)
            raise

    def _repeat(self, request: Callable[..., _Answer], *arguments: object) -> _Answer:
        since, patience, is_said = time.monotonic(), Patience(_LONGEST_PAUSE), False
        while True:
            self._heartbeat.note_progress()
            try:
                return request(*arguments)
            except httpx.TransportError as error:
                if "certificate" in str(error):
                    raise
                if not is_said and time.monotonic() - since > _QUIET_SECONDS:
                    logger.warning("A transfer is cut off (%s). Trying again.", error)
                    is_said = True
            time.sleep(patience.next_wait())
