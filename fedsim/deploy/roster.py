"""A run's devices, in the order of their client numbers."""

import logging
import uuid
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from flwr.app import RecordDict

from fedsim.core.errors import RunError
from fedsim.deploy.messenger import DeviceMessenger, Drop, printable
from fedsim.federation import messages
from fedsim.federation.rounds import DropReason
from fedsim.federation.server.growth import Growth

logger = logging.getLogger(__name__)

_MOST_NOTICES = 20


@dataclass(frozen=True)
class Roster:
    names: list[str]
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    sizes: list[int] = field(default_factory=list)
    """Empty until the devices have said them."""
    joined: dict[str, int] = field(default_factory=dict)
    """For each late device, the rounds that the run had had."""

    def with_late(self, name: str, size: int, round: int) -> "Roster":
        joined = self.joined | {name: round}
        return replace(self, names=[*self.names, name], sizes=[*self.sizes, size], joined=joined)

    def growth(self) -> tuple[Growth, ...]:
        totals, late = list(accumulate(self.sizes)), map(self.names.index, self.joined)
        return tuple(
            Growth(round, client / (client + 1), totals[client - 1] / totals[client])
            for client, round in zip(late, self.joined.values(), strict=True)
        )


@dataclass
class _SizeQuery:
    names: list[str]
    wanted: int
    sizes: dict[int, int] = field(default_factory=dict)

    def message_for(self, client: int) -> tuple[str, RecordDict]:
        return messages.ROSTER, RecordDict()

    def receive(self, client: int, content: RecordDict) -> DropReason | None:
        try:
            (size,) = messages.from_record(content, "roster")["sizes"].long().tolist()
            notices: Any = content.get(messages.NOTICES, {"texts": []})
            for text in notices["texts"][:_MOST_NOTICES]:
                logger.warning("%s: %s.", self.names[client], printable(text))
        except Exception:
            return DropReason.MISSHAPEN
        if not 0 < size < 2**40:
            return DropReason.MISSHAPEN
        self.sizes[client] = int(size)
        return None

    def has_enough(self) -> bool:
        return len(self.sizes) >= self.wanted


def enrol(roster: Roster, messenger: DeviceMessenger, wanted: int) -> Roster:
    """Those that are online, once there are so many of them, however long that takes."""
    query, names = _SizeQuery(roster.names, wanted), roster.names
    dropped = messenger.exchange(query, list(range(len(names))), "The start", None)
    if not query.has_enough():
        lines = (f"{names[client]} {why}." for client, why in sorted(dropped.items()))
        raise RunError("\n".join(["The run cannot begin.", *lines]))
    clients, sizes = zip(*sorted(query.sizes.items()), strict=True)
    return replace(roster, names=[names[client] for client in clients], sizes=list(sizes))


def enrol_late(name: str, messenger: DeviceMessenger, deadline: float | None) -> int | Drop:
    """Its number of samples, or why it cannot take part."""
    query, client = _SizeQuery(messenger.names, 0), len(messenger.names)
    messenger.names.append(name)
    try:
        dropped = messenger.exchange(query, [client], "Taking in a late device", deadline)
        return dropped.get(client) or query.sizes[client]
    finally:
        messenger.forget(client)
        messenger.names.pop()
