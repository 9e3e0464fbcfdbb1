import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from fedsim import Aggregate, Federation, Replies, Server

from .fedavg import FedAvg


class FedAdam(FedAvg):
    """FedAvg with Adam on the server.

    With D the cohort's mean update, from m = 0 and v = tau^2:

        m <- beta1 m + (1 - beta1) D
        v <- beta2 v + (1 - beta2) D^2
        z <- z + server_lr m / (sqrt(v) + tau)

    Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
    """

    server_lr: PositiveFloat = 0.01
    """The server's learning rate."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of the first moment."""
    beta2: float = Field(0.99, ge=0, lt=1)
    """The decay of the second moment."""
    tau: PositiveFloat = 0.001
    """The degree of adaptivity: updates much smaller than this are not scaled up."""
    bias_correction: bool = False
    """Start v at 0, and divide m and v by 1 - beta^t as Adam does. The paper does neither."""

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return self.beta2 * v + (1 - self.beta2) * squared

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        zeros = torch.zeros_like(federation.start)
        v = zeros if self.bias_correction else zeros + self.tau**2
        return {"m": zeros, "v": v, "steps": torch.tensor(0)}

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        delta, steps = replies.mean("delta"), server.state["steps"] + 1
        m = self.beta1 * server.state["m"] + (1 - self.beta1) * delta
        v = self.second_moment(server.state["v"], delta.square())
        keep = {"m": m, "v": v, "steps": steps}
        if self.bias_correction:
            m, v = m / (1 - self.beta1 ** int(steps)), v / (1 - self.beta2 ** int(steps))
        return Aggregate(server.model + self.server_lr * m / (v.sqrt() + self.tau), keep)
