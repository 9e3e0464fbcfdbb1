"""How far a round of local training carries a client along its gradient."""

import numpy as np
import torch
from torch import Tensor

from fedsim.training.settings import ClientSettings


def gradient_weight(steps: Tensor, momentum: float, nesterov: bool = False) -> Tensor:
    """The total weight of the gradients in so many steps of SGD, whose momentum starts at 0."""
    weight: Tensor = (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
    return steps + momentum * weight if nesterov else weight


def planned_weight(settings: ClientSettings, sizes: Tensor) -> Tensor:
    """That weight, in float64, for clients with `sizes` samples that take all their steps."""
    steps = settings.steps_of(sizes.numpy(force=True).astype(np.int64).ravel())
    weight = gradient_weight(torch.from_numpy(steps).double(), settings.momentum, settings.nesterov)
    return weight.view(sizes.shape).to(sizes.device)
