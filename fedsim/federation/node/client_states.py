"""The tensors that a strategy keeps for each client."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.core.tensor_groups import flatten, group
from fedsim.federation.node.slots import Slots
from fedsim.federation.validation import require_storable

_PIECE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Snapshot:
    """The state of those clients that have one, a row for each."""

    clients: Integers
    rows: dict[str, Tensor]

    def select(self, positions: Integers) -> "Snapshot":
        return Snapshot(self.clients[positions], {n: v[positions] for n, v in self.rows.items()})

    def to_tensors(self) -> dict[str, Tensor]:
        return {"clients": torch.from_numpy(self.clients), **flatten(client=self.rows)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Snapshot":
        return cls(tensors["clients"].numpy(), group(tensors, "client"))


class ClientStates:
    """A client's state exists from its first update on.

    New state is pending until the server says that it accepted the reply with its token, so a
    round that is cut short, or a reply that comes too late, leaves no trace.
    """

    def __init__(self, initial: dict[str, Tensor], clients: Integers, budget: int) -> None:
        """For these clients, ascending, with `budget` bytes of memory."""
        self._initial = initial
        self._clients = clients if initial else clients[:0]
        self._slots = Slots(initial, 2 * len(self._clients), budget)
        self._slot_of = np.full(len(self._clients), -1)
        self._changed = np.zeros(len(self._clients), np.bool_)
        self._pending: list[tuple[Integers, Integers]] = []
        self._pending_token: int | None = None

    def gather(self, clients: Integers) -> dict[str, Tensor]:
        return self._slots.read(self._slot_of[self._places(clients)]) if self._initial else {}

    def propose(self, clients: Integers, changes: dict[str, Tensor]) -> None:
        if not changes or not len(clients):
            return
        for name, rows in changes.items():
            if name not in self._initial or rows.shape[1:] != self._initial[name].shape:
                raise ValueError(
                    f"Update.keep['{name}'] has rows of shape {list(rows.shape[1:])}, which "
                    "client_state does not declare"
                )
            require_storable(rows, self._initial[name], f"Update.keep['{name}']")
        whole = changes if len(changes) == len(self._initial) else self.gather(clients) | changes
        slots = self._slots.take(len(clients))
        self._pending.append((self._places(clients), slots))
        self._slots.write(slots, whole)

    def seal(self, token: int) -> None:
        """All that was proposed since `settle` belongs to the reply with this token."""
        self._pending_token = token

    def settle(self, accepted: int) -> None:
        """Commit the pending state if its token is the accepted one, and else discard it."""
        for places, slots in self._pending:
            unused = slots
            if self._pending_token == accepted:
                unused, self._slot_of[places] = self._slot_of[places], slots
                self._changed[places] = True
            self._slots.release(unused[unused >= 0])
        self._pending, self._pending_token = [], None

    @contextmanager
    def as_if_accepted(self, token: int) -> Iterator[None]:
        """Meanwhile `gather` gives the state that `settle` would leave. Nothing is committed."""
        committed = self._slot_of
        self._slot_of = committed.copy()
        for places, slots in self._pending if self._pending_token == token else ():
            self._slot_of[places] = slots
        try:
            yield
        finally:
            self._slot_of = committed

    def snapshot(self) -> Snapshot:
        """Some of the state that has changed since it was last given out; in the end, none."""
        places = np.flatnonzero(self._changed)[: 1 + _PIECE_BYTES // max(self._slots.row_bytes, 1)]
        self._changed[places] = False
        clients = self._clients[places]
        return Snapshot(clients, self.gather(clients) if len(clients) else {})

    def restore(self, snapshot: Snapshot | None) -> None:
        """Take these clients' state from a checkpoint; None forgets everyone's."""
        if snapshot is None:
            self._slots.release_all()
            self._slot_of[:], self._changed[:], self._pending = -1, False, []
        elif len(snapshot.clients):
            places = self._places(snapshot.clients)
            new = places[self._slot_of[places] < 0]
            self._slot_of[new] = self._slots.take(len(new))
            self._slots.write(self._slot_of[places], snapshot.rows)

    def _places(self, clients: Integers) -> Integers:
        return np.searchsorted(self._clients, clients)
