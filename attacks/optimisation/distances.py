"""Distances between a simulated update and the observed one, each a list of tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

_TINY = 1e-30


def inner(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    return torch.stack([a.flatten() @ b.flatten() for a, b in zip(left, right, strict=True)]).sum()


def relative_squared(found: Sequence[Tensor], target: Sequence[Tensor]) -> Tensor:
    """The squared error over the target's squared norm. Unscaled, it is too small for Adam."""
    errors = [a - b for a, b in zip(found, target, strict=True)]
    return inner(errors, errors) / inner(target, target).clamp(min=_TINY)


def cosine(found: Sequence[Tensor], target: Sequence[Tensor]) -> Tensor:
    """1 - cos, which ignores the scale that clipping and the unknown path change."""
    lengths = [inner(part, part).clamp(min=_TINY).sqrt() for part in (found, target)]
    return 1 - inner(found, target) / lengths[0] / lengths[1]
