"""The candidates' gradients, batch by batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.data.samples import Samples

from ..cases.observation import Observation
from ..client.factors import Factors, factored_layers, factors_of
from ..client.layers import AttackedLayer
from ..client.simulation import weights_along

_BATCH = 64


@dataclass(frozen=True)
class SampleGradients:
    observed: list[Tensor]
    """The update's mean gradient, as a matrix for each layer."""
    of: Callable[[Samples], Iterator[list[Factors]]]
    """For each batch of the samples, the factors of each layer."""


def by_layer(view: Observation, examples: Samples) -> SampleGradients | None:
    """None if the model has no layer whose gradient comes in factors."""
    layers = factored_layers(view, examples[:_BATCH])
    observed = [layer.matrix(view.split(view.mean_gradient)) for layer in layers]
    return SampleGradients(observed, lambda x: _factors(view, layers, x)) if layers else None


def one_by_one(view: Observation) -> SampleGradients:
    """For any module: a backward pass for each sample, and all parameters as one row."""
    weights = weights_along(view, view.middle)

    def each(samples: Samples) -> Iterator[list[Factors]]:
        for row in range(len(samples)):
            loss = view.loss(weights, *samples[row : row + 1].tensors)
            parts = torch.autograd.grad(loss, weights, materialize_grads=True)
            flat = torch.cat([part.flatten() for part in parts])
            yield [Factors(flat.new_ones(1, 1, 1), flat.view(1, 1, -1))]

    return SampleGradients([view.mean_gradient[None]], each)


def _factors(
    view: Observation, layers: list[AttackedLayer], samples: Samples
) -> Iterator[list[Factors]]:
    weights = weights_along(view, view.middle)
    count = -(-len(samples) // _BATCH)  # batches of like sizes, for BatchNorm
    for batch in zip(*(part.tensor_split(count) for part in samples.tensors), strict=True):
        yield factors_of(view, layers, weights, Samples(*batch))
