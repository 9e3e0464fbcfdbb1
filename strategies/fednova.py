from pydantic import NonNegativeFloat
from torch import Tensor

from fedsim import (
    Aggregate,
    Cohort,
    Federation,
    InputError,
    Pull,
    Replies,
    Server,
    Strategy,
    Update,
)

from .local_work import gradient_weight


class FedNova(Strategy):
    """Normalised averaging: a client that takes more steps does not count for more.

    Client i takes t_i steps, in whose sum D_i / lr its gradients have the total weight

        a_i = t_i                                          under plain SGD
        a_i = (t_i - m (1 - m^t_i) / (1 - m)) / (1 - m)    with momentum m
        a_i = t_i + m times that                           with Nesterov's
        a_i = (1 - (1 - lr mu)^t_i) / (lr mu)              with the proximal term mu/2 |u - z|^2

    With p_i its share of the cohort's samples,

        z <- z + T sum_i p_i D_i / a_i,    T = sum_i p_i a_i, or with mu, sum_i p_i t_i

    Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
    Optimization", NeurIPS 2020.
    """

    mu: NonNegativeFloat = 0.0
    """The strength of the proximal term."""

    def check(self, federation: Federation) -> dict[str, str]:
        if federation.settings.optimizer != "sgd":
            raise InputError(
                "client.optimizer: FedNova needs steps that are sums of gradients, and Adam's are "
                'not. Set client.optimizer = "sgd".'
            )
        if self.mu and federation.settings.momentum:
            raise InputError(
                "strategy.mu: FedNova takes momentum or a proximal term, not both. Set one to 0."
            )
        return {}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        delta = cohort.descend(z, Pull(z, self.mu) if self.mu else None) - z
        t, local, shrink = cohort.steps.double(), cohort.settings, cohort.lr * self.mu
        if shrink:
            a = (1 - (1 - shrink) ** t) / shrink
        else:
            a = gradient_weight(t, local.momentum, local.nesterov)
        return Update(send={"direction": delta.div_(a.to(z)), "length": t if self.mu else a})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        return Aggregate(server.model + replies.mean("length") * replies.mean("direction"))
