"""A distance that weighs every direction of a layer's gradient alike.

A layer's gradient is a sum of its inputs, and those of natural data are dominated by a few smooth
patterns. Plain matching fits these and hardly feels the rest, where the detail is. So the leading
directions of each layer's inputs, found on synthetic data, are shrunk to the size of the next.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..cases.observation import Observation
from ..client.layers import AttackedLayer, forward_with_hook, layers_of
from .distances import cosine
from .layer_weights import Weighting

_SYNTHETIC_SAMPLES = 256
_MAX_PATCHES = 4000
_MAX_DIRECTIONS = 64
_MINOR_LAYER = 0.05  # few, strongly mixed equations mostly add local minima


@dataclass(frozen=True)
class Directions:
    vectors: Tensor
    ratios: Tensor
    """The first singular value that is left out, divided by that of each vector."""


def input_directions(view: Observation, generator: torch.Generator) -> dict[nn.Module, Directions]:
    found = {}
    layers = {layer.module: layer for layer in layers_of(view) if layer.is_product}

    def hook(module: nn.Module, inputs: Tensor) -> None:
        if module in layers:
            rows = _some_patches(layers[module], inputs, generator)
            count = min(_MAX_DIRECTIONS, rows.shape[1] - 1, len(rows) // 8)
            _, values, vectors = torch.svd_lowrank(rows, min(count + 16, *rows.shape), niter=3)
            ratios = (values[count] / values[:count].clamp(min=1e-20)).clamp(min=1e-3)
            found[module] = Directions(vectors[:, :count].contiguous(), ratios)

    forward_with_hook(
        view,
        view.start,
        view.space.to_model(view.space.synthetic_inputs(_SYNTHETIC_SAMPLES, generator)),
        hook,
    )
    return found


class WhitenedCosine:
    """The layers' weighted mean of sqrt(1 - cos). `strength` runs from 0, no whitening, to 1."""

    def __init__(
        self,
        view: Observation,
        directions: dict[nn.Module, Directions],
        strength: float,
        weighting: Weighting | None = None,
    ) -> None:
        observed = view.split(view.mean_gradient)
        self._layers = [
            layer
            for layer in layers_of(view)
            if any(observed[p].any() for p in layer.parts.values())
        ]
        self._shrink = {
            m: (d.vectors * (1 - d.ratios**strength), d.vectors.T) for m, d in directions.items()
        }
        self._targets = [self._whiten(layer, observed) for layer in self._layers]
        major = _major(self._layers, directions, observed, view)
        weights = torch.tensor([1.0 if layer in major else _MINOR_LAYER for layer in self._layers])
        self._weighting = weighting or Weighting()
        self._weights, self._ramp = weights.to(view.start), self._weighting.ramp(self._layers)

    def __call__(self, gradients: list[Tensor]) -> Tensor:
        found = [self._whiten(layer, gradients) for layer in self._layers]
        distances = [cosine(*pair) for pair in zip(found, self._targets, strict=True)]
        weights = self._weights * self._weighting.enhance(self._ramp, found, self._targets, True)
        return weights @ torch.stack(distances).clamp(min=1e-9).sqrt() / weights.sum()

    def _whiten(self, layer: AttackedLayer, gradients: list[Tensor]) -> list[Tensor]:
        if layer.module not in self._shrink:
            return [gradients[place] for place in layer.parts.values()]
        matrix = layer.matrix(gradients)
        scaled, vectors = self._shrink[layer.module]
        return [torch.addmm(matrix, matrix @ scaled, vectors, alpha=-1)]


def _major(
    layers: list[AttackedLayer],
    directions: dict[nn.Module, Directions],
    observed: list[Tensor],
    view: Observation,
) -> list[AttackedLayer]:
    """The layers with as many equations as there are unknowns; the output layer only if alone."""
    layers = [layer for layer in layers if layer.module in directions] or layers
    sizes = [sum(observed[place].numel() for place in layer.parts.values()) for layer in layers]
    enough = min(view.samples * math.prod(view.space.spec.input_shape), max(sizes) / 2)
    large = [layer for layer, size in zip(layers, sizes, strict=True) if size >= enough]
    return [layer for layer in large if layer is not layers[-1]] or large


class Whitener:
    """Shrinks each principal direction of `rows` by sqrt(1 + variance / (ridge * its mean))."""

    def __init__(self, rows: Tensor, ridge: float, dimensions: int | None = None) -> None:
        _, values, self._vectors = torch.linalg.svd(rows.detach(), full_matrices=False)
        variances = values.square()
        mean = variances.sum() / (dimensions or rows.shape[1]) + 1e-30
        self._shrinking = self._vectors.T * (1 - (1 + variances / (ridge * mean)).rsqrt())

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.sub(rows, rows @ self._shrinking @ self._vectors)


def _some_patches(layer: AttackedLayer, inputs: Tensor, generator: torch.Generator) -> Tensor:
    if isinstance(layer.module, nn.Conv2d):
        inputs = inputs[: max(8, 4 * _MAX_PATCHES // inputs[0, 0].numel())]
    rows = layer.patches(inputs).flatten(0, 1)
    return rows[torch.randperm(len(rows), generator=generator)[:_MAX_PATCHES]]
