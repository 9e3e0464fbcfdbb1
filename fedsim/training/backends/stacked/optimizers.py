"""SGD, Adam and AdamW for a stack of clients.

`torch.optim` cannot serve here: clients in one stack have taken different numbers of steps, and
are clipped each by its own norm.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.training.backends.stacked.gradients import Gradient, dense, subtract_from
from fedsim.training.backends.stacked.stack import Stack, norms, per_client
from fedsim.training.settings import ADAM_EPSILON, CLIP_EPSILON, ClientSettings


def initial_moments(settings: ClientSettings, weights: list[Tensor]) -> list[Tensor]:
    if settings.optimizer != "sgd":
        steps = weights[0].new_zeros(len(weights[0]), dtype=torch.float64)
        return [steps, *(torch.zeros_like(weight) for weight in 2 * weights)]
    return [torch.zeros_like(weight) for weight in weights] if settings.momentum else []


def step(settings: ClientSettings, stack: Stack, gradients: Sequence[Gradient]) -> None:
    """Move the stack's weights in place, given the gradients of the data's loss."""
    if settings.is_plain_sgd:
        _plain_sgd(stack, gradients)
        return
    totals = stack.with_terms([dense(gradient) for gradient in gradients])
    if settings.clip_norm is not None:
        factors = (settings.clip_norm / (norms(totals) + CLIP_EPSILON)).clamp(max=1)
        totals = [total * per_client(factors, total) for total in totals]
    if settings.optimizer != "sgd":
        for weight in stack.weights if settings.decoupled_decay else ():
            weight.mul_(1 - stack.lr * settings.decoupled_decay)
        _adam(stack, totals, settings.betas)
        return
    if settings.momentum:
        totals = [
            _with_momentum(settings, *pair) for pair in zip(totals, stack.moments, strict=True)
        ]
    for weight, total in zip(stack.weights, totals, strict=True):
        subtract_from(weight, total, stack.lr)


def _with_momentum(settings: ClientSettings, gradient: Tensor, velocity: Tensor) -> Tensor:
    torch.add(gradient, velocity, alpha=settings.momentum, out=velocity)
    return gradient.add(velocity, alpha=settings.momentum) if settings.nesterov else velocity


def _plain_sgd(stack: Stack, gradients: Sequence[Gradient]) -> None:
    """u <- u - lr (c u + o + g), term by term, so that no gradient has to be stored."""
    shrinkage = None if stack.curvature is None else stack.lr * stack.curvature
    for index, (weight, gradient) in enumerate(zip(stack.weights, gradients, strict=True)):
        if shrinkage is not None:
            subtract_from(weight, weight, per_client(shrinkage, weight))
        if stack.offset:
            subtract_from(weight, stack.offset[index], stack.lr)
        subtract_from(weight, gradient, stack.lr)


def _adam(stack: Stack, gradients: list[Tensor], betas: tuple[float, float]) -> None:
    steps, *moments = stack.moments
    steps += 1
    first, second = betas
    dtype = gradients[0].dtype
    rate = (stack.lr / (1 - first**steps)).to(dtype)
    correction = (1 - second**steps).sqrt().to(dtype)
    means, squares = moments[: len(gradients)], moments[len(gradients) :]
    for weight, gradient, mean, square in zip(
        stack.weights, gradients, means, squares, strict=True
    ):
        mean.lerp_(gradient, 1 - first)
        square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
        scale = square.sqrt().div_(per_client(correction, weight)).add_(ADAM_EPSILON)
        weight.addcdiv_(mean * per_client(rate, weight), scale, value=-1)
