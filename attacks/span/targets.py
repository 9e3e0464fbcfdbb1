"""The target of each sample that was recovered without one."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..client.layers import forward_with_hook, layers_of
from ..client.simulation import gradient_at, weights_along
from ..optimisation.assignment import nearest
from ..optimisation.distances import relative_squared
from ..optimisation.search import Guess, Search, warm_cosine

_FITTING_ITERATIONS, _FITTING_RATE = 100, 0.2
_RIDGE = 1e-3


def with_targets(search: Search, guess: Guess) -> Guess:
    wanted = search.targets(guess.inputs)
    if search.view.space.spec.classes:
        estimates = _soft_labels(search, guess.inputs)
        one_hot = torch.eye(estimates.shape[1])[wanted]
        return replace(guess, targets=wanted[nearest(estimates, one_hot)])
    fitted = _fitted(search, Guess(guess.inputs, wanted))
    told = search.known_targets is not None
    return replace(guess, targets=wanted[nearest(fitted, wanted)] if told else fitted)


def _soft_labels(search: Search, inputs: Tensor) -> Tensor:
    """The output layer's gradient is E^T H, which gives each sample's error E = softmax - label."""
    view, calls = search.view, []
    middle = view.start + view.middle * view.update
    scores = forward_with_hook(
        view, middle, view.space.to_model(inputs), lambda *call: calls.append(call)
    )
    module, features = calls[-1]
    head = next(layer for layer in layers_of(view) if layer.module is module)
    errors = torch.zeros_like(scores)
    if head.is_product and isinstance(module, nn.Linear) and features.dim() == 2:
        rows = head.patches(features)[:, 0]
        sums, gram = len(rows) * head.matrix(view.split(view.mean_gradient)), rows @ rows.T
        ridge = _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
        if len(sums) == scores.shape[1]:
            errors = torch.linalg.solve(gram + ridge, rows @ sums.T)
    if scores.shape[1] == 1:  # one logit: the second class against the first
        second = scores.sigmoid() - errors
        return torch.cat([1 - second, second], dim=1)
    return scores.softmax(dim=1) - errors


def _fitted(search: Search, start: Guess) -> Tensor:
    view = search.view
    weights, observed = weights_along(view, view.middle), view.split(view.mean_gradient)

    def objective(_: Tensor, targets: Tensor, __: float) -> Tensor:
        return relative_squared(gradient_at(view, weights, start.inputs, targets), observed)

    aside = Search((view,), None, search.generator)  # in which the targets are free
    fitted = aside.minimise(objective, start, _FITTING_ITERATIONS, _FITTING_RATE, warm_cosine)
    return fitted.targets
