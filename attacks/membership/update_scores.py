"""How strongly an update suggests that a sample was among those behind it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data.samples import Samples

from ..layers import Layer, input_hooks, layers_of
from ..observation import Observation
from ..simulation import weights_along
from ..span.row_space import RowSpace, row_spaces
from ..whitening import Whitener

_BATCH = 64
_RIDGE = 1.0
_WHITENING_VALUES, _MOST_WHITENING_ROWS = 4_000_000, 3000
_MOST_SINGLE_GRADIENTS = 500

Factors = dict[nn.Module, tuple[Tensor, Tensor]]
"""For each layer, its errors and its inputs, as [sample, position, entry]."""


def score_candidates(
    view: Observation, candidates: Samples, public: Samples, generator: torch.Generator
) -> tuple[str, Tensor]:
    """The test's name, and a score that is higher for members.

    The test follows from the model and the update alone. `public` samples calibrate it.
    """
    spans = [] if view.space.spec.kind == "tokens" else row_spaces(view, generator)
    exact = (span for span in spans if span.sees_inputs and span.is_affine and span.is_checked)
    if span := next(exact, None):
        return "the first layer's span", _nearness(view, span, candidates)
    if view.space.spec.kind != "tokens" and (layers := _product_layers(view, public[:_BATCH])):
        return "whitened gradients", _layerwise(view, layers, candidates, public, generator)
    return "gradients", _coordinatewise(view, candidates, public[:_MOST_SINGLE_GRADIENTS])


def _nearness(view: Observation, span: RowSpace, candidates: Samples) -> Tensor:
    """A member lies in the span of the first layer's update."""
    rows = span.patches(view.space.to_model(candidates.inputs).flatten(1)).double()
    distances: Tensor = (rows - rows @ span.basis.T @ span.basis).norm(dim=1)
    return -distances


def _layerwise(
    view: Observation,
    layers: list[Layer],
    candidates: Samples,
    public: Samples,
    generator: torch.Generator,
) -> Tensor:
    """The cosine between the update G and a sample's gradient g, both as A_l (.) B_l.

    A_l and B_l whiten layer l's errors and inputs on the public samples, which takes out what all
    samples have in common. Each layer is then scaled to the same mean square of the update.
    """
    kept: dict[nn.Module, list[list[Tensor]]] = {layer.module: [[], []] for layer in layers}
    for factors in _factors(view, layers, public):
        for module, pair in factors.items():
            for rows, values in zip(kept[module], pair, strict=True):
                most = min(_MOST_WHITENING_ROWS, _WHITENING_VALUES // values.shape[2])
                share = 1 + most * len(values) // len(public)
                flat = values.flatten(0, 1)
                rows.append(flat[torch.randperm(len(flat), generator=generator)[:share]])
    whiteners = {m: [Whitener(torch.cat(rows), _RIDGE) for rows in kept[m]] for m in kept}
    observed, targets = view.split(view.mean_gradient), {}
    for layer in layers:
        left, right = whiteners[layer.module]
        targets[layer.module] = left(right(layer.matrix(observed)).T).T
    scores = []
    for factors in _factors(view, layers, candidates):
        sums = torch.zeros(())
        for module, (errors, inputs) in factors.items():
            (left, right), target = whiteners[module], targets[module]
            sums = sums + _agreement(left(errors), right(inputs), target) / (
                target.square().mean() + 1e-30
            )
        scores.append(sums[0] / (sums[1].sqrt() + 1e-30))
    return torch.cat(scores)


def _agreement(errors: Tensor, inputs: Tensor, target: Tensor) -> Tensor:
    """<g, target> and |g|^2 for each sample's g = errors^T inputs."""
    inner = (errors @ target * inputs).sum(dim=(1, 2))
    if errors.shape[1] ** 2 < target.numel():
        squares = (errors @ errors.mT * (inputs @ inputs.mT)).sum(dim=(1, 2))
    else:
        squares = (errors.mT @ inputs).square().sum(dim=(1, 2))
    return torch.stack([inner, squares])


def _product_layers(view: Observation, samples: Samples) -> list[Layer]:
    """Those that are called once, on a row or more for each sample."""
    layers = {layer.module: layer for layer in layers_of(view) if layer.is_product}
    calls: dict[nn.Module, list[int]] = {module: [] for module in layers}
    with input_hooks(layers, lambda module, given: calls[module].append(len(given))):
        view.loss(view.split(view.start), *samples.tensors)
    return [layer for module, layer in layers.items() if calls[module] == [len(samples)]]


def _factors(view: Observation, layers: list[Layer], samples: Samples) -> Iterator[Factors]:
    weights, by_module = weights_along(view, view.middle), {x.module: x for x in layers}
    calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def hook(module: nn.Module, given: Any, output: Tensor) -> Tensor:
        calls[module] = by_module[module].patches(given[0].detach().clone()), output
        return output.clone()  # the next layer may work in place

    count = -(-len(samples) // _BATCH)  # batches of like sizes, for BatchNorm
    for batch in zip(*(part.tensor_split(count) for part in samples.tensors), strict=True):
        with ExitStack() as stack:
            for module in by_module:
                stack.callback(module.register_forward_hook(hook).remove)
            loss = len(batch[0]) * view.loss(weights, *batch)
        errors = torch.autograd.grad(loss, [y for _, y in calls.values()], materialize_grads=True)
        yield {
            module: (_by_position(module, error), inputs)
            for (module, (inputs, _)), error in zip(calls.items(), errors, strict=True)
        }


def _by_position(module: nn.Module, errors: Tensor) -> Tensor:
    if isinstance(module, nn.Conv2d):
        return errors.flatten(2).mT
    return errors.reshape(len(errors), -1, errors.shape[-1])


def _coordinatewise(view: Observation, candidates: Samples, public: Samples) -> Tensor:
    """For any module: the same cosine, with each coordinate scaled by its public deviation."""
    gradient = _single_gradient(view)
    variances = sum(gradient(public[n : n + 1]).square() for n in range(len(public)))
    assert isinstance(variances, Tensor)
    scales = (variances + _RIDGE * variances.median() + 1e-3 * variances.mean() + 1e-30).rsqrt()
    target = view.mean_gradient * scales
    each = (gradient(candidates[n : n + 1]) * scales for n in range(len(candidates)))
    return torch.stack([own @ target / (own.norm() + 1e-30) for own in each])


def _single_gradient(view: Observation) -> Callable[[Samples], Tensor]:
    weights = weights_along(view, view.middle)

    def gradient(sample: Samples) -> Tensor:
        loss = view.loss(weights, *sample.tensors)
        parts = torch.autograd.grad(loss, weights, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    return gradient
