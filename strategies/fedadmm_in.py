from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedsim import Federation

from .admm_clients import Criterion, check_criterion, inexactness
from .fedadmm import FedADMM


class FedADMMIn(FedADMM):
    """FedADMM in which each client stops as soon as its local problem is solved well enough.

    With e(u) the gradient of the local objective on all the client's data, it stops before any
    epoch at which

        |e(u)| <= s_i |e(z)|,    s_i = 0.999 sqrt(2) / (sqrt(2) + sqrt(b_i / convexity))

    and at `client.epochs` in any case. The test's own gradients are logged as
    `criterion_evaluations`. With `criterion = "estimate"` there are none: a client stops after the
    epoch whose steps' mean gradient is at most s_i times that of its first epoch.

    Song, Wang and Zuazua, "FedADMM-InSa", Neural Networks 181 (2025), arXiv 2402.13989.
    """

    memory: NonNegativeFloat = 0.01
    """The weight of the previous model in the server's step (delta)."""
    convexity: PositiveFloat = 0.01
    """The losses' strong convexity constant (c). A larger one stops clients sooner."""
    criterion: Criterion | None = None
    """The paper's stopping test, which takes a pass over the data before each epoch, or an estimate
    from the epochs' own gradients, which needs plain SGD. Left out: "exact"."""

    takes_efforts = False

    def check(self, federation: Federation) -> dict[str, str]:
        check_criterion(self.criterion, federation.settings)
        return super().check(federation)

    def _estimates(self) -> bool:
        return self.criterion == "estimate"

    def tolerance(self, penalty: Tensor) -> Tensor:
        return inexactness(penalty, self.convexity)
