"""A round on the server: from one state to the next, without changing the first."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fedsim.core.randomness import seeded
from fedsim.federation.messages import Assignment, Broadcast, Report
from fedsim.federation.rounds import Outcome, Responses, RoundResult, Schedule
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.gate import Gate, gate_among
from fedsim.federation.strategy import Federation, Server, Strategy, Tensors
from fedsim.training.layout import Buffers


@dataclass(frozen=True)
class Coordinator:
    federation: Federation
    strategy: Strategy
    scheduler: Scheduler
    stages: tuple[Stage, ...]
    evaluator: Evaluator

    def run_round(self, state: ServerState, nodes: Nodes) -> RoundResult:
        schedule = self.scheduler.schedule(state)
        for stage in self.stages:
            stage.begin_round(schedule.round, schedule.cohort)
        server = self.calls.view(schedule)
        with seeded(self.federation.seed, "server", schedule.round, device=self.evaluator.device):
            broadcast, assignment = self.instruct(server, schedule)
            responses = nodes.train(broadcast, assignment, self.evaluator.is_owed(state, nodes))
            outcome = self.gate.overrule(self.scheduler.judge(schedule, responses))
            result = RoundResult(schedule, responses, outcome, replace(state, round=schedule.round))
            if outcome is Outcome.UPDATED:
                result = self._aggregate(server, result)
            if schedule.evaluates and not result.outcome.is_divergence:
                result = self._evaluate(result, nodes)
        for stage in self.stages:
            result = stage.end_round(result)
        return result

    @cached_property
    def gate(self) -> Gate:
        return gate_among(self.stages)

    @cached_property
    def calls(self) -> StrategyCalls:
        return StrategyCalls(self.strategy, self.federation, self.gate)

    def initial_state(self, buffers: Buffers) -> ServerState:
        federation = self.federation
        with seeded(federation.seed, "server", 0):
            state, rows = self.calls.initial_state()
        own = buffers.floats.repeat(len(federation.sizes), 1) if self.strategy.own_models else None
        return ServerState(0, federation.start, buffers, state, rows, own)

    def instruct(self, server: Server, schedule: Schedule) -> tuple[Broadcast, Assignment]:
        """What every node gets alike, and what each online client gets."""
        start, cohort, dtype = schedule.start, schedule.cohort, self.federation.layout.dtype

        def for_nodes(tensors: Tensors) -> Tensors:
            return {n: t.to(dtype) if t.is_floating_point() else t for n, t in tensors.items()}

        addressed = for_nodes(self.calls.address(server))
        extras = for_nodes(self.calls.broadcast(server))
        own_floats = None if start.own_floats is None else start.own_floats[cohort]
        assignment = Assignment(
            server.round, server.lr, cohort, schedule.epochs, addressed, own_floats, schedule.timing
        )
        if not schedule.online.all():
            assignment = assignment.select(schedule.online.nonzero()[0])
        return Broadcast(start.model.to(dtype), start.buffers, extras), assignment

    def _aggregate(self, server: Server, result: RoundResult) -> RoundResult:
        before, responses = result.state, result.responses
        replies = self.gate.replies(responses.reports, self.federation, server.round)
        aggregate = self.calls.aggregate(server, replies, before)
        after = replace(
            before,
            model=aggregate.model.detach().double(),
            buffers=self.gate.buffers(before.buffers, _merged(before.buffers, responses.reports)),
            strategy=before.strategy | aggregate.keep,
            changed=torch.from_numpy(responses.accepted),
            changed_rows={n: v.detach().to(before.rows[n]) for n, v in aggregate.rows.items()},
            changed_floats=_own_floats(responses),
        )
        is_finite = after.model.to(self.federation.layout.dtype).sum().isfinite()
        outcome = Outcome.UPDATED if is_finite else Outcome.MODEL_NOT_FINITE
        return replace(result, outcome=outcome, state=after, strategy_log=aggregate.log)

    def _evaluate(self, result: RoundResult, nodes: Nodes) -> RoundResult:
        scores = self.evaluator.evaluate(result.state, nodes)
        is_finite = self.evaluator.has_finite_losses(scores)
        outcome = result.outcome if is_finite else Outcome.LOSS_NOT_FINITE
        metrics = scores | self.evaluator.positions(result.state)
        return replace(result, outcome=outcome, metrics=metrics)


def _merged(before: Buffers, reports: list[Report]) -> Buffers:
    """Floats take the weighted mean, past any server optimiser; counters take the largest."""
    reports = [report for report in reports if report.weight]
    if not reports or not any(map(len, before)):
        return before
    weight = sum(report.weight for report in reports)
    change = sum(report.buffers.floats.double() * (report.weight / weight) for report in reports)
    integers = torch.stack([report.buffers.integers for report in reports]).amax(dim=0)
    floats = (before.floats + change).to(before.floats.dtype)
    return Buffers(floats, integers if len(integers) else before.integers)


def _own_floats(responses: Responses) -> torch.Tensor | None:
    """A row for each accepted client, ascending."""
    sent = [(r.clients[r.accepted], r.own_floats) for r in responses.reports]
    if not (parts := [(clients, rows) for clients, rows in sent if rows is not None]):
        return None
    order = torch.cat([torch.from_numpy(clients) for clients, _ in parts]).argsort()
    return torch.cat([rows for _, rows in parts])[order]
