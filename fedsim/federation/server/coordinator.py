"""A round on the server: from one state to the next, without changing the first."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

from fedsim.core.randomness import seeded
from fedsim.federation.messages import Assignment, Broadcast
from fedsim.federation.plan import Plan
from fedsim.federation.rounds import Outcome, Responses, RoundResult, Schedule
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.best_round import BestRound
from fedsim.federation.server.client_models import ClientModels
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.growth import Growth
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.personal_evaluator import PersonalEvaluator
from fedsim.federation.server.state import ServerState
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.federation.stages.base import Exchange, ServerHalf


@dataclass(frozen=True)
class Coordinator:
    plan: Plan
    scheduler: Scheduler
    halves: tuple[ServerHalf, ...]
    """The server halves, in the order of their stages."""
    evaluator: Evaluator
    best_round: BestRound | None = None
    growth: tuple[Growth, ...] = ()

    def run_round(self, state: ServerState, nodes: Nodes) -> RoundResult:
        schedule = self.scheduler.schedule(self._grown(state), nodes)
        server, device = self.calls.view(schedule), self.evaluator.device
        with seeded(self.plan.federation.seed, "server", schedule.round, device=device):
            responses = self._exchange(schedule, nodes, *self.calls.instruct(server, schedule))
            outcome = responses.verdict or self.scheduler.judge(schedule, responses)
            after = replace(schedule.start, round=schedule.round, in_flight=responses.in_flight)
            result = RoundResult(schedule, responses, outcome, after)
            if outcome is Outcome.UPDATED:
                result = self.calls.aggregate(server, result)
            if schedule.evaluates and not result.outcome.is_divergence:
                result = self._evaluated(result, nodes)
        for half in self.halves:
            result = half.end_round(result)
        return result

    def is_finished(self, state: ServerState) -> bool:
        stops_early = self.best_round is not None and self.best_round.is_out_of_patience(state)
        return stops_early or state.round == self.plan.rounds

    def to_save(self, state: ServerState) -> ServerState:
        """The state whose model is the run's result."""
        return state if self.best_round is None else self.best_round.to_save(state)

    def evaluate(
        self, state: ServerState, nodes: Nodes, is_new: bool = False
    ) -> tuple[dict[str, float], ServerState]:
        """The metrics, and the state with each client's score. See `Nodes.score_clients`."""
        own = self.client_models.whole(state, nodes, self.evaluator.sampled_clients, is_new)
        scores = self.evaluator.evaluate(state, own, nodes)
        positions = self.evaluator.positions(state, own) if state.round else {}
        personal = PersonalEvaluator(self.evaluator, self.client_models)
        of_clients, state = personal.evaluate(state, nodes, is_new)
        return scores | of_clients | positions, state

    @cached_property
    def calls(self) -> StrategyCalls:
        calls = StrategyCalls(self.plan)
        for half in self.halves:
            calls = half.strategy_calls(calls)
        return calls

    @property
    def client_models(self) -> ClientModels:
        return ClientModels(self.plan, self.calls)

    @property
    def hides_cohort(self) -> bool:
        return any(half.hides_cohort for half in self.halves)

    def _grown(self, state: ServerState) -> ServerState:
        for growth in self.growth:
            if growth.after_round == state.round:
                initial = self.calls.initial_state(state.buffers)
                state = growth.applied(state, initial, self.plan.requirements)
        return state

    def _exchange(
        self, schedule: Schedule, nodes: Nodes, broadcast: Broadcast, assignment: Assignment
    ) -> Responses:
        score = self.evaluator.is_owed(schedule.start, nodes)
        needs = self.plan.requirements
        if not score:
            broadcast = broadcast.without(
                parameters=not needs.reads_model,
                floats=needs.own_models or not needs.sends_buffers,
                integers=not needs.sends_buffers,
            )
        exchange: Exchange = partial(self.scheduler.gather, schedule, nodes, score=score)
        for half in reversed(self.halves):
            exchange = partial(half.exchange, exchange, schedule, nodes)
        return exchange(broadcast, assignment)

    def _evaluated(self, result: RoundResult, nodes: Nodes) -> RoundResult:
        scores, state = self.evaluate(result.state, nodes, result.outcome is Outcome.UPDATED)
        if self.best_round is not None:
            state = self.best_round.noted(state, scores)
        is_finite = self.evaluator.has_finite_losses(scores)
        outcome = result.outcome if is_finite else Outcome.LOSS_NOT_FINITE
        return replace(result, outcome=outcome, state=state, metrics=scores)
