from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor

from fedsim import Aggregate, AsyncStrategy, Cohort, Pull, Replies, Server, Update


class FedAsync(AsyncStrategy):
    """The server mixes each client's model into its own as it arrives.

    A client descends on f_i(u) + mu/2 |u - z|^2, with z as it downloaded it. If the server has
    updated its model s times since,

        z <- (1 - alpha q(s)) z + alpha q(s) u

        "constant":  q = 1
        "power":     q = (1 + s)^-a
        "hinge":     q = 1 up to s = b, and then 1 / (a (s - b) + 1)

    A round is one arrival. With a larger `buffer_size` they are applied in turn, the oldest first.

    Limit: a round is one client's work, and the model stays close to the last client's, whatever
    its size. Where clients differ or their steps are noisy, it therefore settles above FedAvg's
    loss; lower `alpha` then.

    Xie, Koyejo and Gupta, "Asynchronous Federated Optimization", arXiv 1903.03934.
    """

    alpha: float = Field(0.6, gt=0, le=1)
    """The weight of a fresh model."""
    mu: NonNegativeFloat = 0.005
    """The strength of the proximal term."""
    discount: Literal["constant", "power", "hinge"] = "power"
    """How the weight falls with staleness."""
    decay: NonNegativeFloat | None = None
    """a. Left out: 0.5 for "power", and 10 for "hinge"."""
    hinge: NonNegativeInt = 6
    """b."""

    def unused_options(self) -> dict[str, str]:
        unused = {"constant": ["decay", "hinge"], "power": ["hinge"], "hinge": []}[self.discount]
        return dict.fromkeys(unused, f'strategy.discount is "{self.discount}"')

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        return Update(send={"model": cohort.descend(z, Pull(z, self.mu))})

    def weight(self, staleness: int) -> float:
        if self.discount == "hinge":
            slope = 10 if self.decay is None else self.decay
            return self.alpha / (slope * max(staleness - self.hinge, 0) + 1)
        power = 0 if self.discount == "constant" else 0.5 if self.decay is None else self.decay
        return float(self.alpha * (1 + staleness) ** -power)

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        z, models = server.model, replies.each("model")
        for row in replies.staleness.argsort(descending=True, stable=True):
            z = torch.lerp(z, models[row].double(), self.weight(int(replies.staleness[row])))
        return Aggregate(z)
