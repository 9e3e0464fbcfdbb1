import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from fedsim import Cohort, LocalStep, Update

from .fedavg import FedAvg


class FedSAM(FedAvg):
    """FedAvg with sharpness-aware local steps, which seek flat minima.

    With g the gradient of the batch's loss at u, the optimiser gets that of the same batch at

        u + rho g / |g|

    and applies it at u. So a step takes two gradients.

    Caldarola, Caputo and Ciccone, "Improving Generalization in Federated Learning by Seeking Flat
    Minima", ECCV 2022; Qu et al., ICML 2022.
    """

    rho: NonNegativeFloat = 0.1
    """How far uphill the gradient is taken; 0 is FedAvg."""

    def uphill_gradient(self, step: LocalStep) -> Tensor:
        g = step.gradient()
        norms = g.norm(dim=1, keepdim=True)
        scales = torch.where(norms > 0, self.rho / norms, 0)
        return step.gradient(torch.addcmul(step.parameters, scales, g, out=g))

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        u = cohort.descend(z, rule=self.uphill_gradient if self.rho else None)
        return Update(send={"delta": u.sub_(z)})
