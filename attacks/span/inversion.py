"""Inputs from hidden features. It needs only forward passes, and no labels."""

from functools import partial
from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..client.layers import inputs_of
from ..client.norm_statistics import NormStatistics
from ..client.soft_gates import SoftGates
from ..optimisation.decoder import Decoder
from ..optimisation.search import Guess, Search, until_converged, warm_cosine
from .features import Features
from .row_space import RowSpace

_FEATURE_WEIGHT, _SPAN_WEIGHT, _PRIOR_FACTOR = 2, 3, 3
_GATE_WIDTH, _RATE = 0.2, 0.1
_EARLIER_SPANS = 3
_DECODERS_PRIOR, _DECODERS_RATE = 5000, 0.03
_TRUST = 0.025  # the error of the features that were found, in their deviations


def invert(
    search: Search,
    features: Features,
    spans: list[RowSpace],
    iterations: int,
    prior: float,
    converge: bool,
) -> Guess:
    """minimise mean_i |h(x_i) - h_i| / |h_i| + the distance from earlier spans + prior TV(x)"""
    view, anchor = search.view, features.span.layer.module
    earlier = list(takewhile(lambda span: span is not features.span, spans))[-_EARLIER_SPANS:]
    weights = view.split(view.start + view.middle * view.update)
    statistics = NormStatistics(view)
    size = view.batch_size if view.model.traits.mixes_examples else view.samples
    dense = isinstance(anchor, nn.Linear)

    def layer_inputs(inputs: Tensor, targets: Tensor) -> dict[nn.Module, Tensor]:
        modules = [span.layer.module for span in (*earlier, features.span)]
        with SoftGates(_GATE_WIDTH, exact_gradient=False):
            batches = [
                inputs_of(modules, partial(view.loss, weights, *batch))
                for batch in zip(inputs.split(size), targets.split(size), strict=True)
            ]
        return dict(zip(modules, map(torch.cat, zip(*batches, strict=True)), strict=True))

    def objective(inputs: Tensor, targets: Tensor, _: float = 0) -> Tensor:
        with statistics.recording():
            seen = layer_inputs(inputs, targets)
        found, wanted = seen[anchor].flatten(1), features.values
        if dense:
            errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
        else:
            errors = (functional.normalize(found) - functional.normalize(wanted)).norm(dim=1)
        loss: Tensor = _FEATURE_WEIGHT * errors.mean() + (statistics.distance(inputs) + 1e-9).sqrt()
        for span in earlier:
            loss = loss + _SPAN_WEIGHT * span.distance(seen[span.layer.module]) / len(earlier)
        return loss + _PRIOR_FACTOR * prior * view.space.colour_tv(inputs)

    def cycle(start: Guess) -> Guess:
        return search.minimise(objective, start, iterations, _RATE, warm_cosine)

    best = cycle(search.initial_guess(0.02))
    return until_converged(cycle, best, lambda guess: guess.loss) if converge else best


def decode(search: Search, features: Features, public: Tensor, iterations: int) -> Guess:
    """The likeliest images with these features, if a decoder's errors are Gaussian."""
    view, anchor = search.view, features.span.layer.module
    targets = search.initial_guess(0).targets

    def encode(images: Tensor, share: float) -> Tensor:
        weights = view.split(view.start + share * 2 * view.middle * view.update)
        labels = targets[:1].expand(len(images), *targets.shape[1:])
        return inputs_of([anchor], partial(view.loss, weights, images, labels))[0]

    decoder = Decoder(encode, public, search.generator)
    decoded, basis = decoder(features.values), decoder.error_bases(features.values)
    lengths: list[Tensor] = []

    def render(errors: Tensor, _: float) -> Tensor:
        lengths[:] = [errors.square().sum(dim=1)]
        return torch.clamp(decoded + (errors[:, None] @ basis).view_as(decoded), 0, 1)

    def objective(images: Tensor, _: Tensor, __: float) -> Tensor:
        with SoftGates(_GATE_WIDTH, exact_gradient=False):
            found = first = encode(images, 0)
            if view.steps > 1:  # each sample's features are those of its own step
                drift = encode(images, 1) - first
                along = ((features.values - first) * drift).sum(dim=1, keepdim=True)
                shares = along / (drift.square().sum(dim=1, keepdim=True) + 1e-20)
                found = first + shares.detach().clamp(0, 1) * drift
        misfit = (found - features.values) / (_TRUST * decoder.deviation)
        smoothness = _DECODERS_PRIOR * view.space.colour_tv(images)
        return (misfit.square().sum(dim=1) + lengths[0]).mean() + smoothness

    start = Guess(decoded.new_zeros(basis.shape[:2]), targets)
    return search.minimise(objective, start, iterations, _DECODERS_RATE, warm_cosine, render=render)
