"""Exchanges with devices that may be slow, offline or restarted at any moment."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import httpx
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsim.core.errors import abridge
from fedsim.federation.flower.internals import CLIENT_APP_RAISED
from fedsim.federation.rounds import DropReason
from fedsim.runtimes.flower_internals.link import Presence
from fedsim.runtimes.flower_internals.polling import Patience

logger = logging.getLogger(__name__)

_MOST_SENDS = 3
_FIRST_NOTICE_SECONDS = 20


class Drop(NamedTuple):
    reason: DropReason
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class Exchange(Protocol):
    """One question to some devices, which are known by their client numbers."""

    def message_for(self, client: int) -> tuple[str, RecordDict]: ...

    def receive(self, client: int, content: RecordDict) -> DropReason | None:
        """Keep the reply, or say why it is of no use."""

    def has_enough(self) -> bool:
        """Whether the exchange can do without devices that are offline or busy."""


@dataclass(eq=False)
class _SentMessage:
    client: int
    session: str
    exchange: Exchange | None
    """None once that has gone on without it."""
    forgotten: threading.Event = field(default_factory=threading.Event)


class DeviceMessenger:
    """A device has one message at a time. It gets the next when it answers, or joins anew."""

    def __init__(
        self,
        grid: Grid,
        names: list[str],
        presence: Callable[[], dict[str, Presence]],
        enrol: Callable[[int, RecordDict], RecordDict],
    ) -> None:
        """`presence` lacks revoked devices, and may raise to end an exchange."""
        self._grid, self.names, self._presence, self._enrol = grid, names, presence, enrol
        self._awaited: dict[int, _SentMessage] = {}
        self._superseded: dict[int, _SentMessage] = {}
        self._enrolled: dict[int, str] = {}
        self._replies: queue.Queue[tuple[_SentMessage, Message | None]] = queue.Queue()

    def close(self) -> None:
        for sent in (*self._awaited.values(), *self._superseded.values()):
            sent.forgotten.set()

    def exchange(
        self,
        exchange: Exchange,
        clients: list[int],
        deadline: float | None,
        until_first: bool = False,
    ) -> dict[int, Drop]:
        """Why each client that gave no usable reply did not.

        With `until_first` it returns once any client's part has ended. The others are still
        awaited, and a later call with the same `exchange` takes their replies.
        """
        waiting, dropped, sends = set(clients), dict[int, Drop](), Counter[int]()
        started, notice = time.monotonic(), _FIRST_NOTICE_SECONDS
        patience = Patience(1)
        while True:
            present = self._presence()
            for client in sorted(waiting):
                if why := self._send(exchange, client, present.get(self.names[client]), sends):
                    dropped[client] = Drop(why)
            waiting -= dropped.keys()
            working = {
                c for c in waiting if c in self._awaited and self._awaited[c].exchange is exchange
            }
            if until_first and len(waiting) < len(clients):
                return dropped
            elapsed = time.monotonic() - started
            if (
                not waiting
                or (deadline and elapsed > deadline)
                or (not working and exchange.has_enough())
            ):
                for client in working:
                    self._awaited[client].exchange = None
                late, offline = Drop(DropReason.LATE), Drop(DropReason.OFFLINE)
                return dropped | {c: late if c in self._awaited else offline for c in waiting}
            if elapsed > notice and waiting - working:
                absent = abridge(self.names[client] for client in sorted(waiting - working))
                logger.warning("Waiting for %s to come online.", absent)
                notice *= 4
            for client, drop in self._collect(exchange, patience.next_wait()).items():
                waiting.remove(client)
                dropped |= {client: drop} if drop else {}

    def _send(
        self, exchange: Exchange, client: int, at: Presence | None, sends: Counter[int]
    ) -> DropReason | None:
        """Send the client its message if it can take one; or say why it never will."""
        sent = self._awaited.get(client)
        if sent and not (at and at.online and at.session == sent.session):
            if older := self._superseded.get(client):
                older.forgotten.set()
            self._superseded[client] = self._awaited.pop(client)
        if at is None:
            return DropReason.REVOKED
        if not at.online or client in self._awaited:
            return None
        if sends[client] == _MOST_SENDS:
            return DropReason.LOST
        kind, content = exchange.message_for(client)
        sends[client] += 1
        if self._enrolled.get(client) != at.session:
            content = self._enrol(client, content)
        (message_id,) = self._grid.push_messages([Message(content, at.node, kind)])
        sent = self._awaited[client] = _SentMessage(client, at.session, exchange)
        # A thread each, because fetching a reply blocks for as long as its upload does.
        threading.Thread(target=self._await, args=(sent, message_id), daemon=True).start()
        return None

    def _await(self, sent: _SentMessage, message_id: str) -> None:
        patience = Patience(2)
        while message_id and not sent.forgotten.wait(patience.next_wait()):
            try:
                for reply in self._grid.pull_messages([message_id]):
                    self._replies.put((sent, reply))
                    return
            except httpx.TransportError:
                continue
            except Exception:  # such as a reply that Flower cannot decode
                break
        self._replies.put((sent, None))

    def _collect(self, exchange: Exchange, seconds: float) -> dict[int, Drop | None]:
        """The clients whose part in `exchange` has ended, and why if it ended badly."""
        ended: dict[int, Drop | None] = {}
        while True:
            try:
                sent, reply = self._replies.get(timeout=seconds)
            except queue.Empty:
                return ended
            client, seconds = sent.client, 0
            current = self._awaited.get(client) is sent
            if current:
                del self._awaited[client]
            if reply is None or (reply.has_error() and reply.error.code != CLIENT_APP_RAISED):
                if current:
                    self._enrolled.pop(client, None)  # lost on the way, and so sent again
            elif not current or sent.exchange is not exchange:
                why = DropReason.LATE if current else DropReason.REPEATED
                logger.warning("Rejected a reply from %s: %s.", self.names[client], why)
            elif reply.has_error():
                self._enrolled.pop(client, None)
                ended[client] = Drop(DropReason.REFUSED, _printable(reply.error.reason or ""))
            else:
                self._enrolled[client] = sent.session
                fault = exchange.receive(client, reply.content)
                ended[client] = Drop(fault) if fault else None


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:400])
