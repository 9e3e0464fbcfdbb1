"""Measuring how well each client is served, on its own samples."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.core.directions import direction_of
from fedsim.core.tensor_groups import flatten, group
from fedsim.data.samples import ClientData
from fedsim.federation.messages import ClientRows, joined_rows
from fedsim.federation.server.client_models import ClientModels
from fedsim.federation.server.evaluator import PERSONAL_PREFIXES, Evaluator
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState
from fedsim.training.tasks import added

LATEST_SCORES = "fedsim.personal"
"""The group of `ServerState.stages` with each client's latest score on its test part, or NaN."""


@dataclass(frozen=True)
class PersonalEvaluator:
    evaluator: Evaluator
    models: ClientModels

    def evaluate(
        self, state: ServerState, nodes: Nodes, is_new: bool
    ) -> tuple[dict[str, float], ServerState]:
        """The metrics, and the state with the clients' scores. See `Nodes.score_clients`."""
        evaluator = self.evaluator
        are_busy = nodes.are_devices and evaluator.plan.requirements.is_asynchronous
        if not evaluator.client_splits or (are_busy and state.round < evaluator.plan.rounds):
            return {}, state
        if evaluator.pooled_parts:
            scores = {
                split: self._of_pooled(state, p) for split, p in evaluator.pooled_parts.items()
            }
            found = {"clients": torch.arange(len(next(iter(scores.values()))["count"]))}
            found |= flatten(**scores)
        else:
            clients = np.flatnonzero(evaluator.plan.federation.sizes.numpy())
            found = joined_rows(nodes.score_clients(*self.models.instruct(state, clients), is_new))
        metrics: dict[str, float] = {}
        for split in evaluator.client_splits:
            totals = group(found, split)
            if "loss" not in totals:  # no device answered
                continue
            pooled = evaluator.model.task.metrics({n: float(v.sum()) for n, v in totals.items()})
            name, each = _headline(totals)
            figures = pooled | (
                {} if split == "train" else _spread(name, each[totals["count"] > 0])
            )
            metrics |= {f"{PERSONAL_PREFIXES[split]}_{n}": value for n, value in figures.items()}
            if split == "test":
                latest = each.new_full((int(found["clients"].max()) + 1,), math.nan)
                latest[found["clients"]] = each
                state = replace(state, stages=state.stages | {f"{LATEST_SCORES}/{name}": latest})
        return metrics, state

    def _of_pooled(self, state: ServerState, part: ClientData) -> ClientRows:
        """Pooled data has no clients to ask."""
        model, backend = (
            self.evaluator.whole_model(state.model, state.buffers),
            self.evaluator.backend,
        )
        own = (part.samples[part.rows_of(client)[0]] for client in part.clients[:, None])
        totals = [backend.score(*model, samples) if len(samples) else added([]) for samples in own]
        names = dict.fromkeys(name for one in totals for name in one)
        return {n: torch.tensor([t.get(n, 0) for t in totals], dtype=torch.float64) for n in names}


def worst_tenth(metric: str, values: Tensor) -> float:
    """The mean over the tenth of the clients that are served worst."""
    direction = direction_of(metric)
    assert direction is not None, metric
    ordered = values.sort(descending=direction == "lower").values
    return float(ordered[: math.ceil(len(values) / 10)].mean())


def _headline(totals: ClientRows) -> tuple[str, Tensor]:
    """Each client's accuracy, or else its error or its loss."""
    if "accuracy" not in totals and "squared_error" in totals:
        return "rmse", (totals["squared_error"] / totals["count"]).sqrt()
    name = "accuracy" if "accuracy" in totals else "loss"
    return name, totals[name] / totals["count"]


def _spread(name: str, each: Tensor) -> dict[str, float]:
    return {f"{name}_mean": float(each.mean()), f"{name}_worst_tenth": worst_tenth(name, each)}
