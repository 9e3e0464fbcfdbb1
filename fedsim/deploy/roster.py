"""A run's devices, in the order of their client numbers, and admitting them to it."""

import logging
import uuid
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from flwr.app import RecordDict

from fedsim.core.errors import RunError, printable
from fedsim.deploy.messenger import DeviceMessenger, Drop
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.federation import messages
from fedsim.federation.rounds import DropReason
from fedsim.federation.server.growth import Growth

logger = logging.getLogger(__name__)

_MOST_NOTICES = 20
_TIMES_THE_NEXT = 3


@dataclass(frozen=True)
class Roster:
    names: list[str]
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    sizes: list[int] = field(default_factory=list)
    """Empty until the devices have said them."""
    joined: dict[str, int] = field(default_factory=dict)
    """For each late device, the rounds that the run had had."""
    resizes: list[dict[str, Any]] = field(default_factory=list)
    """Each change in a device's number of samples."""

    def size_of(self, client: int) -> int | None:
        return self.sizes[client] if client < len(self.sizes) else None

    def resized(self, client: int, size: int, round: int) -> "Roster":
        sizes, before = list(self.sizes), self.sizes[client]
        sizes[client] = size
        change = {"after_round": round, "device": self.names[client], "from": before, "to": size}
        return replace(self, sizes=sizes, resizes=[*self.resizes, change])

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


@dataclass(frozen=True)
class Admission:
    """Asks devices how many samples they have, which is their weight in every mean."""

    messenger: DeviceMessenger
    bundle: ServerBundle
    deadline: float | None

    def begin(self, roster: Roster, wanted: int) -> Roster:
        """Those that are online, once there are so many of them, however long that takes."""
        names = roster.names
        answers = self._ask(list(range(len(names))), "The start", wanted, None, {})
        sizes = {client: size for client, size in answers.items() if isinstance(size, int)}
        if len(sizes) < wanted:
            lines = (f"{names[c]} {why}." for c, why in answers.items() if c not in sizes)
            raise RunError("\n".join(["The run cannot begin.", *lines]))
        return replace(roster, names=[names[c] for c in sizes], sizes=list(sizes.values()))

    def late(self, roster: Roster, name: str) -> int | Drop:
        """Its number of samples, or why it cannot take part."""
        client, known = len(roster.names), dict(enumerate(roster.sizes))
        self.messenger.names.append(name)
        try:
            return self._ask([client], "Taking in a late device", 0, self.deadline, known)[client]
        finally:
            self.messenger.forget(client)
            self.messenger.names.pop()

    def recount(self, roster: Roster, clients: list[int]) -> dict[int, int | Drop]:
        """Have these devices read their data anew."""
        if not clients:
            return {}
        known = dict(enumerate(roster.sizes))
        try:
            for client in clients:
                self.messenger.forget(client)  # a device reads its data when it is enrolled
            return self._ask(clients, "Taking in new samples", 0, self.deadline, known)
        finally:
            for client in clients:
                self.messenger.forget(client)  # so that it is told which size the roster has

    def _ask(
        self,
        clients: list[int],
        title: str,
        wanted: int,
        deadline: float | None,
        known: dict[int, int],
    ) -> dict[int, int | Drop]:
        query = _SizeQuery(self.messenger.names, wanted)
        dropped = self.messenger.exchange(query, clients, title, deadline, asks_again=wanted > 0)
        sizes = known | query.sizes
        largest = max(sizes, key=sizes.__getitem__, default=None)  # no other can outweigh the rest
        if largest in query.sizes:
            name, claim = self.messenger.names[largest], sizes.pop(largest)
            is_new = claim > known.get(largest, 0)
            if is_new and not self._believes(name, claim, list(sizes.values())):
                dropped[largest] = Drop(
                    DropReason.REFUSED,
                    f"the server does not believe its {claim:,} samples, which would outweigh all "
                    "the others'. If it has so many, raise max_samples in server.toml",
                )
        return {client: dropped.get(client) or query.sizes[client] for client in clients}

    def _believes(self, name: str, claim: int, others: list[int]) -> bool:
        """Up to half of all samples; or, as is common in a small fleet, a few times the next."""
        vouched = self.bundle.settings().max_samples
        if not others:  # it begins alone, and can be compared with nobody
            return not vouched or claim <= vouched or len(self.bundle.devices()) == 1
        if claim <= max(sum(others), _TIMES_THE_NEXT * max(others)):
            return True
        if vouched is None:
            logger.warning(
                "%s claims %s samples, which outweigh all the others'. To refuse such claims, set "
                "max_samples in server.toml.",
                *(name, f"{claim:,}"),
            )
        return vouched is None or claim <= vouched
