"""Exchanges with devices that may be slow, offline or restarted at any moment."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from flwr.app import ConfigRecord, Message, RecordDict

from fedsim.core.errors import abridge, printable
from fedsim.deploy.reply_store import EXCHANGE
from fedsim.deploy.status import Awaited, last_heard
from fedsim.federation.flower.internals import CLIENT_APP_RAISED, OUT_OF_STEP
from fedsim.federation.rounds import DropReason
from fedsim.runtimes.flower_internals.mailbox import Mailbox
from fedsim.runtimes.superlink.presence import Presence

logger = logging.getLogger(__name__)

_MANY_DELIVERIES = 10  # after which an exchange that can do without the device does
_LEAST_SECONDS_FOR_QUORUM = 40
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 20, 300
_LOOKING_SECONDS = 0.2  # how long it may take to notice a change other than a reply
_GATHERING_SECONDS = 1e-4  # for each device: a look at all costs time, so replies gather for it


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

    @property
    def clock(self) -> Callable[[], float]:
        """Seconds in which the server was awake."""

    def announce(self, awaited: Awaited | None) -> None: ...


@dataclass(eq=False)
class _Question:
    kind: str
    content: RecordDict
    exchange: Exchange | None
    """None once that has gone on without it."""
    node: int | None = None
    """Whose mailbox it lies in, if any."""


class DeviceMessenger:
    """A device has one question at a time. It is handed that until it answers."""

    def __init__(
        self,
        mailbox: Mailbox,
        names: list[str],
        site: ServerSide,
        enrol: Callable[[int, RecordDict], RecordDict],
    ) -> None:
        self._mailbox, self.names, self._site, self._enrol = mailbox, names, site, enrol
        self._asked: dict[int, _Question] = {}
        self._enrolled: set[int] = set()

    def revoked(self) -> set[int]:
        present = self._site.presence()
        return {client for client, name in enumerate(self.names) if name not in present}

    def forget(self, client: int) -> None:
        self._enrolled.discard(client)
        if (question := self._asked.pop(client, None)) and question.node is not None:
            self._mailbox.withdraw(question.node)

    def exchange(
        self,
        exchange: Exchange,
        clients: list[int],
        title: str,
        deadline: float | None,
        until_first: bool = False,
        asks_again: bool = False,
    ) -> dict[int, Drop]:
        """Why each client that gave no usable reply did not.

        With `until_first` it returns once any client's part has ended. The others are still
        awaited, and a later call with the same `exchange` takes their replies.

        With `asks_again`, a device that refused is asked anew if its owner mends that meanwhile.
        """
        waiting, dropped = set(clients), dict[int, Drop]()
        since, started, notice = time.time(), self._site.clock(), _FIRST_NOTICE_SECONDS
        try:
            while True:
                present = self._site.presence()
                for client in sorted(waiting):
                    if why := self._send(exchange, client, present.get(self.names[client])):
                        dropped[client] = Drop(why)
                waiting -= dropped.keys()
                if not waiting or (until_first and len(waiting) < len(clients)):
                    return dropped
                if asks_again and (mended := self._mended(dropped, present)):
                    waiting |= mended
                    dropped = {c: drop for c, drop in dropped.items() if c not in mended}
                    continue
                at = {client: present[self.names[client]] for client in waiting}
                elapsed = self._site.clock() - started
                if self._is_over(exchange, at, elapsed, deadline):
                    return dropped | self._go_on_without(at)
                self._site.announce(Awaited(title, [self.names[c] for c in sorted(at)], since))
                if elapsed > notice:
                    logger.warning("%s waits for %s.", title, self._describe(at))
                    for client, why_not in dropped.items() if asks_again else ():
                        logger.warning("%s %s.", self.names[client], why_not)
                    notice = min(4 * notice, notice + _NOTICE_SECONDS)
                time.sleep(_GATHERING_SECONDS * len(self.names))
                for client, drop in self._collect(exchange).items():
                    waiting.remove(client)
                    dropped |= {client: drop} if drop else {}
        finally:
            self._site.announce(None)

    def _mended(self, dropped: dict[int, Drop], present: dict[str, Presence]) -> set[int]:
        refusers = (client for client, drop in dropped.items() if drop.reason is DropReason.REFUSED)
        at = {client: present.get(self.names[client], Presence()) for client in refusers}
        return {client for client, own in at.items() if own.online and not own.has_problem}

    def _is_over(
        self, exchange: Exchange, at: dict[int, Presence], elapsed: float, deadline: float | None
    ) -> bool:
        if not exchange.has_enough():
            return deadline is not None and elapsed > max(deadline, _LEAST_SECONDS_FOR_QUORUM)

        def is_at_work(client: int) -> bool:
            if not at[client].online:
                return at[client].heard is None and self._site.is_starting
            return client in self._asked and self._asked[client].exchange is exchange

        return elapsed > (deadline or elapsed) or not any(map(is_at_work, at))

    def _go_on_without(self, at: dict[int, Presence]) -> dict[int, Drop]:
        for client in at.keys() & self._asked.keys():
            question = self._asked[client]
            question.exchange = None
            if question.node is not None:
                self._mailbox.retire(question.node)
        return {c: Drop(DropReason.LATE if at[c].online else DropReason.OFFLINE) for c in at}

    def _describe(self, at: dict[int, Presence]) -> str:
        return abridge(
            f"{self.names[c]} ({_state(at[c])}; {last_heard(at[c].heard)})" for c in sorted(at)
        )

    def _send(self, exchange: Exchange, client: int, at: Presence | None) -> DropReason | None:
        """Send the client its message if it has none; or say why it is not waited for."""
        if at is None:
            self.forget(client)
            return DropReason.REVOKED
        if not at.online:
            return None
        question = self._asked.get(client)
        if question is not None and question.node == at.node:
            deliveries = self._mailbox.deliveries(at.node)
            if question.exchange is exchange:
                if deliveries > _MANY_DELIVERIES and exchange.has_enough():
                    self.forget(client)
                    return DropReason.LOST
                return None
            if deliveries:  # it is still at work on an earlier question
                return None
        if question is None or question.exchange is not exchange:
            kind, content = exchange.message_for(client)
            content[EXCHANGE] = ConfigRecord({"id": secrets.token_hex(16)})
            question = self._asked[client] = _Question(kind, content, exchange)
        content = RecordDict(dict(question.content))
        content = content if client in self._enrolled else self._enrol(client, content)
        self._mailbox.send(at.node, question.kind, content)
        question.node = at.node
        return None

    def _collect(self, exchange: Exchange) -> dict[int, Drop | None]:
        """The clients whose part in `exchange` has ended, and why if it ended badly."""
        ended: dict[int, Drop | None] = {}
        replies = self._mailbox.collect(_LOOKING_SECONDS)
        for client, question in list(self._asked.items()):
            if question.node is None or (reply := replies.get(question.node)) is None:
                continue
            question.node = None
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


def _state(at: Presence) -> str:
    if at.report and at.report.resting_until:
        return f"resting until {printable(at.report.resting_until)}"
    return "at work" if at.online else "offline"


def _receive(exchange: Exchange, client: int, reply: Message) -> Drop | None:
    if reply.has_error():
        why = DropReason.LOST if reply.error.code == OUT_OF_STEP else DropReason.REFUSED
        return Drop(why, printable(reply.error.reason or ""))
    fault = exchange.receive(client, reply.content)
    return Drop(fault) if fault else None
