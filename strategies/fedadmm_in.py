import math

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from .fedadmm import FedADMM


class FedADMMIn(FedADMM):
    """FedADMM in which each client stops as soon as its local problem is solved well enough.

    With e(u) the gradient of the local objective on all the client's data, it stops before any
    epoch at which

        |e(u)| <= s_i |e(z)|,    s_i = 0.999 sqrt(2) / (sqrt(2) + sqrt(b_i / convexity))

    and at `client.epochs` in any case. The test's own gradients are logged as
    `criterion_evaluations`.

    Song, Wang and Zuazua, "FedADMM-InSa", Neural Networks 181 (2025), arXiv 2402.13989.
    """

    memory: NonNegativeFloat = 0.01
    """The weight of the previous model in the server's step (delta)."""
    convexity: PositiveFloat = 0.01
    """The losses' strong convexity constant (c). A larger one stops clients sooner."""

    takes_efforts = False

    def tolerance(self, penalty: Tensor) -> Tensor:
        return 0.999 * math.sqrt(2) / (math.sqrt(2) + (penalty / self.convexity).sqrt())
