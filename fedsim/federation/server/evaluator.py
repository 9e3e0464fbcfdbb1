"""Measuring the server's model, and the clients' own where they have them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.named_sets import can_name_a_set
from fedsim.core.randomness import Integers, choose
from fedsim.data.samples import ClientData, SampleStore
from fedsim.federation.messages import Broadcast, Scores
from fedsim.federation.plan import Plan
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState
from fedsim.federation.server.whole_set_metrics import WholeSetMetrics
from fedsim.training.backends.base import Backend
from fedsim.training.layout import Buffers
from fedsim.training.model import Model
from fedsim.training.tasks import added

_MOST_LOGGED_PARAMETERS = 3
_METRICS = ("loss", "accuracy", "rmse", "gap", "perplexity")
# How metrics on each part of the clients' own samples begin.
PERSONAL_PREFIXES = {"test": "personal", "validation": "personal_validation", "train": "train"}


@dataclass(frozen=True)
class Evaluator:
    plan: Plan
    backend: Backend
    held_out: dict[str, SampleStore]
    client_parts: tuple[str, ...] = ()
    """The splits that each client holds out."""
    pooled_parts: dict[str, ClientData] = field(default_factory=dict)
    """Those, where the clients' training samples are pooled."""
    whole_set_metrics: WholeSetMetrics | None = None

    @property
    def model(self) -> Model:
        return self.backend.model

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def test_sets(self) -> list[str]:
        """The names of the further ones."""
        return list(filter(can_name_a_set, self.held_out))

    @property
    def asks_clients(self) -> bool:
        """Whether the server's models are scored on all that the nodes hold, pooled."""
        has_nothing_else = not (self.held_out or self.client_parts)
        return self.plan.has_global_model and (
            self.plan.server.evaluate_clients or has_nothing_else
        )

    @property
    def client_splits(self) -> tuple[str, ...]:
        """On which each client scores the model that serves it; see `PersonalEvaluator`."""
        return self.client_parts or (() if self.plan.has_global_model else ("train",))

    @property
    def reads_client_data(self) -> bool:
        return self.asks_clients or bool(self.client_splits)

    def whole_model(self, parameters: Tensor, buffers: Buffers) -> tuple[Tensor, Buffers]:
        return self.plan.sharing.whole_model(parameters.to(self.model.layout.dtype), buffers)

    def metric_names(self) -> set[str]:
        """Those that an evaluation may give."""
        # Where the server holds nothing out, devices may.
        splits = [*(self.held_out or ["validation", "test"]), *["train"] * self.asks_clients]
        personal = [PERSONAL_PREFIXES[split] for split in self.client_splits]
        names = {f"{split}_{name}" for split in splits + personal for name in _METRICS}
        names |= {
            f"{s}_{n}_{of}" for s in personal for n in _METRICS for of in ("mean", "worst_tenth")
        }
        names |= {f"own_{name}" for name in names if self.plan.requirements.evaluates_own_models}
        is_drawn = len(self.plan.federation.start) <= _MOST_LOGGED_PARAMETERS
        return names | ({"position", "positions"} if is_drawn else set())

    def is_owed(self, state: ServerState, nodes: Nodes) -> bool:
        """Whether devices have yet to evaluate this model, which they do while they train on it."""
        is_due = state.round > 0 and self.plan.server.evaluates(state.round, self.plan.rounds)
        return (
            is_due
            and nodes.are_devices
            and self.asks_clients
            and self.plan.requirements.shares_model
        )

    def evaluate(
        self, state: ServerState, sampled: list[tuple[Tensor, Buffers]], nodes: Nodes | None
    ) -> dict[str, float]:
        """`sampled` has the models of the `sampled_clients`."""
        if not self.plan.has_global_model:
            return {}
        if nodes is not None and nodes.are_devices and state.round < self.plan.rounds:
            nodes = None  # see `is_owed`
        own = [self._measure(*model, nodes) for model in sampled]
        means = {name: fmean(scores[name] for scores in own) for name in own[0]} if own else {}
        if own and not self.plan.requirements.shares_model:
            return means
        shared = self._measure(state.model, state.buffers, nodes)
        return shared | {f"own_{name}": value for name, value in means.items()}

    def has_finite_losses(self, metrics: dict[str, float]) -> bool:
        """A metric of the user's may be undefined, which is no divergence."""
        names = metrics.keys() & self.metric_names() - {"position", "positions"}
        return all(math.isfinite(metrics[name]) for name in names)

    def positions(
        self, state: ServerState, sampled: list[tuple[Tensor, Buffers]]
    ) -> dict[str, Any]:
        """The parameters themselves, where there are so few that they can be drawn."""
        if len(state.model) > _MOST_LOGGED_PARAMETERS or not self.plan.sharing.is_whole:
            return {}
        own = [parameters.tolist() for parameters, _ in sampled]
        shared = {"position": state.model.tolist()} if self.plan.requirements.sends_buffers else {}
        return shared | ({"positions": own} if own else {})

    def surface(self, points: Tensor) -> Tensor:
        """An analytic objective's mean over the clients, at each of `points`."""
        terms, counts = self.held_out["test"].labels.cpu().unique(dim=0, return_counts=True)
        values = torch.zeros(len(points), dtype=points.dtype)
        for term, count in zip(terms, counts, strict=True):
            values += count * self.model.task.losses(points, term.expand(len(points), -1))
        return values / int(counts.sum())

    @cached_property
    def sampled_clients(self) -> Integers:
        """Those whose own models are evaluated on the server's samples."""
        if not (self.plan.requirements.evaluates_own_models and self.plan.has_global_model):
            return np.empty(0, np.int64)
        with_data = self.plan.federation.sizes.nonzero()[:, 0]
        count = min(self.plan.server.evaluate_models, len(with_data))
        chosen = choose(count, len(with_data), self.plan.federation.seed, "evaluated models")
        return with_data[chosen].numpy()

    def _measure(
        self, parameters: Tensor, buffers: Buffers, nodes: Nodes | None
    ) -> dict[str, float]:
        parameters, task = parameters.to(self.model.layout.dtype), self.model.task
        whole = self.whole_model(parameters, buffers)
        scores: list[Scores] = []
        further: dict[str, float] = {}
        for split, samples in self.held_out.items():
            batches: Iterable[tuple[Any, Tensor]]
            batches = self.backend.predictions(*whole, samples)
            if self.whole_set_metrics is not None:
                batches = list(batches)
                found = self.whole_set_metrics(task, batches)
                further |= {f"{split}_{name}": value for name, value in found.items()}
            with torch.no_grad():
                scores.append({split: added(task.score(*batch) for batch in batches)})
        if self.asks_clients and nodes is not None:
            scores += nodes.score(Broadcast(parameters, buffers, {}))
        return further | self.pool(scores)

    def pool(self, scores: list[Scores]) -> dict[str, float]:
        splits = dict.fromkeys(split for own in scores for split in own)
        return {
            f"{split}_{name}": value
            for split in splits
            for name, value in self.model.task.metrics(
                *(s[split] for s in scores if split in s)
            ).items()
        }
