"""The model that serves each client, wherever a method keeps it.

Under `own_models` the server holds it. A kept part, and whatever `personal_model` needs, lie with
the client, so its node is asked. All come out in one form: the module's tensors that may differ
from the server's model, by name, with a row for each client.
"""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.federation.messages import OWN_MODEL, Assignment, Broadcast
from fedsim.federation.plan import Plan
from fedsim.federation.requirements import Requirements
from fedsim.federation.rounds import Schedule
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import OWN_MODELS, ServerState
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.training.layout import Buffers, Layout
from fedsim.training.sharing import Sharing


def personal_layout(requirements: Requirements, sharing: Sharing) -> Layout:
    """The tensors in which a client's model may differ from the server's."""
    whole = sharing.whole
    if requirements.has_personal_models:
        return whole.select({*whole.parameters.names, *whole.buffer_names} - sharing.frozen)
    if requirements.own_models:
        return whole.select(whole.parameters.names + whole.floats.names)
    return sharing.kept


@dataclass(frozen=True)
class ClientModels:
    plan: Plan
    calls: StrategyCalls

    @property
    def layout(self) -> Layout:
        return personal_layout(self.plan.requirements, self.plan.sharing)

    @property
    def are_with_clients(self) -> bool:
        return self.plan.requirements.has_personal_models or self.plan.sharing.keeps

    def rows(self, state: ServerState, nodes: Nodes | None, clients: Integers) -> dict[str, Tensor]:
        """For a state that is committed."""
        if self.are_with_clients:
            assert nodes is not None
            return nodes.client_models(*self.instruct(state, clients), is_new=False)
        assert state.own_floats is not None
        parameters, floats = self.layout.parameters, self.layout.floats
        values = parameters.split(state.rows[OWN_MODELS][clients])
        values += floats.split(state.own_floats[clients])
        return dict(zip(parameters.names + floats.names, values, strict=True))

    def whole(
        self, state: ServerState, nodes: Nodes, clients: Integers, is_new: bool = False
    ) -> list[tuple[Tensor, Buffers]]:
        """Each client's parameters and buffers, under `Requirements.evaluates_own_models`."""
        if self.plan.requirements.own_models or not len(clients):
            return [state.own_model(client) for client in clients.tolist()]
        rows, layout = nodes.client_models(*self.instruct(state, clients), is_new), self.layout
        return [
            (
                layout.parameters.join([rows[name][place] for name in layout.parameters.names]),
                layout.join_buffers([rows[name][place] for name in layout.buffer_names]),
            )
            for place in range(len(clients))
        ]

    def instruct(self, state: ServerState, clients: Integers) -> tuple[Broadcast, Assignment]:
        """What a node needs to find these clients' models."""
        federation, requirements = self.plan.federation, self.plan.requirements
        round = max(state.round, 1)
        lr = federation.settings.rate(round, max(self.plan.rounds, 1))
        epochs = federation.settings.epochs_of(federation.sizes.numpy()[clients])
        state = state.copy().committed() if state.changed_rows else state
        if requirements.has_personal_models:
            everyone = np.ones(len(clients), np.bool_)
            schedule = Schedule(replace(state, round=round - 1), lr, clients, epochs, everyone)
            return self.calls.instruct(self.calls.view(schedule), schedule)
        own = {OWN_MODEL: state.rows[OWN_MODELS][clients]} if requirements.own_models else {}
        floats = None if state.own_floats is None else state.own_floats[clients]
        broadcast = Broadcast(state.model.to(federation.layout.dtype), state.buffers, {})
        return broadcast, Assignment(round, lr, clients, epochs, own, floats)
