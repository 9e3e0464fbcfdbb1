"""Privacy on the server: it keeps the ledger, and shows the strategy only what epsilon covers."""

import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim.core.errors import abridge
from fedsim.federation.messages import Assignment, Broadcast, Report
from fedsim.federation.plan import Plan
from fedsim.federation.replies import Replies
from fedsim.federation.rounds import Outcome, Responses, RoundResult, Schedule
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.federation.stages.base import Exchange, ServerHalf, StageTerms, TrialRound
from fedsim.federation.stages.privacy import risk, views
from fedsim.federation.stages.privacy.ledger import Ledger
from fedsim.federation.stages.privacy.plan import PrivacyPlan
from fedsim.federation.strategy import Federation, Server, Tensors
from fedsim.training.layout import Buffers

logger = logging.getLogger(__name__)


class PrivacyServer(ServerHalf):
    occasional_metrics = ("epsilon", "secret_noise")

    def __init__(self, privacy: PrivacyPlan, plan: Plan, evaluator: Evaluator) -> None:
        self._privacy, self._ledger = privacy, Ledger(privacy)
        self.hides_cohort = privacy.secret_cohort
        self._risk_terms = risk.terms_of(privacy, plan.data, evaluator.held_out.get("test"))

    def terms(self, trial: TrialRound | None) -> StageTerms:
        if trial is not None and trial.withheld_logs:
            logger.warning(
                "The strategy's log of %s is withheld, because noise at the server does not cover "
                "it.",
                abridge(trial.withheld_logs),
            )
        if mixes_clients := trial is not None and trial.mixes_clients:
            logger.warning(
                "The strategy's update of a client depends on the others that train beside it, "
                "which epsilon does not allow for. Clients therefore train one at a time, which is "
                "slower."
            )
        return self._risk_terms | {
            "noise_multiplier": self._privacy.mechanism.noise_multiplier,
            "scales": self._privacy.mechanism.scales,
            "isolates_clients": mixes_clients,
        }

    def notes(self) -> dict[str, str]:
        return self._privacy.notes()

    def open(self, folder: Path) -> None:
        self._ledger.open(folder)

    def summary(self) -> dict[str, Any]:
        return self._ledger.summary()

    def strategy_calls(self, usual: StrategyCalls) -> StrategyCalls:
        return _PrivateCalls(usual.plan, self._privacy)

    def exchange(
        self,
        inner: Exchange,
        schedule: Schedule,
        nodes: Nodes,
        broadcast: Broadcast,
        assignment: Assignment,
    ) -> Responses:
        self._ledger.charge(schedule.round, schedule.cohort)
        responses = inner(broadcast, assignment)
        if self._privacy.mechanism.on_client:
            return responses
        return replace(responses, verdict=Outcome.UPDATED)  # an empty round looks like any other

    def end_round(self, result: RoundResult) -> RoundResult:
        result = risk.added_up(result) if self._risk_terms else result
        if not result.schedule.evaluates:
            return result
        return replace(result, metrics=result.metrics | self._ledger.spent(result.schedule.round))


class _PrivateCalls(StrategyCalls):
    def __init__(self, plan: Plan, privacy: PrivacyPlan) -> None:
        super().__init__(plan)
        self._privacy = privacy

    def replies(self, reports: list[Report], round: int) -> Replies:
        if self._privacy.mechanism.on_client:
            return super().replies(reports, round)
        kind = views.NoisySumOfSecretCohort if self._privacy.secret_cohort else views.NoisySum
        return kind(reports, self.plan.federation, self._privacy.mechanism, round)

    def _buffers(self, result: RoundResult, parameters: Tensor) -> Buffers:
        merged, public = super()._buffers(result, parameters), self._privacy.public_buffers
        return merged if public is None else public.renewed(parameters, merged, result.state.round)

    def _shown_federation(self, federation: Federation) -> Federation:
        return views.PrivateFederation(**_fields(federation))

    def _shown_server(self, server: Server) -> Server:
        is_secret = self._privacy.secret_cohort
        return views.ServerOfSecretCohort(**_fields(server)) if is_secret else server

    def _addressed(self, server: Server) -> Tensors:
        if not self._privacy.secret_cohort:
            return super()._addressed(server)
        # Everyone is addressed, so that what a client gets cannot depend on who else takes part.
        everyone = torch.arange(len(server.federation.sizes))
        addressed = super()._addressed(replace(server, clients=everyone))
        return {name: rows[server.clients] for name, rows in addressed.items()}


def _fields(instance: Federation | Server) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}
