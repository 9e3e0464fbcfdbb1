"""Models of what a client would have sent for a guess, differentiable in that guess."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import cycle, islice

import torch
from torch import Tensor

from ..cases.observation import Observation


def _gradients(loss: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return list(torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True))


def weights_along(view: Observation, share: float) -> list[Tensor]:
    """The weights at this share of the way from the model sent to the model returned."""
    return [w.clone().requires_grad_() for w in view.split(view.start + share * view.update)]


def gradient_at(
    view: Observation,
    weights: list[Tensor],
    guess: Tensor,
    targets: Tensor,
    gates: AbstractContextManager[object] | None = None,
    shares: Tensor | None = None,
) -> list[Tensor]:
    """The gradient on all the samples: in the client's batches where that makes a difference.

    `shares` weigh the samples, with a mean of about 1.
    """
    if shares is not None:
        with gates or nullcontext():
            loss = view.loss(weights, guess, targets, shares / len(shares))
        return _gradients(loss, weights)
    whole = view.model.task.per_example and not view.model.traits.mixes_examples
    size = len(guess) if whole else view.batch_size
    with gates or nullcontext():
        losses = [
            view.loss(weights, *batch)
            for batch in zip(guess.split(size), targets.split(size), strict=True)
        ]
    return _gradients(torch.stack(losses).mean(), weights)


class ReplayedTraining:
    """Local SGD, replayed on the guess.

    With one epoch or one batch, every step is replayed. Otherwise reshuffling hides the later
    batches, so the path is taken to be straight: one epoch is matched to its share of the update.
    """

    def __init__(self, view: Observation) -> None:
        self._seen = view
        self._steps = (
            view.steps if view.steps_per_epoch == 1 else min(view.steps, view.steps_per_epoch)
        )
        self._start = weights_along(view, 0)
        self._curvature, offset = view.affine()
        self._offsets = view.split(offset) if self._curvature or offset.any() else None
        self.share = self._steps / view.steps
        self.target = view.split(view.update * self.share)

    def __call__(self, guess: Tensor, targets: Tensor) -> list[Tensor]:
        view, settings = self._seen, self._seen.settings
        batches = list(
            zip(guess.split(view.batch_size), targets.split(view.batch_size), strict=True)
        )
        weights = self._start
        moved: list[Tensor] = []
        velocity: list[Tensor] = []
        for step in range(self._steps):
            if moved:
                weights = [w + d for w, d in zip(self._start, moved, strict=True)]
            gradient = self._direction(weights, *batches[step % len(batches)])
            has_momentum = velocity and settings.momentum
            velocity = _plus(gradient, velocity, settings.momentum) if has_momentum else gradient
            direction = (
                _plus(gradient, velocity, settings.momentum) if settings.nesterov else velocity
            )
            # The update is kept apart from the weights, in which it would lose its digits.
            moved = (
                _plus(moved, direction, -settings.lr)
                if moved
                else [-settings.lr * d for d in direction]
            )
        return moved

    def _direction(self, weights: list[Tensor], guess: Tensor, targets: Tensor) -> list[Tensor]:
        gradients = _gradients(self._seen.loss(weights, guess, targets), weights)
        if self._offsets is not None:
            gradients = _plus(_plus(gradients, weights, self._curvature), self._offsets, 1)
        if (limit := self._seen.settings.clip_norm) is not None:
            norm = torch.stack([g.square().sum() for g in gradients]).sum().sqrt()
            gradients = [g * (limit / (norm + 1e-6)).clamp(max=1) for g in gradients]
        return gradients


def _plus(left: list[Tensor], right: list[Tensor], factor: float) -> list[Tensor]:
    return [torch.add(a, b, alpha=factor) for a, b in zip(left, right, strict=True)]


def trained_on(view: Observation, inputs: Tensor, targets: Tensor) -> Observation:
    """What the server would have seen, without a defence, if the client had held these samples."""
    settings, weights = view.settings, view.start.clone().requires_grad_()
    optimizer = (
        torch.optim.SGD([weights], settings.lr, settings.momentum, nesterov=settings.nesterov)
        if settings.optimizer == "sgd"
        else torch.optim.AdamW(
            [weights], settings.lr, settings.betas, weight_decay=settings.decoupled_decay
        )
    )
    curvature, offset = view.affine()
    batches = cycle(zip(inputs.split(view.batch_size), targets.split(view.batch_size), strict=True))
    for batch in islice(batches, view.steps):
        (gradient,) = torch.autograd.grad(view.loss(view.split(weights), *batch), weights)
        weights.grad = gradient + curvature * weights.detach() + offset
        torch.nn.utils.clip_grad_norm_(weights, settings.clip_norm or math.inf)
        optimizer.step()
    return replace(view, end=weights.detach(), end_floats=view.buffers.floats)
