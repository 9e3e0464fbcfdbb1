import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fedsim import Aggregate, Federation, Replies, Server

from .neighbour_mixing import RobustRule


class CentredClipping(RobustRule):
    """The clients' steps x_i are clipped around the server's last step v, and averaged.

    v starts at 0 and lasts from round to round:

        v <- v + mean_i (x_i - v) min(1, radius / |x_i - v|)
        z <- z + v

    The log has the share of the steps that were `clipped`.

    Karimireddy, He and Jaggi, "Learning from History for Byzantine Robust Optimization", ICML 2021.
    """

    radius: PositiveFloat | None = None
    """tau. Left out: the median of the distances |x_i - v|. The authors' 100 is meant for
    gradients, and would seldom clip a step."""
    iterations: PositiveInt = 1
    """How often the rule is applied in a round."""

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        return {"centre": torch.zeros_like(federation.start)}

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        steps, v = self.steps(replies), server.state["centre"]
        for _ in range(self.iterations):
            distances = (offsets := steps - v).norm(dim=1)
            radius = self.radius or distances.median()
            factors = torch.where(distances > radius, radius / distances, 1)
            v = v + factors @ offsets / len(steps)
        return Aggregate(
            server.model + v, {"centre": v}, {"clipped": (factors < 1).double().mean()}
        )
