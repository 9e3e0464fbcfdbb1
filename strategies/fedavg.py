from torch import Tensor

from fedsim import Aggregate, Cohort, Replies, Server, Strategy, Update


class FedAvg(Strategy):
    """Federated averaging: the mean of the cohort's locally trained models.

    Each client descends on its own loss from the server's model z to u_i. With n_i samples,

        z <- z + sum_i n_i (u_i - z) / sum_i n_i

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data",
    AISTATS 2017.
    """

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        return Update(send={"delta": cohort.descend(z).sub_(z)})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        return Aggregate(model=server.model + replies.mean("delta"))
