"""A device as a SuperNode: it takes the server's messages and uploads its replies, over any link.

Every request may be repeated. The server hands a message out again until its reply is whole, and
the device answers a message that it knows with the reply that it stored.
"""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

import httpx
from flwr.app import Message

from fedsim.deploy.heartbeat import Heartbeat
from fedsim.runtimes.flower_internals.fleet import LONGEST_WAIT, REQUEST_SECONDS, Fleet
from fedsim.runtimes.flower_internals.objects import Download, MessageGoneError, Upload
from fedsim.runtimes.superlink.polling import Patience
from fedsim.runtimes.superlink.presence import NodeReport

logger = logging.getLogger(__name__)

# A connection that died in silence shows only when the wait is over, so a run has short waits.
_WAIT_IN_A_RUN, _RUN_SECONDS = 10, 300
_LONGEST_PAUSE = 2
_QUIET_SECONDS = 20  # a shorter outage is not worth a line in the log
_FIRST_RATE, _LEAST_RATE = 2**15, 2**10  # bytes a second, which an upload's time limit allows for

_Answer = TypeVar("_Answer")


class Worker(Protocol):
    def handle(self, message: Message) -> Message: ...

    def report(self) -> NodeReport: ...

    def seconds_left(self) -> float:
        """For which it takes messages; negative while it rests."""


class Connection:
    """It lasts over the device's sessions with the server."""

    def __init__(self, worker: Worker, heartbeat: Heartbeat) -> None:
        self._worker, self._heartbeat = worker, heartbeat
        self._pieces: dict[str, bytes] = {}
        """Those of the last large message, which the next may share or complete."""
        self._rate, self._last_message = float(_FIRST_RATE), -math.inf
        self._told: NodeReport | None = None

    def serve(self, fleet: Fleet, node: int) -> None:
        """A session. It ends with any of httpx's errors, or when the authorities have changed."""
        self._told, authorities = None, self._heartbeat.authorities
        while True:
            self._heartbeat.note_progress()
            self._tell(fleet, node, self._worker.report())
            if self._heartbeat.authorities != authorities:
                return
            if (seconds_left := self._worker.seconds_left()) < 0:
                time.sleep(min(-seconds_left, LONGEST_WAIT))
                self._told = None
                continue
            is_in_a_run = time.monotonic() - self._last_message < _RUN_SECONDS
            wait = min(_WAIT_IN_A_RUN if is_in_a_run else LONGEST_WAIT, math.ceil(seconds_left))
            offered = fleet.next_message(node, self._pieces, wait)
            self._heartbeat.note_answer()
            if offered is not None:
                with self._heartbeat.beating(node, self._report_at_work()):
                    self._answer(fleet, node, *offered)
                self._last_message = time.monotonic()

    def _report_at_work(self) -> NodeReport:
        """Work that began within the owner's hours is finished."""
        return self._worker.report().model_copy(update={"resting_until": ""})

    def _tell(self, fleet: Fleet, node: int, report: NodeReport) -> None:
        if report != self._told:
            self._repeat(self._heartbeat.report, fleet, node, report)
            self._told = report

    def _answer(self, fleet: Fleet, node: int, run: int, download: Download) -> None:
        if download.is_in_pieces:
            self._pieces = download.contents
        try:
            download.advance(partial(self._repeat, fleet.pull_object, node, run))
        except MessageGoneError:  # the server has sent another in its place
            return
        reply = Upload(self._worker.handle(download.message()))
        # First, so that the server has it when the round ends.
        self._tell(fleet, node, self._report_at_work())
        announce = partial(fleet.announce, node, reply)
        session, missing = self._repeat(self._push, announce, reply.header_bytes)
        for id in missing:
            content = reply.content(id)
            push = partial(fleet.push_object, node, run, session, id, content)
            self._repeat(self._push, push, len(content))

    def _push(self, request: Callable[[float], _Answer], size: int) -> _Answer:
        """Buffers hide an upload's progress, so one that times out on a live link gets longer."""
        seconds, started = REQUEST_SECONDS + size / self._rate, time.monotonic()
        try:
            answer = request(seconds)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            if self._heartbeat.silent_seconds < seconds:
                self._rate = max(self._rate / 2, _LEAST_RATE)
            raise
        if time.monotonic() - started < size / _FIRST_RATE:  # the link is fast again
            self._rate = float(_FIRST_RATE)
        return answer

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
