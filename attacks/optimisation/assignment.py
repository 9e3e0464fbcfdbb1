"""Pairing two sets of samples."""

import torch
from torch import Tensor

from fedsim.data.pairing import assign_nearest


def nearest(samples: Tensor, candidates: Tensor) -> Tensor:
    """A distinct candidate for each sample, such that the total squared error is least."""
    rows = (part.detach().flatten(1).double().cpu().numpy() for part in (samples, candidates))
    return torch.from_numpy(assign_nearest(*rows)).to(samples.device)
