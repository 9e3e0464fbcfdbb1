"""The server's round: from one state to the next, without changing the first."""

import logging
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.data.samples import Samples
from fedsim.errors import abridge
from fedsim.federation.messages import Assignment, Broadcast, Report
from fedsim.federation.nodes import Nodes
from fedsim.federation.replies import Replies
from fedsim.federation.round_log import summarise
from fedsim.federation.settings import ServerSettings
from fedsim.federation.strategy import Federation, Server, Strategy, Tensors
from fedsim.randomness import Integers, seeded
from fedsim.training.layout import Buffers
from fedsim.training.model import Model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerState:
    """The server after `round` rounds."""

    round: int
    model: Tensor
    buffers: Buffers
    strategy: Tensors


@dataclass(frozen=True)
class Outcome:
    state: ServerState
    metrics: dict[str, Any]
    divergence: str | None = None
    """If set, why the round was of no use; `state` is then the one that it started from."""


@dataclass(frozen=True)
class Coordinator:
    federation: Federation
    strategy: Strategy
    settings: ServerSettings
    rounds: int
    model: Model
    held_out: dict[str, Samples]

    def initial_state(self, buffers: Buffers) -> ServerState:
        federation = replace(self.federation, start=self.federation.start.clone())
        with seeded(federation.seed, "server", 0):
            state = self.strategy.server_state(federation)
        return ServerState(0, self.federation.start, buffers, state)

    def play(self, before: ServerState, nodes: Nodes) -> Outcome:
        started = time.perf_counter()
        server = self._view(before)
        with seeded(self.federation.seed, "server", server.round, device=self.model.device):
            reports = self._collect(server, before, nodes)
            metrics = {"round": server.round, "lr": server.lr}
            metrics |= summarise(reports, self.settings.log_clients)
            after, divergence = self._aggregate(server, before, reports, metrics)
            if divergence is None and self.settings.evaluates(server.round, self.rounds):
                scores = self._evaluate(after, nodes)
                metrics |= scores
                if not all(map(math.isfinite, scores.values())):
                    divergence = "the new model's loss was not finite"
        metrics["seconds"] = time.perf_counter() - started
        return Outcome(before if divergence else after, metrics, divergence)

    def _view(self, state: ServerState) -> Server:
        federation, round = self.federation, state.round + 1
        cohort = self.settings.cohort(federation.seed, round, len(federation.sizes))
        return Server(
            federation=federation,
            round=round,
            lr=federation.settings.rate(round, self.rounds),
            clients=torch.from_numpy(cohort),
            model=state.model.clone(),
            state={name: value.clone() for name, value in state.strategy.items()},
        )

    def _collect(self, server: Server, before: ServerState, nodes: Nodes) -> list[Report]:
        cohort = server.clients.numpy()
        epochs = np.full(len(cohort), float(self.federation.settings.epochs))
        addressed = self._for_nodes(self.strategy.address(server))

        def assign(rows: Integers) -> Assignment:
            own = {name: values[rows] for name, values in addressed.items()}
            return Assignment(
                server.round, before.round, server.lr, cohort[rows], epochs[rows], own
            )

        return nodes.train(self._broadcast(before, self.strategy.broadcast(server)), cohort, assign)

    def _aggregate(
        self, server: Server, before: ServerState, reports: list[Report], metrics: dict[str, Any]
    ) -> tuple[ServerState, str | None]:
        replies = Replies(reports, self.federation.total_samples)
        rejected = metrics.get("rejected")
        if not len(replies):
            why = "no client's update was finite" if rejected else None
            return replace(before, round=server.round), why
        if rejected:
            logger.warning(
                "Round %d: rejected updates that are not finite, from client %s.",
                *(server.round, abridge(rejected)),
            )
        result = self.strategy.aggregate(server, replies)
        if result.model.shape != before.model.shape:
            raise ValueError(
                f"Aggregate.model has the shape {list(result.model.shape)}, and must have "
                f"{list(before.model.shape)}"
            )
        metrics |= {name: float(value) for name, value in result.log.items()}
        after = ServerState(
            round=server.round,
            model=result.model.detach().double(),
            buffers=_merge_buffers(before.buffers, [r for r in reports if r.weight]),
            strategy=before.strategy | result.keep,
        )
        finite = after.model.to(self.model.layout.dtype).sum().isfinite()
        return after, None if finite else "the new model was not finite"

    def _evaluate(self, state: ServerState, nodes: Nodes) -> dict[str, float]:
        broadcast = self._broadcast(state, {})
        scores = {
            split: [self.model.score(broadcast.parameters, state.buffers, samples)]
            for split, samples in self.held_out.items()
        }
        if self.settings.evaluate_clients or not scores:
            scores["train"] = nodes.score(broadcast)
        return {
            f"{split}_{name}": value
            for split, totals in scores.items()
            for name, value in self.model.metrics(*totals).items()
        }

    def _broadcast(self, state: ServerState, extras: Tensors) -> Broadcast:
        parameters = state.model.to(self.model.layout.dtype)
        return Broadcast(parameters, state.buffers, self._for_nodes(extras))

    def _for_nodes(self, tensors: Tensors) -> Tensors:
        dtype = self.model.layout.dtype
        return {n: t.to(dtype) if t.is_floating_point() else t for n, t in tensors.items()}


def _merge_buffers(before: Buffers, reports: list[Report]) -> Buffers:
    """Floats take the weighted mean, past any server optimiser; counters take the largest."""
    weight = sum(report.weight for report in reports)
    change = sum(report.buffers.floats.double() * (report.weight / weight) for report in reports)
    integers = torch.stack([report.buffers.integers for report in reports]).amax(dim=0)
    return Buffers((before.floats + change).to(before.floats.dtype), integers)
