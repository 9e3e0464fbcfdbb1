"""What a sample of the clients holds, and how well the final model serves each of them."""

import math
from typing import Any

import numpy as np
import torch

from fedsim.core.randomness import Integers, choose, hashed, seeded
from fedsim.core.tensor_groups import group
from fedsim.experiments.runs.experiment import Experiment
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.personal_evaluator import LATEST_SCORES, worst_tenth
from fedsim.federation.server.state import ServerState

_MOST_CLIENTS = 1000
# Scoring stops after this many samples, or in a long run after this share of its gradients.
_SCORED_SAMPLES, _SHARE_OF_WORK = 10_000, 0.1
# For a large model, fewer: as many as have this many bytes of activations.
_SCORED_BYTES = 4 * 10**9


def survey(
    experiment: Experiment, state: ServerState, nodes: Nodes | None, work: int, status: str
) -> dict[str, Any]:
    """The content of population.json; nothing where the clients' data is not the server's."""
    coordinator, seed = experiment.coordinator, experiment.scenario.seed
    evaluator, plan = coordinator.evaluator, experiment.plan
    is_private = experiment.scenario.privacy is not None and not evaluator.reads_client_data
    sizes = plan.federation.sizes.numpy()
    if is_private or plan.on_devices or len(sizes) < 2 or experiment.spec.kind == "objective":
        return {}
    clients = choose(min(len(sizes), _MOST_CLIENTS), len(sizes), seed, "survey")
    found: dict[str, Any] = {"population": len(sizes), "client": clients.tolist()}
    if experiment.sites:
        found["site"] = [experiment.sites[client] for client in clients]
    found["samples"] = sizes[clients].tolist()
    if (
        experiment.spec.classes
        and experiment.spec.has_labels
        and experiment.scenario.privacy is None
    ):
        found["labels"] = label_counts(experiment, clients).tolist()
    for metric, each in group(state.stages, LATEST_SCORES).items():
        known = (float(each[client]) if client < len(each) else math.nan for client in clients)
        found[f"personal_{metric}"] = [None if math.isnan(value) else value for value in known]
    needs = plan.requirements
    is_served_here = plan.has_global_model and not (
        needs.has_personal_models and needs.shares_model
    )
    if status == "completed" and is_served_here and nodes and not evaluator.client_parts:
        order = clients[np.argsort(hashed(seed, "scored", clients))]
        before = sizes[order].cumsum() - sizes[order]
        affordable = _SCORED_BYTES / coordinator.evaluator.model.traits.bytes_per_example
        budget = max(min(_SCORED_SAMPLES, affordable), _SHARE_OF_WORK * work)
        with seeded(seed, "survey", device=coordinator.evaluator.model.device):
            chosen = order[(before < budget) & (sizes[order] > 0)].tolist()
            scores = {client: _score(experiment, state, nodes, client) for client in chosen}
        for metric in next(iter(scores.values()), {}):
            found[metric] = [scores.get(client, {}).get(metric) for client in found["client"]]
    return found


def tails(population: dict[str, Any]) -> dict[str, float]:
    """For the summary: the clients' plain mean, and the mean of their worst tenth."""
    for metric in ("accuracy", "rmse", "loss"):
        if values := [value for value in population.get(metric, []) if value is not None]:
            each = torch.tensor(values, dtype=torch.float64)
            return {
                f"clients_{metric}": float(each.mean()),
                f"worst_tenth_{metric}": worst_tenth(metric, each),
            }
    return {}


def label_counts(experiment: Experiment, clients: Integers) -> Integers:
    data, classes = experiment.setup.data, len(experiment.spec.classes)
    labels = data.samples.labels.numpy()
    own = (
        data.indices[start : start + size]
        for start, size in zip(*data.locate(clients), strict=True)
    )
    return np.array([np.bincount(labels[rows], minlength=classes) for rows in own])


def _score(
    experiment: Experiment, state: ServerState, nodes: Nodes, client: int
) -> dict[str, float]:
    evaluator = experiment.coordinator.evaluator
    parameters, buffers = state.model, state.buffers
    if not experiment.plan.requirements.shares_model:
        models = experiment.coordinator.client_models
        ((parameters, buffers),) = models.whole(state, nodes, np.array([client]))
    samples = experiment.setup.data.share(np.array([client])).samples
    model = evaluator.whole_model(parameters, buffers)
    return evaluator.model.task.metrics(evaluator.backend.score(*model, samples))
