"""All that the server carries from one round to the next."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedsim.federation.in_flight import InFlight
from fedsim.training.layout import Buffers

OWN_MODELS = "models"
"""Where a strategy with `own_models` declares them, among its `server_rows`."""


@dataclass(frozen=True)
class ServerState:
    round: int
    """How many rounds have been run."""
    model: Tensor
    buffers: Buffers
    strategy: dict[str, Tensor]
    rows: dict[str, Tensor]
    """Tensors with a row for each client. They are too large to copy, so states share them."""
    own_floats: Tensor | None = None
    """Likewise the float buffers of clients that have models of their own."""
    stages: dict[str, Tensor] = field(default_factory=dict)
    """What the engine keeps for stages and metrics, under names that start with "fedsim."."""
    in_flight: InFlight = field(default_factory=InFlight)
    changed: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    changed_rows: dict[str, Tensor] = field(default_factory=dict)
    """The new rows of the `changed` clients, until the round is committed."""
    changed_floats: Tensor | None = None

    def committed(self) -> "ServerState":
        """With the changes written into the rows, which puts every earlier state out of date."""
        for name, values in self.changed_rows.items():
            self.rows[name].index_copy_(0, self.changed, values)
        if self.own_floats is not None and self.changed_floats is not None:
            self.own_floats.index_copy_(0, self.changed, self.changed_floats)
        return replace(self, changed_rows={}, changed_floats=None)

    def copy(self) -> "ServerState":
        rows = {name: values.clone() for name, values in self.rows.items()}
        own_floats = None if self.own_floats is None else self.own_floats.clone()
        return replace(self, rows=rows, own_floats=own_floats)

    def own_model(self, client: int) -> tuple[Tensor, Buffers]:
        """Under a strategy whose clients have their own."""
        assert self.own_floats is not None
        places = (self.changed == client).nonzero()[:, 0]

        def row(stored: Tensor, changed: Tensor | None) -> Tensor:
            return changed[places[0]] if changed is not None and len(places) else stored[client]

        parameters = row(self.rows[OWN_MODELS], self.changed_rows.get(OWN_MODELS))
        return parameters, self.buffers._replace(floats=row(self.own_floats, self.changed_floats))
