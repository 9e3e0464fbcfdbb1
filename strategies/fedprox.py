from pydantic import NonNegativeFloat
from torch import Tensor

from fedsim import Cohort, Pull, Update

from .fedavg import FedAvg


class FedProx(FedAvg):
    """FedAvg with local training held near the server's model.

    Each client descends on f_i(u) + mu/2 |u - z|^2.

    Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020.
    """

    mu: NonNegativeFloat = 0.01
    """The strength of the proximal term; 0 is FedAvg."""

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        u = cohort.descend(z, Pull(toward=z, strength=self.mu))
        return Update(send={"delta": u - z})
