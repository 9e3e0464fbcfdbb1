"""The tensors that a strategy keeps for each client."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.randomness import Integers
from fedsim.tensor_groups import flatten, group


@dataclass(frozen=True)
class Snapshot:
    """The state of those clients that have one, a row for each."""

    clients: Integers
    rows: dict[str, Tensor]

    @classmethod
    def merge(cls, parts: Iterable["Snapshot"]) -> "Snapshot":
        filled = [part for part in parts if len(part.clients)]
        if not filled:
            return cls(np.empty(0, np.int64), {})
        rows = {name: torch.cat([part.rows[name] for part in filled]) for name in filled[0].rows}
        clients = np.concatenate([part.clients for part in filled])
        return cls(clients, rows).select(np.argsort(clients))

    def select(self, positions: Integers) -> "Snapshot":
        return Snapshot(self.clients[positions], {n: v[positions] for n, v in self.rows.items()})

    def to_tensors(self) -> dict[str, Tensor]:
        return {"clients": torch.from_numpy(self.clients), **flatten(client=self.rows)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Snapshot":
        return cls(tensors["clients"].numpy(), group(tensors, "client"))


class ClientStates:
    """A client's state exists from its first update on.

    New state is pending until the server says that it accepted the reply with its ticket, so a
    round that is cut short, or a reply that comes too late, leaves no trace.
    """

    def __init__(self, initial: dict[str, Tensor]) -> None:
        self._initial = initial
        self._stored: dict[int, dict[str, Tensor]] = {}
        self._pending: dict[int, dict[str, Tensor]] = {}
        self._pending_ticket: int | None = None

    def gather(self, clients: Integers) -> dict[str, Tensor]:
        if not self._initial:
            return {}
        states = [self._stored.get(client, self._initial) for client in clients.tolist()]
        return {name: torch.stack([state[name] for state in states]) for name in self._initial}

    def propose(self, clients: Integers, changes: dict[str, Tensor]) -> None:
        if not changes:
            return
        for name, rows in changes.items():
            if name not in self._initial or rows.shape[1:] != self._initial[name].shape:
                raise ValueError(
                    f"Update.keep['{name}'] has rows of shape {list(rows.shape[1:])}, which "
                    "client_state does not declare"
                )
        for row, client in enumerate(clients.tolist()):
            # Copied, so that one client's row does not keep its whole chunk in memory.
            self._pending[client] = self._stored.get(client, self._initial) | {
                name: rows[row].detach().to(self._initial[name], copy=True)
                for name, rows in changes.items()
            }

    def seal(self, ticket: int) -> None:
        """All that was proposed since `settle` belongs to the reply with this ticket."""
        self._pending_ticket = ticket

    def settle(self, accepted: int) -> None:
        if self._pending_ticket == accepted:
            self._stored.update(self._pending)
        self._pending, self._pending_ticket = {}, None

    def snapshot(self) -> Snapshot:
        clients = np.array(sorted(self._stored), dtype=np.int64)
        return Snapshot(clients, self.gather(clients) if len(clients) else {})

    def restore(self, snapshot: Snapshot) -> None:
        self._pending = {}
        self._stored = {
            client: {name: rows[row].clone() for name, rows in snapshot.rows.items()}
            for row, client in enumerate(snapshot.clients.tolist())
        }
