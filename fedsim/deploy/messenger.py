"""Exchanges with devices that may be slow, offline or restarted at any moment."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import httpx
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsim.core.errors import abridge
from fedsim.federation.flower.internals import CLIENT_APP_RAISED
from fedsim.runtimes.flower_internals.link import Presence
from fedsim.runtimes.flower_internals.polling import Patience

logger = logging.getLogger(__name__)

_MOST_SENDS = 3
_FIRST_NOTICE_SECONDS = 20


class Exchange(Protocol):
    """One question to some devices, which are known by their client numbers."""

    def letter(self, client: int, again: bool) -> tuple[str, RecordDict]: ...

    def receive(self, client: int, content: RecordDict) -> str | None:
        """Keep the reply, or say why it is of no use."""

    def has_enough(self) -> bool:
        """Whether the exchange can do without devices that are offline or busy."""


@dataclass(eq=False)
class _Errand:
    client: int
    session: str
    exchange: Exchange
    forgotten: threading.Event = field(default_factory=threading.Event)


class Post:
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
        self._errands: dict[int, _Errand] = {}
        self._superseded: dict[int, _Errand] = {}
        self._enrolled: dict[int, str] = {}
        self._replies: queue.Queue[tuple[_Errand, Message | None]] = queue.Queue()

    def close(self) -> None:
        for errand in (*self._errands.values(), *self._superseded.values()):
            errand.forgotten.set()

    def conduct(
        self, exchange: Exchange, clients: list[int], deadline: float | None
    ) -> dict[int, str]:
        """Why each client that gave no usable reply did not."""
        waiting, dropped, sends = set(clients), dict[int, str](), Counter[int]()
        started, notice = time.monotonic(), _FIRST_NOTICE_SECONDS
        patience = Patience(1)
        while True:
            present = self._presence()
            for client in sorted(waiting):
                if why := self._attend(exchange, client, present.get(self.names[client]), sends):
                    dropped[client] = why
            waiting -= dropped.keys()
            working = {
                c for c in waiting if c in self._errands and self._errands[c].exchange is exchange
            }
            elapsed = time.monotonic() - started
            if (
                not waiting
                or (deadline and elapsed > deadline)
                or (not working and exchange.has_enough())
            ):
                return dropped | {c: "late" if c in self._errands else "offline" for c in waiting}
            if elapsed > notice and waiting - working:
                absent = abridge(self.names[client] for client in sorted(waiting - working))
                logger.warning("Waiting for %s to come online.", absent)
                notice *= 4
            for client, why in self._collect(exchange, patience.next_wait()).items():
                waiting.remove(client)
                dropped |= {client: why} if why else {}

    def _attend(
        self, exchange: Exchange, client: int, at: Presence | None, sends: Counter[int]
    ) -> str | None:
        """Send the client its letter if it can take one; or say why it never will."""
        errand = self._errands.get(client)
        if errand and not (at and at.online and at.session == errand.session):
            if older := self._superseded.get(client):
                older.forgotten.set()
            self._superseded[client] = self._errands.pop(client)
        if at is None:
            return "revoked"
        if not at.online or client in self._errands:
            return None
        if sends[client] == _MOST_SENDS:
            return "lost"
        kind, content = exchange.letter(client, again=sends[client] > 0)
        sends[client] += 1
        if self._enrolled.get(client) != at.session:
            content = self._enrol(client, content)
        (message_id,) = self._grid.push_messages([Message(content, at.node, kind)])
        errand = self._errands[client] = _Errand(client, at.session, exchange)
        # A thread each, because fetching a reply blocks for as long as its upload does.
        threading.Thread(target=self._await, args=(errand, message_id), daemon=True).start()
        return None

    def _await(self, errand: _Errand, message_id: str) -> None:
        patience = Patience(2)
        while message_id and not errand.forgotten.wait(patience.next_wait()):
            try:
                for reply in self._grid.pull_messages([message_id]):
                    self._replies.put((errand, reply))
                    return
            except httpx.TransportError:
                continue
            except Exception:  # such as a reply that Flower cannot decode
                break
        self._replies.put((errand, None))

    def _collect(self, exchange: Exchange, seconds: float) -> dict[int, str | None]:
        """The clients whose part in `exchange` has ended, and why if it ended badly."""
        ended: dict[int, str | None] = {}
        while True:
            try:
                errand, reply = self._replies.get(timeout=seconds)
            except queue.Empty:
                return ended
            client, seconds = errand.client, 0
            current = self._errands.get(client) is errand
            if current:
                del self._errands[client]
            if reply is None or (reply.has_error() and reply.error.code != CLIENT_APP_RAISED):
                if current:
                    self._enrolled.pop(client, None)  # lost on the way, and so sent again
            elif not current or errand.exchange is not exchange:
                why = "late" if current else "repeated"
                logger.warning("Rejected a reply from %s: %s.", self.names[client], why)
            elif reply.has_error():
                self._enrolled.pop(client, None)
                ended[client] = f"refused: {_printable(reply.error.reason or '')}"
            else:
                self._enrolled[client] = errand.session
                ended[client] = exchange.receive(client, reply.content)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:400])
