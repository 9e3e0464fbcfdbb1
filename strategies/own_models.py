"""What the methods share in which every client keeps a model of its own."""

import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from fedsim import Aggregate, Cohort, Federation, Server, Strategy, Update


class OwnModels(Strategy):
    """Each client trains its own model x_i, and sends the step that it made.

    With one local step that is -lr grad f_i(x_i); with more, it stands in for that. The server
    holds the models, because Flower's nodes can reach each other only through it.
    """

    spread: NonNegativeFloat = 0.0
    """Each coordinate of a client's initial model is moved by up to this much, uniformly."""

    single_updates = True
    own_models = True

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        models = federation.start.to(federation.layout.dtype).repeat(len(federation.sizes), 1)
        if self.spread:
            generator = federation.generator("spread")
            models += torch.empty_like(models).uniform_(-1, 1, generator=generator) * self.spread
        return {"models": models}

    def address(self, server: Server) -> dict[str, Tensor]:
        return {"model": server.state["models"][server.clients]}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        x = cohort.received["model"]
        return Update(send={"step": cohort.descend(x).sub_(x)})


def brownian(server: Server, sigma: float, like: Tensor) -> Tensor:
    """sigma sqrt(lr) times standard normal noise."""
    noise = torch.empty_like(like).normal_(generator=server.generator("noise"))
    return noise.mul_(sigma * math.sqrt(server.lr))


def publish(
    server: Server, models: Tensor, model: Tensor | None = None, **keep: Tensor
) -> Aggregate:
    """Store `models`, and publish `model` or else their mean. Clients without data do not count."""
    has_data = server.federation.sizes > 0
    counted = models if has_data.all() else models[has_data]
    # Taken from one of them, the mean of equal models is exact.
    offsets = counted - counted[0]
    shift = offsets.mean(dim=0)
    consensus = torch.linalg.vector_norm(offsets.sub_(shift), dim=1).double().square().mean()
    return Aggregate(
        model=counted[0] + shift if model is None else model,
        keep={"models": models, **keep},
        log={"consensus_distance": consensus},
    )
