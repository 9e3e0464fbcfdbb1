import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from fedsim import Aggregate, Federation, Replies, Server

from .fedavg import FedAvg


class FedAvgM(FedAvg):
    """FedAvg with momentum on the server.

    With D the cohort's mean update:

        v <- momentum v + D
        z <- z + server_lr v

    Limit: its steps are 1 / (1 - momentum) times as long as FedAvg's, and so is their noise. With
    small, skewed cohorts or many local steps it settles at a higher loss; lower `server_lr` then.
    Momentum also amplifies the values that top-k delays, and diverges if it sends very few.

    Hsu, Qi and Brown, "Measuring the Effects of Non-Identical Data Distribution for Federated
    Visual Classification", arXiv 1909.06335.
    """

    momentum: float = Field(0.9, ge=0, lt=1)
    """The server's momentum."""
    server_lr: PositiveFloat = 1.0
    """The server's learning rate."""

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        return {"velocity": torch.zeros_like(federation.start)}

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        velocity = self.momentum * server.state["velocity"] + replies.mean("delta")
        return Aggregate(server.model + self.server_lr * velocity, keep={"velocity": velocity})
