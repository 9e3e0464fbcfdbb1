"""Nearest-neighbour mixing, and the base of the robust rules that can come after it."""

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from fedsim import Replies

from .fedavg import FedAvg


class RobustRule(FedAvg):
    """FedAvg's clients, under a server that trusts neither their steps nor their sample counts."""

    mixing: NonNegativeInt | None = None
    """With this number f of hostile clients in a round, each of the n steps is first replaced by
    the mean of its n - f nearest (nearest-neighbour mixing). Left out: they are not mixed."""

    single_updates = True
    buffer_rule = "median"

    def steps(self, replies: Replies) -> Tensor:
        steps = replies.each("delta").double()
        return steps if self.mixing is None else mixed(steps, self.mixing)


def mixed(steps: Tensor, hostile: int) -> Tensor:
    """Each row becomes the mean of its n - f nearest, itself included.

    Allouah et al., "Fixing by Mixing", AISTATS 2023.
    """
    distances, count = torch.cdist(steps, steps).fill_diagonal_(-1), max(len(steps) - hostile, 1)
    nearest = distances.argsort(dim=1, stable=True)[:, :count]
    return torch.zeros_like(distances).scatter_(1, nearest, 1 / count) @ steps
