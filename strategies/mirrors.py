"""Mirror maps: from the dual variable, on which steps act, to the model."""

from typing import Literal

import torch
from torch import Tensor

from .matrices import power, times

Mirror = Literal["euclidean", "simplex", "positive", "preconditioned"]


def to_model(mirror: Mirror, duals: Tensor, preconditioner: Tensor) -> Tensor:
    if mirror == "simplex":
        return duals.softmax(dim=1)
    if mirror == "positive":
        return duals.exp()
    return times(power(preconditioner, -1), duals) if mirror == "preconditioned" else duals


def to_dual(mirror: Mirror, models: Tensor, preconditioner: Tensor) -> Tensor:
    """Invert `to_model`. A start outside the positive orthant is taken as the dual itself."""
    if mirror in ("simplex", "positive"):
        return torch.where((models > 0).all(), models.log(), models)
    return times(preconditioner, models) if mirror == "preconditioned" else models
