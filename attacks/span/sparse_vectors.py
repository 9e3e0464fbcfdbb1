"""Sparse, non-negative vectors in a subspace: images on black, and the outputs of a ReLU.

A mixture of two such vectors has fewer zeros than either, so the sparsest are the samples.
"""

import torch
from torch import Tensor

_STARTS_PER_VECTOR, _MOST_STARTS = 16, 512
_ITERATIONS = 40
_NEAR_SMOOTHING, _LAST_SMOOTHING = 0.04, 1e-3
_MOST_WORK = 2**32
_NEGATIVE_WEIGHT = 10
_BLOCK_VALUES = 2**22
_INDEPENDENT = 0.15
_ZERO = 0.02  # of a vector's root mean square


def random_starts(dimensions: int, generator: torch.Generator) -> Tensor:
    count = min(_MOST_STARTS, 32 + _STARTS_PER_VECTOR * dimensions)
    return torch.randn(count, dimensions, generator=generator, dtype=torch.float64)


def sparsify(basis: Tensor, starts: Tensor, smoothing: float = 0.3) -> Tensor:
    """From each row of coefficients, descend to a local minimum of sum_i log(x_i^2 + s^2).

    x = coefficients @ basis has unit root mean square, and s falls from `smoothing` toward zero.
    The method is iteratively reweighted least squares, in which negative entries weigh more.
    """
    live = basis[:, live_entries(basis)]
    orthonormal, triangle = torch.linalg.qr(live.T)
    blocks = (starts @ triangle.T).split(max(1, _BLOCK_VALUES // live.numel()))
    found = torch.cat([_reweighted(orthonormal, block, smoothing) for block in blocks])
    coefficients: Tensor = found @ torch.linalg.pinv(triangle.T)
    return coefficients


def live_entries(basis: Tensor) -> Tensor:
    lengths: Tensor = basis.norm(dim=0)
    return lengths > 1e-3 * lengths.max()


def sparsest_basis(
    basis: Tensor, generator: torch.Generator, alike: Tensor | None = None
) -> Tensor | None:
    """The coefficients of the sparsest independent vectors, or None if most are not sparse.

    From random starts, the sparsest few attract every descent. Vectors that are `alike` to those
    sought give starts near the others.
    """
    count = len(basis)
    candidates = sparsify(basis, random_starts(count, generator))
    if alike is not None:
        affordable = max(count, _MOST_WORK // (basis.numel() * count))
        starts = alike[:affordable].to(basis) @ torch.linalg.pinv(basis)
        candidates = torch.cat([candidates, sparsify(basis, starts, _NEAR_SMOOTHING)])
    vectors = _unit(candidates @ basis[:, live_entries(basis)])
    costs = (vectors.abs() + _ZERO).log() + _NEGATIVE_WEIGHT * (-vectors).relu()
    chosen: list[int] = []
    left = candidates / candidates.norm(dim=1, keepdim=True)
    for _ in range(count):
        lengths = left.norm(dim=1)
        is_new = lengths >= min(_INDEPENDENT, lengths.max().item())
        chosen.append(int(costs.mean(dim=1).where(is_new, torch.inf).argmin()))
        direction = left[chosen[-1]] / (lengths[chosen[-1]] + 1e-30)
        left = left - (left @ direction)[:, None] * direction
    zeros = (vectors[chosen].abs() < _ZERO).sum(dim=1).median()
    # Any subspace has vectors with count - 1 zeros, and a few entries are small by chance.
    return candidates[chosen] if zeros > count + 0.05 * vectors.shape[1] else None


def _reweighted(columns: Tensor, coefficients: Tensor, smoothing: float) -> Tensor:
    for step in range(_ITERATIONS):
        coefficients = _upright(coefficients, columns)
        vectors = _unit(coefficients @ columns.T)
        width = smoothing * (_LAST_SMOOTHING / smoothing) ** (step / (_ITERATIONS - 1))
        weights = torch.where(vectors < 0, _NEGATIVE_WEIGHT, 1) / (vectors.square() + width**2)
        coefficients = torch.linalg.solve((columns.T * weights[:, None]) @ columns, coefficients)
    return _upright(coefficients, columns)


def _upright(coefficients: Tensor, columns: Tensor) -> Tensor:
    signs = torch.where(coefficients @ columns.sum(dim=0) < 0, -1, 1)
    return torch.nn.functional.normalize(coefficients * signs[:, None], eps=1e-300)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / (vectors.square().mean(dim=1, keepdim=True).sqrt() + 1e-300)
