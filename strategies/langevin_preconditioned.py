import math
from collections.abc import Callable
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedsim import Aggregate, Cohort, Federation, InputError, Replies, Server, Update

from .matrices import Matrix, positive_definite, power, times
from .own_models import OwnModels, publish

_MAX_PARAMETERS_FOR_HESSIAN = 20
_DIFFERENCE = 1e-4


class PreconditionedLangevin(OwnModels):
    """Langevin dynamics with a constant or an inverse-Hessian preconditioner K.

    Each client moves on its own:

        x <- x + lr (-K grad f(x) + noise^2/2 div K) + noise sqrt(lr) K^(1/2) xi

    "hessian" is K = (H^2 + regularization^2 I)^(-1/2), which is positive at saddles too. H and
    div K come from central differences of the gradient, 4 d^2 + 2 d of them for d parameters.

    Limit: nothing ties the clients together, so each samples its own loss. Their mean, which is
    the published model, is good only where they all have the same.

    Girolami and Calderhead, "Riemann Manifold Langevin and Hamiltonian Monte Carlo Methods",
    Journal of the Royal Statistical Society B 73 (2011).
    """

    noise: NonNegativeFloat = 0.01
    """The deviation of the noise (sigma); sqrt(2) samples exp(-f)."""
    preconditioner: Literal["hessian"] | Matrix = 1.0
    """K: "hessian", a number, a diagonal or a matrix."""
    regularization: PositiveFloat = 1.0
    """For "hessian", the least curvature that is assumed."""

    def unused_options(self) -> dict[str, str]:
        if self.preconditioner == "hessian":
            return {}
        return {"regularization": 'strategy.preconditioner is not "hessian"'}

    def check(self, federation: Federation) -> dict[str, str]:
        size, exact = len(federation.start), federation.layout.dtype == torch.float64
        if not isinstance(self.preconditioner, str):
            positive_definite(self.preconditioner, size, "strategy.preconditioner")
        elif size > _MAX_PARAMETERS_FOR_HESSIAN or not exact:
            raise InputError(
                'strategy.preconditioner: "hessian" needs a float64 model of at most '
                f"{_MAX_PARAMETERS_FOR_HESSIAN} parameters. Give a constant one instead."
            )
        return {}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        x = cohort.received["model"]

        def inverse_hessian(at: Tensor) -> Tensor:
            hessian = _jacobian(cohort.gradient, at).nan_to_num()
            hessian = (hessian + hessian.mT) / 2
            floor = self.regularization**2 * torch.eye(at.shape[1]).to(at)
            return power(hessian @ hessian + floor, -0.5)

        drift: Tensor | float = 0.0
        if isinstance(self.preconditioner, str):
            k = inverse_hessian(x)
            if self.noise:
                divergence = torch.einsum("cijj->ci", _jacobian(inverse_hessian, x))
                drift = cohort.lr * self.noise**2 / 2 * divergence
        else:
            k = positive_definite(self.preconditioner, x.shape[1], "strategy.preconditioner").to(x)
        noise = self.noise * math.sqrt(cohort.lr) * times(power(k, 0.5), cohort.normal("noise"))
        return Update(send={"step": times(k, cohort.descend(x) - x) + drift + noise})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        x = server.rows("models", replies.clients)
        return publish(server, replies, x + replies.each("step"))


def _jacobian(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    """Central differences along each parameter, as a new last axis."""
    shifts = _DIFFERENCE * torch.eye(at.shape[1]).to(at)
    differences = [function(at + shift) - function(at - shift) for shift in shifts]
    return torch.stack(differences, dim=-1) / (2 * _DIFFERENCE)
