"""The server's round: from one state to the next, without changing the first."""

import logging
import math
import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fedsim.core.errors import abridge
from fedsim.core.randomness import Integers, seeded
from fedsim.federation.messages import (
    OWN_BUFFERS,
    PACES,
    STRATEGY_LOG,
    Assignment,
    Broadcast,
    Report,
)
from fedsim.federation.replies import Replies
from fedsim.federation.schedulers.clock import Clock
from fedsim.federation.schedulers.efforts import Efforts
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.metric_names import MetricNames
from fedsim.federation.server.nodes import Answers, Nodes
from fedsim.federation.server.round_log import summarise
from fedsim.federation.server.state import ServerState
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.federation.settings import ServerSettings
from fedsim.federation.stages.gate import Gate
from fedsim.federation.stages.privacy.accounting import membership_advantage
from fedsim.federation.stages.privacy.plan import Privacy
from fedsim.federation.stages.privacy.risk import RELATIVE_ENTROPY
from fedsim.federation.strategy import Federation, Server, Strategy, Tensors
from fedsim.training.layout import Buffers

logger = logging.getLogger(__name__)

_RISK = "fedsim.risk"


@dataclass(frozen=True)
class Outcome:
    state: ServerState
    metrics: dict[str, Any]
    attachments: Tensors
    counts: bool
    """Whether the clients' replies went into `state`."""
    late_scores: dict[str, float]
    """Metrics of the round before, where clients evaluate a round late."""
    divergence: str | None
    """If set, why the round was of no use; `state` is then the one that it started from."""


@dataclass(frozen=True)
class Coordinator:
    federation: Federation
    strategy: Strategy
    settings: ServerSettings
    rounds: int
    evaluator: Evaluator
    privacy: Privacy | None
    efforts: Efforts | None
    clock: Clock | None

    @property
    def _dtype(self) -> torch.dtype:
        return self.federation.layout.dtype

    @cached_property
    def _gate(self) -> Gate:
        return Gate() if self.privacy is None else self.privacy.gate

    @cached_property
    def calls(self) -> StrategyCalls:
        return StrategyCalls(self.strategy, self.federation, self._gate)

    @cached_property
    def _names(self) -> MetricNames:
        reserved = {"seconds", "local_loss", "dropped", "rejected", "void", "clients"}
        reserved |= set() if self.clock is None else {"client_seconds"}
        reserved |= set() if self.privacy is None else {"epsilon", "secret_noise"}
        return MetricNames(reserved | self.evaluator.metric_names())

    def initial_state(self, buffers: Buffers) -> ServerState:
        federation = self.federation
        with seeded(federation.seed, "server", 0):
            state, rows = self.calls.initial_state()
        if self.strategy.own_models:
            rows[OWN_BUFFERS] = buffers.floats.repeat(len(federation.sizes), 1)
        return ServerState(0, self.federation.start, buffers, state, rows)

    def play(self, before: ServerState, nodes: Nodes) -> Outcome:
        started = time.perf_counter()
        server, evaluator = self.view(before, self.cohort(before.round + 1)), self.evaluator
        owed = nodes.are_devices and evaluator.asks_clients and self.strategy.shares_model
        owed = owed and before.round > 0 and self.settings.evaluates(before.round, self.rounds)
        with seeded(self.federation.seed, "server", server.round, device=evaluator.model.device):
            answers = self._ask(nodes, *self.instructions(server, before), owed)
            reports = answers.reports
            attachments = {name: value for r in reports for name, value in r.attachments.items()}
            metrics: dict[str, Any] = {"round": server.round, "lr": server.lr}
            metrics |= {} if self.clock is None else {"simulated_seconds": 0.0}
            deadline = self.settings.deadline or math.inf
            metrics |= summarise(answers, self.settings.log_clients, deadline)
            if self.efforts is not None:
                trained = np.concatenate([np.empty(0, np.int64), *(r.clients for r in reports)])
                late = metrics.get("dropped", {}).get("late", [])
                metrics |= self.efforts.metrics(server.round, np.setdiff1d(trained, late))
            after, divergence = self._aggregate(server, before, reports, metrics)
            after = self._add_risk(after, attachments, metrics)
            if divergence is None and self.settings.evaluates(server.round, self.rounds):
                can_wait = nodes.are_devices and server.round < self.rounds
                scores = evaluator.evaluate(after, None if can_wait else nodes)
                metrics |= scores | evaluator.positions(after)
                if not all(map(math.isfinite, scores.values())):
                    divergence = "the new model's loss was not finite"
        metrics["seconds"] = time.perf_counter() - started
        counts = divergence is None and "void" not in metrics
        return Outcome(
            before if divergence else after,
            self._names.resolve(metrics),
            attachments,
            counts,
            evaluator.pool(answers.scores),
            divergence,
        )

    def assess_start(self, state: ServerState, nodes: Nodes) -> dict[str, Any]:
        """The one line of metrics of a run without rounds."""
        started = time.perf_counter()
        scores = self.evaluator.evaluate(state, nodes)
        return {"round": 0, **scores, "seconds": time.perf_counter() - started}

    def cohort(self, round: int) -> Integers:
        return self.settings.cohort(self.federation.seed, round, len(self.federation.sizes))

    def online(self, round: int) -> Integers:
        """Those of the cohort that are asked to train."""
        clients = self.cohort(round)
        return clients if self.clock is None else clients[~self.clock.offline(round, clients)]

    def view(self, state: ServerState, cohort: Integers) -> Server:
        lr = self.federation.settings.rate(state.round + 1, max(self.rounds, 1))
        return self.calls.view(state, lr, cohort)

    def instructions(self, server: Server, before: ServerState) -> tuple[Broadcast, Assignment]:
        cohort = server.clients.numpy().copy()
        epochs = np.full(len(cohort), float(self.federation.settings.epochs))
        if self.efforts is not None:
            epochs = self.efforts.epochs(server.round, cohort)
        addressed = self._for_nodes(self.calls.address(server))
        if self.strategy.own_models:
            addressed[OWN_BUFFERS] = before.rows[OWN_BUFFERS][cohort]
        extras = self._for_nodes(self.calls.broadcast(server))
        broadcast = Broadcast(before.model.to(self._dtype), before.buffers, extras)
        assignment = Assignment(server.round, server.lr, cohort, epochs, addressed)
        return broadcast, assignment

    def _ask(
        self, nodes: Nodes, broadcast: Broadcast, assignment: Assignment, score: bool
    ) -> Answers:
        if self.clock is None:
            return nodes.train(broadcast, assignment, score)
        clients = assignment.clients
        offline = self.clock.offline(assignment.round, clients)
        timed = replace(
            assignment, addressed=assignment.addressed | {PACES: self.clock.paces(clients)}
        )
        answers = nodes.train(broadcast, timed.select(np.flatnonzero(~offline)), score)
        dropped = {"offline": clients[offline].tolist()} if offline.any() else {}
        return replace(answers, dropped=dropped)

    def _aggregate(
        self, server: Server, before: ServerState, reports: list[Report], metrics: dict[str, Any]
    ) -> tuple[ServerState, str | None]:
        replies = self._gate.replies(reports, self.federation, server.round)
        rejected = metrics.get("rejected")
        # Real devices that did not answer may yet have good updates; simulated ones do not.
        if not replies and rejected and (self.clock is not None or "dropped" not in metrics):
            return before, "no client's update was finite"
        if rejected:
            logger.warning(
                "Round %d: rejected updates that are not finite, from client %s.",
                *(server.round, abridge(rejected)),
            )
        cohort = int(self.federation.sizes[server.clients].count_nonzero())
        quorum = max(1, min(self.settings.quorum, cohort))
        if not self._gate.counts_every_round and len(replies) < quorum:
            if self.clock is not None and "late" in metrics.get("dropped", {}):
                logger.warning("Round %d is void: too few met server.deadline.", server.round)
            metrics["void"] = True
            return replace(before, round=server.round), None
        result = self.calls.aggregate(server, replies, before)
        metrics |= {STRATEGY_LOG + name: value for name, value in result.log.items()}
        merged = _merge_buffers(before.buffers, [report for report in reports if report.weight])
        rows = result.rows | _own_buffers(reports)
        after = ServerState(
            round=server.round,
            model=result.model.detach().double(),
            buffers=self._gate.buffers(before.buffers, merged),
            strategy=before.strategy | result.keep,
            rows=before.rows,
            changed=torch.from_numpy(_accepted(reports)),
            changes={n: v.detach().to(before.rows[n]) for n, v in rows.items()},
        )
        finite = after.model.to(self._dtype).sum().isfinite()
        return after, None if finite else "the new model was not finite"

    def _add_risk(
        self, state: ServerState, attachments: Tensors, metrics: dict[str, Any]
    ) -> ServerState:
        if self.privacy is None or self.privacy.settings.risk_client is None:
            return state
        zero = torch.zeros((), dtype=torch.float64)
        total = state.strategy.get(_RISK, zero) + attachments.get(RELATIVE_ENTROPY, zero)
        metrics["risk_relative_entropy"] = float(total)
        metrics["risk_advantage"] = membership_advantage(float(total))
        return replace(state, strategy=state.strategy | {_RISK: total})

    def _for_nodes(self, tensors: Tensors) -> Tensors:
        return {n: t.to(self._dtype) if t.is_floating_point() else t for n, t in tensors.items()}


def _accepted(reports: list[Report]) -> Integers:
    accepted = (report.clients[report.accepted] for report in reports)
    return np.sort(np.concatenate([np.empty(0, np.int64), *accepted]))


def _own_buffers(reports: list[Report]) -> Tensors:
    """Where clients have models of their own, unless the gate has withheld their buffers."""
    if not any(OWN_BUFFERS in report.singles for report in reports):
        return {}
    return {OWN_BUFFERS: Replies(reports, 1).each(OWN_BUFFERS)}


def _merge_buffers(before: Buffers, reports: list[Report]) -> Buffers:
    """Floats take the weighted mean, past any server optimiser; counters take the largest."""
    if not reports:
        return before
    weight = sum(report.weight for report in reports)
    change = sum(report.buffers.floats.double() * (report.weight / weight) for report in reports)
    integers = torch.stack([report.buffers.integers for report in reports]).amax(dim=0)
    floats = (before.floats + change).to(before.floats.dtype)
    return Buffers(floats, integers if len(integers) else before.integers)
