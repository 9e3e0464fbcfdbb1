import torch
from pydantic import NonNegativeInt, PositiveInt

from fedsim import Aggregate, Replies, Server

from .neighbour_mixing import RobustRule


class Krum(RobustRule):
    """The server takes the step that lies closest to its neighbours.

    Of n steps, each is scored by its squared distances to the n - hostile - 2 nearest others. The
    server moves by the mean of the `chosen` steps with the lowest scores.

    Blanchard et al., "Machine Learning with Adversaries", NeurIPS 2017.
    """

    hostile: NonNegativeInt = 0
    """How many of a round's clients may be hostile (f)."""
    chosen: PositiveInt = 1
    """Above 1 it is Multi-Krum."""

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        steps = self.steps(replies)
        products = steps @ steps.T
        squares = products.diagonal()
        distances = (squares[:, None] + squares - 2 * products).fill_diagonal_(torch.inf)
        neighbours = max(1, len(steps) - self.hostile - 2)
        scores = distances.topk(neighbours, largest=False).values.sum(dim=1)
        best = scores.argsort(stable=True)[: self.chosen]
        return Aggregate(server.model + steps[best].mean(dim=0))
