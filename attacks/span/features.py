"""Each sample's input to a hidden layer, from that layer's row space."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.data.samples import Samples

from ..cases.observation import Observation
from ..client.layers import inputs_of, window
from .row_space import RowSpace
from .sparse_vectors import sparsest_basis

_LEAST_SIZE = 1 / 8  # of the model's input: fewer features say too little about it
_FEW_SAMPLES, _MOST_SAMPLES = 8, 100
_PUBLIC_STARTS, _BATCH = 2000, 250
_MOST_TRIED = 3
_EIGEN_ITERATIONS = 400
_CLEAR_GAP = 0.4


@dataclass(frozen=True)
class Features:
    span: RowSpace
    values: Tensor
    """A row for each sample. A convolution's are known only up to their scale."""


def recover_features(
    view: Observation,
    spans: list[RowSpace],
    generator: torch.Generator,
    public: Samples | None = None,
) -> Features | None:
    """Those of the earliest layer that gives them away."""
    least = _LEAST_SIZE * math.prod(view.space.spec.input_shape)
    usable = [span for span in spans if span.shape.numel() >= least and _can_unmix(span)]
    if view.samples > _MOST_SAMPLES:
        return None
    for span in sorted(usable, key=lambda span: not span.is_checked)[:_MOST_TRIED]:
        dense = isinstance(span.layer.module, nn.Linear)
        basis = span.basis[:, :-1] if dense else _feature_maps(span, view.samples, generator)
        if basis is None:
            continue
        alike = None
        if dense and public is not None and view.samples > _FEW_SAMPLES:
            alike = _features_of(view, span, public[:_PUBLIC_STARTS])
        alone = basis.sum().sign().view(1, 1)
        mix = alone if len(basis) == 1 else sparsest_basis(basis, generator, alike)
        if mix is not None:
            values = mix @ basis / (mix @ span.basis[:, -1:] if dense else 1)
            return Features(span, values.to(view.start))
    return None


@torch.no_grad()
def _features_of(view: Observation, span: RowSpace, samples: Samples) -> Tensor:
    weights = view.split(view.start + view.middle * view.update)
    batches = zip(*(part.split(_BATCH) for part in samples.tensors), strict=True)
    layers = [span.layer.module]
    return torch.cat([inputs_of(layers, partial(view.loss, weights, *own))[0] for own in batches])


def _can_unmix(span: RowSpace) -> bool:
    module = span.layer.module
    if isinstance(module, nn.Conv2d):  # patches must overlap
        return module.stride == (1, 1) and min(module.kernel_size) > 1
    return span.is_affine


def _feature_maps(span: RowSpace, count: int, generator: torch.Generator) -> Tensor | None:
    """A basis of the maps F whose every patch lies in the span.

    They are the lowest eigenvectors of F -> fold(P unfold(F)), where P projects out of the span.
    """
    from scipy.sparse.linalg import lobpcg

    module, size = span.layer.module, span.shape.numel()
    assert isinstance(module, nn.Conv2d)
    basis = torch.linalg.qr(span.basis[:, : module.weight[0].numel()].T)[0]

    def operator(columns: Any) -> Any:
        maps = torch.tensor(columns.T).to(basis).reshape(-1, *span.shape)
        patches = functional.unfold(maps, *window(module))
        if span.centred:
            patches = patches - patches.mean(dim=2, keepdim=True)
        outside = patches - basis @ (basis.T @ patches)
        return functional.fold(outside, span.shape[1:], *window(module)).flatten(1).T.cpu().numpy()

    start = torch.randn(size, count + 2, generator=generator, dtype=basis.dtype).cpu().numpy()
    with warnings.catch_warnings(action="ignore"):  # that the spare vectors have not converged
        values, vectors = lobpcg(
            operator, start, largest=False, maxiter=_EIGEN_ITERATIONS, tol=1e-3
        )
    order = values.argsort()
    if not values[order[count - 1]] < _CLEAR_GAP * values[order[count]]:
        return None
    return torch.tensor(vectors[:, order[:count]].T).to(basis)
