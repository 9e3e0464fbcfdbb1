import torch
from pydantic import PositiveInt
from torch import Tensor

from fedsim import (
    Aggregate,
    Cohort,
    Federation,
    InputError,
    Replies,
    SelectingStrategy,
    Server,
    Update,
)


class PowerOfChoice(SelectingStrategy):
    """FedAvg on the clients that the model serves worst, out of a random few.

    The server draws d candidates without replacement, in proportion to their samples. Each reports
    its training loss at z, and the `server.clients_per_round` highest train. Ties break at random,
    and the mean of the steps is not weighted.

    Cho, Wang and Joshi, "Towards Understanding Biased Client Selection in Federated Learning",
    AISTATS 2022.
    """

    polled: PositiveInt | None = None
    """How many candidates (d). Left out: twice the cohort."""

    def check(self, federation: Federation) -> dict[str, str]:
        cohort = federation.cohort_size
        if (self.polled or cohort) < cohort:
            raise InputError(
                f"strategy.polled: a cohort of {cohort:,} cannot be chosen from {self.polled:,} "
                "candidates. Raise it, or lower server.clients_per_round."
            )
        if cohort >= federation.sizes.count_nonzero():
            return {"selection": "none, since all train: set server.clients_per_round"}
        return {}

    def candidates(self, server: Server) -> Tensor:
        sizes = server.federation.sizes[server.clients].double()
        count = min(self.polled or 2 * server.federation.cohort_size, len(sizes))
        return server.clients[sizes.multinomial(count, generator=server.generator("candidates"))]

    def poll(self, cohort: Cohort, z: Tensor) -> dict[str, Tensor]:
        return {"loss": cohort.loss(z)[:, 0]}

    def select(self, server: Server, answers: dict[str, Tensor]) -> Tensor:
        shuffled = torch.randperm(len(server.clients), generator=server.generator("ties"))
        worst_first = shuffled[answers["loss"][shuffled].argsort(descending=True, stable=True)]
        return server.clients[worst_first[: server.federation.cohort_size]]

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        # The division cancels the weights by samples that the server's means have.
        return Update(send={"scaled_delta": cohort.descend(z).sub_(z).div_(cohort.sizes)})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        return Aggregate(
            server.model + replies.mean("scaled_delta") * replies.sizes.double().mean()
        )
