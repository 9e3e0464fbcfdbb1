"""Scoring the model that serves each client, on that client's own samples."""

import torch
from torch import Tensor

from fedsim.core.tensor_groups import flatten
from fedsim.federation.cohort import Cohort
from fedsim.federation.messages import OWN_MODEL, ClientScores
from fedsim.federation.node.chunk import Chunk
from fedsim.federation.strategy import Strategy
from fedsim.federation.strategy_kinds import PersonalStrategy


def personal_scores(strategy: Strategy, chunk: Chunk, z: Tensor) -> ClientScores:
    """On the parts that the clients hold out, or without any on their training samples."""
    training, buffers = chunk.training, None
    model = chunk.received.pop(OWN_MODEL, z)
    if isinstance(strategy, PersonalStrategy):
        found = strategy.personal_model(Cohort(training, chunk.state, chunk.received), z)
        model, buffers = found if isinstance(found, tuple) else (found, None)
        if not isinstance(model, Tensor):
            raise TypeError("personal_model must return parameters, or parameters and buffers")
    data = training.trainer.data
    parts = data.held_out or {"train": data}
    totals = {split: training.scores(model, buffers, part) for split, part in parts.items()}
    return {"clients": torch.from_numpy(training.clients), **flatten(**totals)}
