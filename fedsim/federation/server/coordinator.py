"""A round on the server: from one state to the next, without changing the first."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from fedsim.core.randomness import seeded
from fedsim.federation.messages import Report
from fedsim.federation.rounds import Outcome, Responses, RoundResult
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.growth import Growth
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.personal_evaluator import PersonalEvaluator
from fedsim.federation.server.state import ServerState
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.federation.stages.base import Gather, Stage
from fedsim.federation.stages.gate import Gate, gate_among
from fedsim.federation.strategy import Federation, Server, Strategy
from fedsim.training.layout import Buffers


@dataclass(frozen=True)
class Coordinator:
    federation: Federation
    strategy: Strategy
    scheduler: Scheduler
    stages: tuple[Stage, ...]
    evaluator: Evaluator
    growth: tuple[Growth, ...] = ()

    def run_round(self, state: ServerState, nodes: Nodes) -> RoundResult:
        for growth in self.growth:
            if growth.after_round == state.round:
                state = growth.applied(state, self.initial_state(state.buffers), self.strategy)
        schedule = self.scheduler.schedule(state, nodes)
        for stage in self.stages:
            stage.begin_round(schedule.round, schedule.cohort)
        server = self.calls.view(schedule)
        with seeded(self.federation.seed, "server", schedule.round, device=self.evaluator.device):
            messages, score = (
                self.calls.instruct(server, schedule),
                self.evaluator.is_owed(state, nodes),
            )
            gather: Gather = partial(self.scheduler.gather, schedule, nodes, score=score)
            for stage in self.stages:
                gather = partial(stage.gather, gather, nodes)
            responses = gather(*messages)
            for stage in self.stages:
                responses = stage.receive(responses, state.model)
            outcome = self.scheduler.judge(schedule, responses)
            if responses.is_withheld and outcome is Outcome.UPDATED:
                outcome = Outcome.VOID
            outcome = self.gate.overrule(outcome)
            after = replace(state, round=schedule.round, in_flight=responses.in_flight)
            result = RoundResult(schedule, responses, outcome, after)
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

    def evaluate(
        self, state: ServerState, nodes: Nodes, is_new: bool = False
    ) -> tuple[dict[str, float], ServerState]:
        """The metrics, and the state with each client's score. See `Nodes.score_clients`."""
        scores = self.evaluator.evaluate(state, nodes)
        personal, state = PersonalEvaluator(self.evaluator, self.calls).evaluate(
            state, nodes, is_new
        )
        return scores | personal, state

    def _aggregate(self, server: Server, result: RoundResult) -> RoundResult:
        before, responses = result.state, result.responses
        replies = self.gate.replies(responses.reports, self.federation, server.round)
        aggregate = self.calls.aggregate(server, replies, before)
        merged = _merged(before.buffers, responses.reports)
        buffers = self.gate.buffers(merged, aggregate.model.detach(), server.round)
        if aggregate.buffers is not None:
            buffers = self.federation.layout.buffers_from(aggregate.buffers.reshape(-1))
        after = replace(
            before,
            model=aggregate.model.detach().double(),
            buffers=buffers,
            strategy=before.strategy | aggregate.keep,
            changed=torch.from_numpy(responses.accepted),
            changed_rows={n: v.detach().to(before.rows[n]) for n, v in aggregate.rows.items()},
            changed_floats=_own_floats(responses),
        )
        is_finite = after.model.to(self.federation.layout.dtype).sum().isfinite()
        outcome = Outcome.UPDATED if is_finite else Outcome.MODEL_NOT_FINITE
        return replace(result, outcome=outcome, state=after, strategy_log=aggregate.log)

    def _evaluate(self, result: RoundResult, nodes: Nodes) -> RoundResult:
        scores, state = self.evaluate(result.state, nodes, result.outcome is Outcome.UPDATED)
        is_finite = self.evaluator.has_finite_losses(scores)
        outcome = result.outcome if is_finite else Outcome.LOSS_NOT_FINITE
        metrics = scores | self.evaluator.positions(result.state)
        return replace(result, outcome=outcome, state=state, metrics=metrics)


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
