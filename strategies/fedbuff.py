from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim import Aggregate, AsyncStrategy, Cohort, Replies, Server, Update


class FedBuff(AsyncStrategy):
    """Buffered asynchrony: the server steps whenever K updates have arrived.

    Each client sends its step D_i from the model that it downloaded. If the server has updated
    its model s_i times since,

        z <- z + server_lr / K sum_i (1 + s_i)^-decay D_i

    Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", AISTATS 2022.
    """

    buffer_size: PositiveInt = 10
    """How many updates the server collects for a step (K)."""
    server_lr: PositiveFloat = 1.0
    """The server's learning rate."""
    decay: NonNegativeFloat = 0.5
    """How fast an update's weight falls with its staleness."""

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        return Update(send={"delta": cohort.descend(z).sub_(z)})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        deltas, weights = replies.each("delta"), (1 + replies.staleness.double()) ** -self.decay
        step = (weights.to(deltas) @ deltas).double() / len(replies)
        return Aggregate(server.model + self.server_lr * step)
