"""The base of the methods in which every client keeps a model of its own."""

import math
from collections.abc import Iterable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from fedsim import Aggregate, Cohort, Federation, Replies, Server, Strategy, Update

_BLOCK_VALUES = 2**20


class OwnModels(Strategy):
    """Each client trains its own model x_i, and sends the step that it made.

    With one local step that is -lr grad f_i(x_i); with more, it stands in for that. The server
    holds the models, because Flower's nodes can reach each other only through it.
    """

    spread: NonNegativeFloat = 0.0
    """Each coordinate of a client's initial model is moved by up to this much, uniformly."""

    single_updates = True
    own_models = True

    def server_rows(self, federation: Federation) -> dict[str, Tensor]:
        models = federation.start.to(federation.layout.dtype).repeat(len(federation.sizes), 1)
        if self.spread:
            generator = federation.generator("spread")
            models += torch.empty_like(models).uniform_(-1, 1, generator=generator) * self.spread
        return {"models": models}

    def address(self, server: Server) -> dict[str, Tensor]:
        return {"model": server.rows("models", server.clients)}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        return local_step(cohort)


def local_step(cohort: Cohort) -> Update:
    x = cohort.received["model"]
    return Update(send={"step": cohort.descend(x).sub_(x)})


def brownian(server: Server, sigma: float, like: Tensor) -> Tensor:
    """sigma sqrt(lr) times standard normal noise."""
    noise = torch.empty_like(like).normal_(generator=server.generator("noise"))
    return noise.mul_(sigma * math.sqrt(server.lr))


def publish(
    server: Server, replies: Replies, models: Tensor, model: Tensor | None = None, **rows: Tensor
) -> Aggregate:
    """Store the replying clients' new `models`, and publish `model` or else the mean of all.

    Clients without data do not count. So that a round's work follows its cohort, the mean and the
    variance are updated, and recomputed only as often as a client takes part.
    """
    everyone = server.federation.sizes.nonzero()[:, 0]
    if len(models) == len(everyone):
        mean, variance = _moments([models], models[0], len(everyone))
    else:
        if "mean" in server.state and server.round % math.ceil(len(everyone) / len(models)):
            mean, variance = server.state["mean"], server.state["variance"]
        else:
            blocks = everyone.split(1 + _BLOCK_VALUES // models.shape[1])
            first = server.rows("models", everyone[:1])[0]
            mean, variance = _moments(
                (server.rows("models", b) for b in blocks), first, len(everyone)
            )
        before = server.rows("models", replies.clients)
        moves = models - before
        shift = moves.sum(dim=0).double() / len(everyone)
        growth = 2 * before.sub_(mean.to(before)).mul_(moves).sum() + moves.square_().sum()
        variance = (variance + growth / len(everyone) - shift @ shift).clamp(min=0)
        mean = mean + shift
    return Aggregate(
        model=mean if model is None else model,
        keep={"mean": mean, "variance": variance},
        log={"consensus_distance": variance},
        rows={"models": models, **rows},
    )


def _moments(blocks: Iterable[Tensor], origin: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The models' mean, and mean squared distance to it. From one of them, equal ones are exact."""
    total, squares = (
        torch.zeros(len(origin), dtype=torch.float64),
        torch.zeros((), dtype=torch.float64),
    )
    for block in blocks:
        offsets = block - origin
        total += offsets.sum(dim=0)
        squares += torch.linalg.vector_norm(offsets, dim=1).double().square().sum()
    shift = total / count
    return origin + shift, (squares / count - shift @ shift).clamp(min=0)
