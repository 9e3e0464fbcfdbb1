from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from fedsim import Aggregate, Cohort, Federation, Pull, Replies, Server, Strategy, Update
from fedsim.training.settings import ClientSettings

from .local_work import planned_weight

_DAMPING = 0.4


class FedDyn(Strategy):
    """Dynamic regularisation: a linear term moves each client's optimum to the common one.

    Client i, with the share a_i of all samples, keeps d_i, from 0. It descends from z along
    grad f_i(u) + alpha_i (d_i + u - z), and adds its step D_i to d_i. With means that are weighted
    by a_i alpha_i, the server sets

        z <- z + the cohort's mean of D_i + all clients' mean of d_i

    The paper has alpha_i = alpha / (N a_i), so that those means are not weighted. The d_i act as a
    momentum of 1 - alpha_i lr K_i, for K_i local steps. Close to 1, that carries the weights far
    past the optimum, so by default alpha_i = 0.4 / (lr K_i).

    The metrics are of z, while the authors score averages of the clients' models.

    Acar et al., "Federated Learning Based on Dynamic Regularization", ICLR 2021.
    """

    alpha: PositiveFloat | None = None
    """The strength of the regulariser; the authors take 0.01. Left out: it follows from each
    client's steps and the round's learning rate."""

    def server_state_is_mean_over(self) -> Literal["samples", "clients"]:
        return "samples" if self.alpha is None else "clients"

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        return {"drift": torch.zeros_like(federation.start)}

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"drift": torch.zeros_like(start)}

    def broadcast(self, server: Server) -> dict[str, Tensor]:
        return {"mean_size": _mean_size(server.federation)}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        drift, settings = cohort.state["drift"], cohort.settings
        scale = self._scales(settings, cohort.sizes, cohort.received["mean_size"]).to(z)
        alpha, decay = self.alpha or _DAMPING / cohort.lr, self._decay(settings, cohort.lr)
        delta = cohort.descend(z, Pull(z.sub(drift, alpha=decay), alpha * scale)) - z
        renewed = drift.add(delta, alpha=1 / decay)
        return Update(send={"scaled_delta": scale * delta}, keep={"drift": renewed})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        federation, step = server.federation, replies.sum("scaled_delta")
        decay = self._decay(federation.settings, server.lr)

        def weight(sizes: Tensor) -> Tensor:
            scales = self._scales(federation.settings, sizes.clamp(min=1), _mean_size(federation))
            return (sizes * scales).sum() / federation.total_samples

        drift = server.state["drift"] + step / decay
        model = (
            server.model + step / weight(replies.sizes) + decay * drift / weight(federation.sizes)
        )
        return Aggregate(model, keep={"drift": drift})

    def _scales(self, settings: ClientSettings, sizes: Tensor, mean_size: Tensor) -> Tensor:
        """Each alpha_i, up to a common factor."""
        return mean_size / sizes.double() if self.alpha else 1 / planned_weight(settings, sizes)

    def _decay(self, settings: ClientSettings, lr: float) -> float:
        """Where alpha_i rises as the rate falls, d_i shrinks so that their product lasts."""
        return 1.0 if self.alpha else lr / settings.lr


def _mean_size(federation: Federation) -> Tensor:
    return federation.sizes.sum().double() / federation.sizes.count_nonzero()
