"""A likelihood ratio for membership, under a Gaussian model of the update.

The mean gradient of N samples, after clipping and noise, is taken to be

    G ~ Normal(a m, a^2 V / N + s^2),

where m and V are the mean and the variance of public samples' gradients. V is diagonal in the
principal axes of each layer's errors and inputs (George et al., "Fast Approximate Natural Gradient
Descent in a Kronecker-factored Eigenbasis", NeurIPS 2018). The scale a and the noise s are fitted
to G, so the defence need not be known. A member with the gradient g shifts G by a (g - m) / N.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.data.samples import Samples

from ..client.factors import Factors
from .sample_gradients import SampleGradients

_WIDEST, _MOST_ROTATION_WORK = 4100, 3e7  # beyond these a factor keeps its own axes
_FITTED_ENTRIES = 100_000
_SHIFT = 0.5  # of the model's: a member's gradient changes along the client's path


@dataclass(frozen=True)
class _Axes:
    errors: Tensor | None
    inputs: Tensor | None

    def of_factors(self, factors: Factors) -> Factors:
        return Factors(_turned(factors.errors, self.errors), _turned(factors.inputs, self.inputs))

    def of_matrix(self, matrix: Tensor) -> Tensor:
        return _turned(_turned(matrix, self.inputs).T, self.errors).T


def log_likelihood_ratios(
    gradients: SampleGradients, samples: int, candidates: Samples, public: Samples
) -> Tensor:
    axes = _principal_axes(gradients, public)

    def batches(of: Samples) -> Iterator[list[Factors]]:
        for layers in gradients.of(of):
            yield [own.of_factors(factors) for own, factors in zip(axes, layers, strict=True)]

    observed = [own.of_matrix(matrix) for own, matrix in zip(axes, gradients.observed, strict=True)]
    moments = [matrix.new_zeros(2, *matrix.shape) for matrix in observed]
    for layers in batches(public):
        for moment, factors in zip(moments, layers, strict=True):
            moment += torch.stack([factors.sum(), factors.sum_of_squares()]) / len(public)
    spreads = [(square - mean.square()).clamp(min=0) / samples for mean, square in moments]
    # An entry that no public sample moved may still move for the next.
    spreads = [spread + spread.mean() / len(public) for spread in spreads]
    scale, noise = _fit(observed, spreads)
    shift = _SHIFT * scale / samples
    # With the precision W, the ratio is shift <g - m, G - a m>_W - shift^2 |g - m|_W^2 / 2. The
    # terms without g are the same for all candidates.
    precisions = [1 / (scale**2 * spread + noise) for spread in spreads]
    targets = [
        (matrix - (scale - shift) * mean) * precision
        for matrix, (mean, _), precision in zip(observed, moments, precisions, strict=True)
    ]
    ratios = [
        torch.stack(
            [
                factors.inner(target) - shift / 2 * factors.weighted_squares(precision)
                for factors, target, precision in zip(layers, targets, precisions, strict=True)
            ]
        ).sum(dim=0)
        for layers in batches(candidates)
    ]
    return shift * torch.cat(ratios)


def _principal_axes(gradients: SampleGradients, public: Samples) -> list[_Axes]:
    grams: dict[tuple[int, int], Tensor] = {}
    for layers in gradients.of(public):
        for place, factors in enumerate(layers):
            for side, values in enumerate((factors.errors, factors.inputs)):
                _, positions, width = values.shape
                if 1 < width <= _WIDEST and positions * width**2 <= _MOST_ROTATION_WORK:
                    rows = values.flatten(0, 1)
                    grams[place, side] = grams.get((place, side), 0) + rows.T @ rows
        if not grams:
            break
    vectors = {key: torch.linalg.eigh(gram.double())[1].to(gram) for key, gram in grams.items()}
    return [_Axes(vectors.get((n, 0)), vectors.get((n, 1))) for n in range(len(gradients.observed))]


def _turned(rows: Tensor, axes: Tensor | None) -> Tensor:
    return rows if axes is None else rows @ axes


def _fit(observed: list[Tensor], spreads: list[Tensor]) -> tuple[float, float]:
    """(a, s^2) of the greatest likelihood. For a ratio of the two, their size has a closed form."""
    values, spread = (torch.cat([m.flatten() for m in part]) for part in (observed, spreads))
    stride = 1 + len(values) // _FITTED_ENTRIES
    squares, spread = values[::stride].double().square(), spread[::stride].double() + 1e-300
    ratios = spread.mean() * 2.0 ** torch.arange(-26, 15)
    sizes = torch.stack([(squares / (spread + ratio)).mean() for ratio in ratios])
    costs = sizes.log() + torch.stack([(spread + ratio).log().mean() for ratio in ratios])
    best = costs.argmin()
    return sizes[best].sqrt().item(), (sizes[best] * ratios[best]).item()
