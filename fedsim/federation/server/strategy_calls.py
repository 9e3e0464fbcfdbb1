"""The server's calls of a strategy: it gets copies, and what it returns is checked."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.randomness import seeded
from fedsim.federation.cohort import Cohort
from fedsim.federation.messages import Assignment, Broadcast, Report
from fedsim.federation.plan import Plan
from fedsim.federation.replies import Replies
from fedsim.federation.rounds import Outcome, RoundResult, Schedule
from fedsim.federation.server.buffers import each_clients_floats, merged_buffers
from fedsim.federation.server.state import OWN_MODELS, ServerState
from fedsim.federation.strategy import Aggregate, Federation, Server, Strategy, Tensors
from fedsim.federation.validation import named_tensors, require_kind, require_storable
from fedsim.training.layout import Buffers


class StrategyCalls:
    """Under privacy a subclass narrows what the strategy is shown."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._strategy = plan.strategy
        self._original = plan.federation
        self._copy: Federation | None = None

    def check(self) -> dict[str, str]:
        """The strategy's lines for the start-up summary."""
        notes = self._strategy.check(self._federation())
        if not isinstance(notes, dict):
            raise TypeError("check must return a dictionary of lines for the summary, or {}")
        return notes

    def initial_state(self, buffers: Buffers) -> ServerState:
        strategy, start = self._strategy, self._original.start
        population, own_start = len(self._original.sizes), start.to(self._original.layout.dtype)
        with seeded(self._original.seed, "server", 0):
            state = named_tensors(strategy.server_state(self._federation()), "server_state")
            rows = strategy.server_rows(self._federation())
        rows = named_tensors(rows, "server_rows", population)
        named_tensors(strategy.client_state(own_start.clone()), "client_state")
        named_tensors(strategy.client_buffer_state(self._original.buffers), "client_buffer_state")
        if strategy.own_models and rows.get(OWN_MODELS, start).shape[1:] != start.shape:
            raise InputError(
                "strategy.name: with own_models = True, server_rows must declare the clients' "
                f'"models", of shape [{population}, {len(start)}], and aggregate renews them in '
                "Aggregate.rows. Add those, or remove own_models."
            )
        own_floats = buffers.floats.repeat(population, 1) if strategy.own_models else None
        return ServerState(0, start, buffers, state, rows, own_floats)

    def view(self, schedule: Schedule) -> Server:
        return Server(
            federation=self._federation(),
            round=schedule.round,
            lr=schedule.lr,
            clients=torch.tensor(schedule.cohort),
            model=schedule.start.model.clone(),
            state={name: value.clone() for name, value in schedule.start.strategy.items()},
            _rows=schedule.start.rows,
            _as_client=self._as_client(schedule, schedule.start.buffers),
        )

    def instruct(self, server: Server, schedule: Schedule) -> tuple[Broadcast, Assignment]:
        """What every node gets alike, and what each online client gets."""
        start, cohort, dtype = schedule.start, schedule.cohort, self._original.layout.dtype

        def for_nodes(tensors: Tensors) -> Tensors:
            return {n: t.to(dtype) if t.is_floating_point() else t for n, t in tensors.items()}

        addressed, extras = for_nodes(self._addressed(server)), for_nodes(self._broadcast(server))
        own_floats = None if start.own_floats is None else start.own_floats[cohort]
        assignment = Assignment(
            server.round, server.lr, cohort, schedule.epochs, addressed, own_floats, schedule.timing
        )
        if not schedule.online.all():
            assignment = assignment.select(schedule.online.nonzero()[0])
        return Broadcast(start.model.to(dtype), start.buffers, extras), assignment

    def replies(self, reports: list[Report], round: int) -> Replies:
        return Replies(reports, self._original.total_samples)

    def aggregate(self, server: Server, result: RoundResult) -> RoundResult:
        """With the state that the strategy makes of the responses."""
        before, responses, layout = result.state, result.responses, self._original.layout
        replies = self.replies(responses.reports, server.round)
        if self.plan.requirements.uses_server_samples:
            merged = merged_buffers(before.buffers, responses, self.plan.requirements)
            server = replace(server, _as_client=self._as_client(result.schedule, merged))
        aggregate = self._strategy.aggregate(self._shown_server(server), replies)
        aggregate = _checked(aggregate, replies, before)
        model = aggregate.model.detach().cpu()
        if aggregate.buffers is None:
            buffers = self._buffers(result, model)
        else:
            buffers = layout.buffers_from(aggregate.buffers.reshape(-1).cpu())
        after = replace(
            before,
            model=model.double(),
            buffers=buffers,
            strategy=before.strategy | aggregate.keep,
            changed=torch.from_numpy(responses.accepted),
            changed_rows={n: v.detach().to(before.rows[n]) for n, v in aggregate.rows.items()},
            changed_floats=None if before.own_floats is None else each_clients_floats(responses),
        )
        is_finite = model.to(layout.dtype).sum().isfinite()
        outcome = Outcome.UPDATED if is_finite else Outcome.MODEL_NOT_FINITE
        return replace(result, outcome=outcome, state=after, strategy_log=aggregate.log)

    def _as_client(
        self, schedule: Schedule, buffers: Buffers
    ) -> Callable[[dict[str, Any]], Cohort] | None:
        own = self.plan.server_samples
        if own is None or not self.plan.requirements.uses_server_samples:
            return None
        return partial(own.cohort, schedule.round, schedule.lr, buffers)

    def _buffers(self, result: RoundResult, parameters: Tensor) -> Buffers:
        """Those of the new model, which has these parameters."""
        return merged_buffers(result.state.buffers, result.responses, self.plan.requirements)

    def _shown_federation(self, federation: Federation) -> Federation:
        return federation

    def _shown_server(self, server: Server) -> Server:
        """What `Strategy.broadcast` and `Strategy.aggregate` get."""
        return server

    def _addressed(self, server: Server) -> Tensors:
        if type(self._strategy).address is Strategy.address:
            return {}
        clients = server.clients.clone()
        addressed = self._strategy.address(server)
        _require_unchanged(server.clients, clients)
        return named_tensors(addressed, "address", len(clients))

    def _broadcast(self, server: Server) -> Tensors:
        clients = server.clients.clone()
        extras = self._strategy.broadcast(self._shown_server(server))
        _require_unchanged(server.clients, clients)
        return named_tensors(extras, "broadcast")

    def _federation(self) -> Federation:
        """Copied anew only once the strategy has changed it, since `sizes` may be long."""
        if self._copy is None or self._copy.start._version or self._copy.sizes._version:
            start, sizes = self._original.start.clone(), self._original.sizes.clone()
            self._copy = self._shown_federation(replace(self._original, start=start, sizes=sizes))
        return self._copy


def _checked(result: Aggregate, replies: Replies, before: ServerState) -> Aggregate:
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
