import torch
from pydantic import PositiveFloat, PositiveInt

from fedsim import Aggregate, Replies, Server

from .neighbour_mixing import RobustRule

_SETTLED = 1e-7
_EXACT = "donot_use_mm_for_euclid_dist"


class GeometricMedian(RobustRule):
    """The server steps to the point with the least sum of distances to the clients' steps x_i.

    From their mean, Weiszfeld's iteration repeats

        v <- sum_i b_i x_i / sum_i b_i,    b_i = 1 / max(smoothing, |x_i - v|)

    until v has settled. The authors' four iterations would not shake off a huge outlier.

    Pillutla, Kakade and Harchaoui, "Robust Aggregation for Federated Learning", IEEE Transactions
    on Signal Processing 70 (2022).
    """

    iterations: PositiveInt = 200
    """The most that are taken."""
    smoothing: PositiveFloat = 1e-5
    """The least distance (nu)."""

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        steps = self.steps(replies)
        v = steps.mean(dim=0)
        for _ in range(self.iterations):
            distances = torch.cdist(steps, v[None], compute_mode=_EXACT)[:, 0]
            weights = distances.clamp_(min=self.smoothing).reciprocal()
            before, v = v, weights @ steps / weights.sum()
            if (v - before).norm() <= _SETTLED * distances.min():
                break
        return Aggregate(server.model + v)
