from typing import ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor

from fedsim import Aggregate, Cohort, Federation, Pull, Replies, Server, Strategy, Update


class FedDyn(Strategy):
    """Dynamic regularisation: a linear term moves each client's optimum to the common one.

    Client i keeps d_i, from 0, and has alpha_i = alpha / (N times its share of all samples). It
    descends from z along grad f_i(u) + alpha_i (d_i + u - z), and adds its step D_i to d_i. The
    server keeps h, from 0, and its means are not weighted:

        h <- h + sum_i D_i / N
        z <- z + mean_i D_i + h

    The metrics are of z, while the authors score averages of the clients' models.

    Acar et al., "Federated Learning Based on Dynamic Regularization", ICLR 2021.
    """

    alpha: PositiveFloat = 0.01
    """The strength of the regulariser."""

    _state_is_mean_over: ClassVar[str | None] = "clients"

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        return {"drift": torch.zeros_like(federation.start)}

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"drift": torch.zeros_like(start)}

    def broadcast(self, server: Server) -> dict[str, Tensor]:
        sizes = server.federation.sizes
        return {"mean_size": sizes.sum().double() / sizes.count_nonzero()}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        drift, scale = cohort.state["drift"], cohort.received["mean_size"] / cohort.sizes
        delta = cohort.descend(z, Pull(z - drift, self.alpha * scale)) - z
        # The scale cancels the weights by samples that the server's sums have.
        return Update(send={"scaled_delta": scale * delta}, keep={"drift": drift + delta})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        over_all = replies.sum("scaled_delta")
        mean = over_all * int(server.federation.sizes.count_nonzero()) / len(replies)
        drift = server.state["drift"] + over_all
        return Aggregate(server.model + mean + drift, keep={"drift": drift})
