"""Inputs from hidden features. It needs only forward passes, and no labels."""

from contextlib import suppress
from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..layers import input_hooks
from ..norm_statistics import NormStatistics
from ..search import Guess, Search, until_converged, warm_cosine
from ..soft_gates import SoftGates
from .features import Features
from .row_space import RowSpace

_FEATURE_WEIGHT, _SPAN_WEIGHT, _PRIOR_FACTOR = 2, 3, 3
_GATE_WIDTH, _RATE = 0.2, 0.1
_EARLIER_SPANS = 3


class _ReachedError(Exception):
    """Ends a forward pass at the last layer that matters."""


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
        seen: dict[nn.Module, list[Tensor]] = {
            s.layer.module: [] for s in (*earlier, features.span)
        }

        def hook(module: nn.Module, values: Tensor) -> None:
            seen[module].append(values)
            if module is anchor:
                raise _ReachedError

        with input_hooks(seen, hook), SoftGates(_GATE_WIDTH, exact_gradient=False):
            for batch in zip(inputs.split(size), targets.split(size), strict=True):
                with suppress(_ReachedError):
                    view.loss(weights, *batch)
        return {module: torch.cat(batches) for module, batches in seen.items()}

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
