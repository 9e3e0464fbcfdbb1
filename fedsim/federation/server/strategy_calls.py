"""The server's calls of a strategy: it gets copies, and what it returns is checked."""

from dataclasses import replace

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.federation.messages import Assignment, Broadcast
from fedsim.federation.replies import Replies
from fedsim.federation.rounds import Schedule
from fedsim.federation.server.state import OWN_MODELS, ServerState
from fedsim.federation.stages.gate import Gate
from fedsim.federation.strategy import Aggregate, Federation, Server, Strategy, Tensors
from fedsim.federation.validation import named_tensors, require_kind, require_storable


class StrategyCalls:
    def __init__(self, strategy: Strategy, federation: Federation, gate: Gate) -> None:
        self._strategy = strategy
        self._original = federation
        self._gate = gate
        self._copy: Federation | None = None

    def check(self) -> dict[str, str]:
        """The strategy's lines for the start-up summary."""
        notes = self._strategy.check(self._federation())
        if not isinstance(notes, dict):
            raise TypeError("check must return a dictionary of lines for the summary, or {}")
        return notes

    def initial_state(self) -> tuple[Tensors, Tensors]:
        """What the strategy declares for the server: its state, and its rows."""
        strategy, start = self._strategy, self._original.start
        population, own_start = len(self._original.sizes), start.to(self._original.layout.dtype)
        state = named_tensors(strategy.server_state(self._federation()), "server_state")
        rows = named_tensors(strategy.server_rows(self._federation()), "server_rows", population)
        named_tensors(strategy.client_state(own_start.clone()), "client_state")
        named_tensors(strategy.client_buffer_state(self._original.buffers), "client_buffer_state")
        if strategy.own_models and rows.get(OWN_MODELS, start).shape[1:] != start.shape:
            raise InputError(
                "strategy.name: with own_models = True, server_rows must declare the clients' "
                f'"models", of shape [{population}, {len(start)}], and aggregate renews them in '
                "Aggregate.rows. Add those, or remove own_models."
            )
        if not strategy.shares_model and not strategy.own_models:
            raise InputError(
                "strategy.name: with shares_model = False the metrics are those of the clients' "
                "own models, which needs own_models = True. Set that, or remove shares_model."
            )
        return state, rows

    def view(self, schedule: Schedule) -> Server:
        return Server(
            federation=self._federation(),
            round=schedule.round,
            lr=schedule.lr,
            clients=torch.tensor(schedule.cohort),
            model=schedule.start.model.clone(),
            state={name: value.clone() for name, value in schedule.start.strategy.items()},
            _rows=schedule.start.rows,
        )

    def instruct(self, server: Server, schedule: Schedule) -> tuple[Broadcast, Assignment]:
        """What every node gets alike, and what each online client gets."""
        start, cohort, dtype = schedule.start, schedule.cohort, self._original.layout.dtype

        def for_nodes(tensors: Tensors) -> Tensors:
            return {n: t.to(dtype) if t.is_floating_point() else t for n, t in tensors.items()}

        addressed, extras = for_nodes(self._address(server)), for_nodes(self._broadcast(server))
        own_floats = None if start.own_floats is None else start.own_floats[cohort]
        assignment = Assignment(
            server.round, server.lr, cohort, schedule.epochs, addressed, own_floats, schedule.timing
        )
        if not schedule.online.all():
            assignment = assignment.select(schedule.online.nonzero()[0])
        return Broadcast(start.model.to(dtype), start.buffers, extras), assignment

    def _address(self, server: Server) -> Tensors:
        if type(self._strategy).address is Strategy.address:
            return {}

        def checked(shown: Server) -> Tensors:
            clients = shown.clients.clone()
            addressed = self._strategy.address(shown)
            _require_unchanged(shown.clients, clients)
            return named_tensors(addressed, "address", len(clients))

        return self._gate.address(checked, server)

    def _broadcast(self, server: Server) -> Tensors:
        clients = server.clients.clone()
        extras = self._strategy.broadcast(self._gate.server(server))
        _require_unchanged(server.clients, clients)
        return named_tensors(extras, "broadcast")

    def aggregate(self, server: Server, replies: Replies, before: ServerState) -> Aggregate:
        result = self._strategy.aggregate(self._gate.server(server), replies)
        require_kind(result, Aggregate, "aggregate")
        if result.model.shape != before.model.shape:
            raise ValueError(
                f"Aggregate.model has the shape {list(result.model.shape)}, and must have "
                f"{list(before.model.shape)}"
            )
        keep = named_tensors(result.keep, "Aggregate.keep")
        rows = named_tensors(result.rows, "Aggregate.rows")
        for name, values in rows.items():
            declared = before.rows.get(name)
            if declared is None or values.shape != (len(replies), *declared.shape[1:]):
                raise ValueError(
                    f"Aggregate.rows['{name}'] has the shape {list(values.shape)}. It must have a "
                    "row for each reply, like those that server_rows declares"
                )
            require_storable(values, declared, f"Aggregate.rows['{name}']")
        log = {name: _number(name, value) for name, value in result.log.items()}
        return Aggregate(result.model, keep, {**log}, rows, result.buffers)

    def _federation(self) -> Federation:
        """Copied anew only once the strategy has changed it, since `sizes` may be long."""
        if self._copy is None or self._copy.start._version or self._copy.sizes._version:
            start, sizes = self._original.start.clone(), self._original.sizes.clone()
            self._copy = self._gate.federation(replace(self._original, start=start, sizes=sizes))
        return self._copy


def _require_unchanged(clients: Tensor, cohort: Tensor) -> None:
    if not torch.equal(clients, cohort):
        raise InputError(
            "strategy.name: the strategy changed server.clients, but the engine chooses the "
            "cohort. Work on a copy, list the cohorts in server.cohorts, or derive the class from "
            "fedsim.SelectingStrategy."
        )


def _number(name: str, value: float | Tensor) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"Aggregate.log['{name}'] must be one number") from error
