from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from fedsim import Aggregate, Cohort, Federation, InputError, Replies, Server, Strategy, Update

from .local_work import gradient_weight


class Scaffold(Strategy):
    """SCAFFOLD: control variates cancel each client's drift.

    Client i takes K steps of size lr from z to u along grad f_i - c_i + c, then renews c_i:

        "steps" (the paper's option II):     c_i <- c_i - c + (z - u) / (K lr)
        "gradient" (option I):               c_i <- grad f_i(z)

    With momentum, K is the total weight of the gradients in those steps, as in FedNova. The
    gradient at z goes stale as a client moves on, so "gradient" collapses where momentum, Adam or
    many steps carry it far.

    The server moves z by server_lr times the cohort's mean update, and keeps c = sum_i a_i c_i
    over all clients, where a_i is a client's share of the samples.

    Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning",
    ICML 2020.
    """

    server_lr: PositiveFloat = 1.0
    """The server's learning rate."""
    control: Literal["steps", "gradient"] | None = None
    """How a control is renewed. Left out: "steps"."""

    def check(self, federation: Federation) -> dict[str, str]:
        if self.control != "gradient" and federation.settings.optimizer != "sgd":
            raise InputError(
                "client.optimizer: SCAFFOLD's controls need steps that are sums of gradients, and "
                'Adam\'s are not. Set client.optimizer = "sgd". strategy.control = "gradient" '
                "takes Adam, but is stable only with a few steps a round."
            )
        return {}

    def server_state_is_mean_over(self) -> Literal["samples", "clients"]:
        return "samples"

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        return {"control": torch.zeros_like(federation.start)}

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"control": torch.zeros_like(start)}

    def broadcast(self, server: Server) -> dict[str, Tensor]:
        return {"control": server.state["control"]}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        own, common = cohort.state["control"], cohort.received["control"]
        delta = cohort.descend(z, linear=common - own).sub_(z)
        if self.control != "gradient":
            local = cohort.settings
            weight = gradient_weight(cohort.steps, local.momentum, local.nesterov)
            change = torch.addcdiv(-common, delta, weight * cohort.lr, value=-1)
            renewed = own.add_(change)
        else:
            renewed = cohort.gradient(z)
            change = torch.sub(renewed, own, out=own)
        return Update(send={"delta": delta, "control": change}, keep={"control": renewed})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        return Aggregate(
            model=server.model + self.server_lr * replies.mean("delta"),
            keep={"control": server.state["control"] + replies.sum("control")},
        )
