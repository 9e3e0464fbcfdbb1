"""Exchanges with devices that may be slow, offline or restarted at any moment."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedsim.core.errors import abridge
from fedsim.deploy.reply_store import EXCHANGE
from fedsim.deploy.status import Awaited, ago
from fedsim.federation.flower.internals import CLIENT_APP_RAISED, OUT_OF_STEP
from fedsim.federation.rounds import DropReason
from fedsim.runtimes.flower_internals.link import Presence
from fedsim.runtimes.flower_internals.mailbox import Letter, Mailbox
from fedsim.runtimes.superlink.polling import Patience

logger = logging.getLogger(__name__)

_MANY_SENDS = 10  # after which an exchange that can do without the device does
_LEAST_SECONDS_FOR_QUORUM = 40
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 20, 300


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


class ServerSide(Protocol):
    """What a messenger needs of the server."""

    def presence(self) -> dict[str, Presence]:
        """It lacks revoked devices, and may raise to end an exchange."""

    @property
    def is_starting(self) -> bool:
        """Whether devices that are not online yet are probably about to be."""

    def announce(self, awaited: Awaited | None) -> None: ...


@dataclass(eq=False)
class _Question:
    kind: str
    content: RecordDict
    exchange: Exchange | None
    """None once that has gone on without it."""
    letter: Letter = field(default_factory=Letter)
    session: str = ""
    """The device's, when the last copy was sent."""


class DeviceMessenger:
    """A device has one question at a time. It gets a copy for each session, until it answers."""

    def __init__(
        self,
        grid: Grid,
        names: list[str],
        site: ServerSide,
        enrol: Callable[[int, RecordDict], RecordDict],
    ) -> None:
        self._mailbox, self.names, self._site, self._enrol = Mailbox(grid), names, site, enrol
        self._asked: dict[int, _Question] = {}
        self._enrolled: set[int] = set()

    def revoked(self) -> set[int]:
        present = self._site.presence()
        return {client for client, name in enumerate(self.names) if name not in present}

    def forget(self, client: int) -> None:
        self._enrolled.discard(client)
        if question := self._asked.pop(client, None):
            self._mailbox.close(question.letter)

    def exchange(
        self,
        exchange: Exchange,
        clients: list[int],
        title: str,
        deadline: float | None,
        until_first: bool = False,
    ) -> dict[int, Drop]:
        """Why each client that gave no usable reply did not.

        With `until_first` it returns once any client's part has ended. The others are still
        awaited, and a later call with the same `exchange` takes their replies.
        """
        waiting, dropped = set(clients), dict[int, Drop]()
        started, notice, patience = time.time(), _FIRST_NOTICE_SECONDS, Patience(1)
        try:
            while True:
                present = self._site.presence()
                for client in sorted(waiting):
                    if why := self._send(exchange, client, present.get(self.names[client])):
                        dropped[client] = Drop(why)
                waiting -= dropped.keys()
                if not waiting or (until_first and len(waiting) < len(clients)):
                    return dropped
                at, elapsed = {c: present[self.names[c]] for c in waiting}, time.time() - started
                if self._is_over(exchange, at, elapsed, deadline):
                    return dropped | self._go_on_without(at)
                self._site.announce(Awaited(title, [self.names[c] for c in sorted(at)], started))
                if elapsed > notice:
                    logger.warning("%s waits for %s.", title, self._describe(at))
                    notice = min(4 * notice, notice + _NOTICE_SECONDS)
                time.sleep(patience.next_wait())
                for client, drop in self._collect(exchange).items():
                    waiting.remove(client)
                    dropped |= {client: drop} if drop else {}
        finally:
            self._site.announce(None)

    def _is_over(
        self, exchange: Exchange, at: dict[int, Presence], elapsed: float, deadline: float | None
    ) -> bool:
        if not exchange.has_enough():
            return deadline is not None and elapsed > max(deadline, _LEAST_SECONDS_FOR_QUORUM)

        def is_at_work(client: int) -> bool:
            if not at[client].online:
                return at[client].heard is None and self._site.is_starting
            return self._asked[client].exchange is exchange

        return elapsed > (deadline or elapsed) or not any(map(is_at_work, at))

    def _go_on_without(self, at: dict[int, Presence]) -> dict[int, Drop]:
        for client in at.keys() & self._asked.keys():
            self._asked[client].exchange = None
        return {c: Drop(DropReason.LATE if at[c].online else DropReason.OFFLINE) for c in at}

    def _describe(self, at: dict[int, Presence]) -> str:
        states = {c: "at work" if at[c].online else "offline" for c in sorted(at)}
        return abridge(
            f"{self.names[c]} ({s}; heard {ago(at[c].heard)})" for c, s in states.items()
        )

    def _send(self, exchange: Exchange, client: int, at: Presence | None) -> DropReason | None:
        """Send the client its message if it has none; or say why it is not waited for."""
        if at is None:
            self.forget(client)
            return DropReason.REVOKED
        question = self._asked.get(client)
        holds_it = question and question.session == at.session and not question.letter.is_spent
        if not at.online or holds_it:
            return None
        if question is None or question.exchange is not exchange:
            if question is not None:
                self._mailbox.close(question.letter)
            kind, content = exchange.message_for(client)
            content[EXCHANGE] = ConfigRecord({"id": secrets.token_hex(16)})
            question = self._asked[client] = _Question(kind, content, exchange)
        elif len(question.letter.copies) >= _MANY_SENDS and exchange.has_enough():
            self.forget(client)
            return DropReason.LOST
        content = RecordDict(dict(question.content))
        content = content if client in self._enrolled else self._enrol(client, content)
        self._mailbox.send(question.letter, at.node, question.kind, content)
        question.session = at.session
        return None

    def _collect(self, exchange: Exchange) -> dict[int, Drop | None]:
        """The clients whose part in `exchange` has ended, and why if it ended badly."""
        ended: dict[int, Drop | None] = {}
        replies = self._mailbox.collect([question.letter for question in self._asked.values()])
        for client, question in list(self._asked.items()):
            if (reply := replies.get(question.letter)) is None:
                continue
            if reply.has_error() and reply.error.code not in (CLIENT_APP_RAISED, OUT_OF_STEP):
                self._enrolled.discard(client)  # as after a restart, and so it is sent again
                continue
            self.forget(client)
            if not reply.has_error():
                self._enrolled.add(client)
            if question.exchange is exchange:
                ended[client] = _receive(exchange, client, reply)
            else:
                logger.warning("Rejected a reply from %s: %s.", self.names[client], DropReason.LATE)
        return ended


def _receive(exchange: Exchange, client: int, reply: Message) -> Drop | None:
    if reply.has_error():
        why = DropReason.LOST if reply.error.code == OUT_OF_STEP else DropReason.REFUSED
        return Drop(why, printable(reply.error.reason or ""))
    fault = exchange.receive(client, reply.content)
    return Drop(fault) if fault else None


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:400])
