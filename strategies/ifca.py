import torch
from pydantic import PositiveInt
from torch import Tensor

from fedsim import Aggregate, Cohort, Federation, Part, PersonalStrategy, Replies, Server, Update


class IFCA(PersonalStrategy):
    """Iterative clustering: the server has k models, and each client takes the one that suits it.

    A client downloads all k, and trains or is served by that of the least loss on its training
    samples. Each model becomes the mean of its returns, weighted by samples; one without any stays.
    The other k - 1 start as the initial model with each tensor's entries shuffled. The saved model
    is the one that most samples chose in the last round.

    Ghosh et al., "An Efficient Framework for Clustered Federated Learning", NeurIPS 2020.
    """

    clusters: PositiveInt = 2
    """How many models (k); 1 is FedAvg."""
    shuffle: list[str] | None = None
    """Patterns that name the layers in which the models differ at first, such as a pretrained
    model's head. Left out: all."""

    single_updates = True
    has_global_model = False

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        """The server's own model is the first of the k."""
        start, generator = federation.start, federation.generator("clusters")
        differs = federation.mask(~Part() if self.shuffle is None else Part(*self.shuffle))
        tensors = [tensor.flatten() for tensor in federation.split(start).values()]
        models = start.repeat(self.clusters - 1, 1)
        for model in models:
            drawn = torch.cat([t[torch.randperm(len(t), generator=generator)] for t in tensors])
            model[differs] = drawn[differs]
        return {"models": models, "buffers": federation.buffers.repeat(self.clusters, 1)}

    def broadcast(self, server: Server) -> dict[str, Tensor]:
        return {"models": server.state["models"], "buffers": server.state["buffers"][1:]}

    def choice(self, cohort: Cohort, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each client's cluster, with its parameters and buffers."""
        models = torch.cat([z[None], cohort.received["models"]])
        buffers = torch.cat([cohort.buffers[:1], cohort.received["buffers"]])
        losses = torch.cat([cohort.loss(*model) for model in zip(models, buffers, strict=True)], 1)
        best = losses.nan_to_num(torch.inf).argmin(dim=1)
        return best, models[best], buffers[best]

    def personal_model(self, cohort: Cohort, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.choice(cohort, z)[1:]

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        cluster, start, buffers = self.choice(cohort, z)
        step = cohort.descend(start, buffers=buffers) - start
        return Update(send={"cluster": cluster, "step": step, "buffers": buffers})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        weights = (replies.each("cluster") == torch.arange(self.clusters)[:, None]) * replies.sizes
        totals = weights.sum(dim=1, keepdim=True)
        shares, order = weights.double() / totals.clamp(min=1), (-totals[:, 0]).argsort(stable=True)
        models = torch.cat([server.model[None], server.state["models"]])
        models = (models + shares @ replies.each("step").double())[order]
        buffers = (shares @ replies.each("buffers")).where(totals > 0, server.state["buffers"])[
            order
        ]
        keep, log = {"models": models[1:], "buffers": buffers}, {"clusters": totals.count_nonzero()}
        return Aggregate(models[0], keep, {**log}, buffers=buffers[0])
