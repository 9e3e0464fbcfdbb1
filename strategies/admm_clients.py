"""The clients' side of ADMM, which all its variants share."""

import math
from typing import Literal

from torch import Tensor

from fedsim import Cohort, InputError, Pull
from fedsim.training.settings import ClientSettings

Criterion = Literal["exact", "estimate"]


def solve_locally(
    cohort: Cohort, z: Tensor, penalty: Tensor, tolerance: Tensor | None, estimate: bool
) -> Tensor:
    """From z, descend on f_i(u) - <l_i, u - z> + b_i/2 |u - z|^2, where l_i is the stored dual."""
    pull, linear = Pull(z, penalty.to(z.dtype)), -cohort.state["dual"]
    return cohort.descend(z, pull, linear=linear, tolerance=tolerance, estimate=estimate)


def inexactness(penalty: Tensor, convexity: float) -> Tensor:
    """The factor by which the gradient of that objective must shrink for a client to stop."""
    return 0.999 * math.sqrt(2) / (math.sqrt(2) + (penalty / convexity).sqrt())


def check_criterion(criterion: Criterion | None, settings: ClientSettings) -> None:
    if criterion == "estimate" and not settings.is_plain_sgd:
        raise InputError(
            "strategy.criterion: with momentum, Adam or clipping, an epoch's steps do not add "
            'up to its gradients. Do without those, or set strategy.criterion = "exact".'
        )
