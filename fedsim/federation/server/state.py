"""All that the server carries from one round to the next."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedsim.federation.messages import OWN_BUFFERS
from fedsim.training.layout import Buffers


@dataclass(frozen=True)
class ServerState:
    round: int
    """How many rounds have been played."""
    model: Tensor
    buffers: Buffers
    strategy: dict[str, Tensor]
    rows: dict[str, Tensor]
    """Tensors with a row for each client. They are too large to copy, so states share them."""
    changed: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    changes: dict[str, Tensor] = field(default_factory=dict)
    """The new rows of the `changed` clients, until the round is known to count."""

    def settled(self) -> "ServerState":
        """With the changes written into `rows`, which puts every earlier state out of date."""
        for name, values in self.changes.items():
            self.rows[name].index_copy_(0, self.changed, values)
        return replace(self, changes={})

    def copy(self) -> "ServerState":
        return replace(self, rows={name: values.clone() for name, values in self.rows.items()})

    def own_model(self, client: int) -> tuple[Tensor, Buffers]:
        """Under a strategy whose clients have their own."""
        floats = self._row(OWN_BUFFERS, client)
        return self._row("models", client), self.buffers._replace(floats=floats)

    def _row(self, name: str, client: int) -> Tensor:
        places = (self.changed == client).nonzero()[:, 0]
        if name in self.changes and len(places):
            return self.changes[name][places[0]]
        return self.rows[name][client]
