"""What a sample of the clients holds, and how well the final model serves each of them."""

import math
from statistics import fmean
from typing import Any

import numpy as np

from fedsim.core.randomness import Integers, choose, hashed, seeded
from fedsim.experiments.runs.experiment import Experiment
from fedsim.federation.server.state import ServerState

_MOST_CLIENTS = 1000
# Scoring stops after this many samples, or in a long run after this share of its gradients.
_SCORED_SAMPLES, _SHARE_OF_WORK = 10_000, 0.1
# For a large model, fewer: as many as have this many bytes of activations.
_SCORED_BYTES = 4 * 10**9


def survey(experiment: Experiment, state: ServerState, work: int, status: str) -> dict[str, Any]:
    """The content of population.json; nothing where the clients' data is not the server's."""
    coordinator, seed = experiment.coordinator, experiment.scenario.seed
    is_private = experiment.scenario.privacy is not None and not coordinator.evaluator.asks_clients
    sizes = coordinator.federation.sizes.numpy()
    if is_private or experiment.remote or len(sizes) < 2 or experiment.spec.kind == "objective":
        return {}
    clients = choose(min(len(sizes), _MOST_CLIENTS), len(sizes), seed, "survey")
    found: dict[str, Any] = {"population": len(sizes), "client": clients.tolist()}
    found["samples"] = sizes[clients].tolist()
    if (
        experiment.spec.classes
        and experiment.spec.has_labels
        and experiment.scenario.privacy is None
    ):
        found["labels"] = label_counts(experiment, clients).tolist()
    if status == "completed":
        order = clients[np.argsort(hashed(seed, "scored", clients))]
        before = sizes[order].cumsum() - sizes[order]
        affordable = _SCORED_BYTES / coordinator.evaluator.model.traits.bytes_per_example
        budget = max(min(_SCORED_SAMPLES, affordable), _SHARE_OF_WORK * work)
        with seeded(seed, "survey", device=coordinator.evaluator.model.device):
            chosen = order[(before < budget) & (sizes[order] > 0)].tolist()
            scores = {client: _score(experiment, state, client) for client in chosen}
        for metric in next(iter(scores.values()), {}):
            found[metric] = [scores.get(client, {}).get(metric) for client in found["client"]]
    return found


def tails(population: dict[str, Any]) -> dict[str, float]:
    """For the summary: the clients' plain mean, and the mean of their worst tenth."""
    for metric in ("accuracy", "rmse", "loss"):
        if values := [value for value in population.get(metric, []) if value is not None]:
            worst = sorted(values, reverse=metric != "accuracy")[: math.ceil(len(values) / 10)]
            return {f"clients_{metric}": fmean(values), f"worst_tenth_{metric}": fmean(worst)}
    return {}


def label_counts(experiment: Experiment, clients: Integers) -> Integers:
    data, classes = experiment.setup.data, len(experiment.spec.classes)
    labels = data.samples.labels.numpy()
    own = (
        data.indices[start : start + size]
        for start, size in zip(*data.locate(clients), strict=True)
    )
    return np.array([np.bincount(labels[rows], minlength=classes) for rows in own])


def _score(experiment: Experiment, state: ServerState, client: int) -> dict[str, float]:
    backend = experiment.coordinator.evaluator.backend
    shared = experiment.scenario.strategy.shares_model
    parameters, buffers = (state.model, state.buffers) if shared else state.own_model(client)
    samples = experiment.setup.data.share(np.array([client])).samples
    return backend.model.task.metrics(backend.score(parameters, buffers, samples))
