"""Steps on all trained weights at once, by the rules of `torch.optim`.

Each kernel begins with the same arguments, which give the objective's gradient as
`gradient + curvature * weights + offset`.
"""

from collections.abc import Callable

from fedsim.training.backends.compiled.llvm.emitter import (
    DOUBLE,
    Array,
    Double,
    Doubles,
    Emitter,
    Value,
    Variable,
)
from fedsim.training.backends.compiled.program import kernel
from fedsim.training.settings import ADAM_EPSILON, CLIP_EPSILON

# Squares are summed in the model's precision only this far, so that long sums lose no digits.
_NORM_BLOCK = 512


def _objective(
    k: Emitter, weights: Array, gradient: Array, offset: Array, has_offset: Value, curvature: Value
) -> Callable[[Value], Value]:
    """Without an offset, that array's first vector, which is zero, is read for every place."""
    stride, factor = k.where(has_offset.equals(0), k.constant(0), 1), curvature.to(k.real)
    return lambda place: k.fma(
        factor, weights.vector(place), gradient.vector(place) + offset.vector(place * stride)
    )


def _clipping(k: Emitter, norm: Value, limit: Value) -> Value:
    """A limit of zero stands for none."""
    return k.where(limit > 0, k.minimum(limit / (norm + CLIP_EPSILON), 1), 1).to(k.real)


@kernel
def gradient_norm(
    k: Emitter,
    weights: Array,
    gradient: Array,
    offset: Array,
    has_offset: Value,
    curvature: Double,
    count: Value,
    norm: Doubles,
) -> None:
    objective = _objective(k, weights, gradient, offset, has_offset, curvature)
    total = Variable(k.constant(0, DOUBLE))
    for first in k.range(0, count, _NORM_BLOCK):
        squares = Variable(k.splat(0))
        for place in k.range(first, k.minimum(first + _NORM_BLOCK, count), k.lanes):
            slope = objective(place)
            squares.value += slope * slope
        total.value += k.sum_of_lanes(squares.value).to(DOUBLE)
    norm[0] = k.math("sqrt", total.value)


@kernel
def step_on_terms(
    k: Emitter,
    weights: Array,
    offset: Array,
    has_offset: Value,
    curvature: Double,
    count: Value,
    minus_lr: Double,
) -> None:
    """Plain SGD on the objective's own terms alone."""
    stride, factor = k.where(has_offset.equals(0), k.constant(0), 1), curvature.to(k.real)
    rate = minus_lr.to(k.real)
    with k.when((stride > 0) | (curvature < 0) | (curvature > 0)):
        for place in k.range(0, count, k.lanes):
            weight = weights.vector(place)
            slope = k.fma(factor, weight, offset.vector(place * stride))
            weights[place] = k.fma(rate, slope, weight)


@kernel
def sgd(
    k: Emitter,
    weights: Array,
    gradient: Array,
    offset: Array,
    has_offset: Value,
    curvature: Double,
    count: Value,
    norm: Double,
    limit: Double,
    minus_lr: Double,
    velocities: Array,
    momentum: Double,
    nesterov: Value,
) -> None:
    objective = _objective(k, weights, gradient, offset, has_offset, curvature)
    clip, rate, keep = _clipping(k, norm, limit), minus_lr.to(k.real), momentum.to(k.real)
    with k.when(nesterov > 0):
        for place in k.range(0, count, k.lanes):
            slope = clip * objective(place)
            velocity = k.fma(keep, velocities.vector(place), slope)
            velocities[place] = velocity
            weights[place] = k.fma(rate, k.fma(keep, velocity, slope), weights.vector(place))
    with k.when((momentum > 0) & nesterov.equals(0)):
        for place in k.range(0, count, k.lanes):
            velocity = k.fma(keep, velocities.vector(place), clip * objective(place))
            velocities[place] = velocity
            weights[place] = k.fma(rate, velocity, weights.vector(place))
    with k.when(momentum <= 0):
        for place in k.range(0, count, k.lanes):
            weights[place] = k.fma(rate * clip, objective(place), weights.vector(place))


@kernel
def adam(
    k: Emitter,
    weights: Array,
    gradient: Array,
    offset: Array,
    has_offset: Value,
    curvature: Double,
    count: Value,
    norm: Double,
    limit: Double,
    minus_lr: Double,
    moments: Array,
    decoupled_decay: Double,
    first: Double,
    second: Double,
    step: Value,
) -> None:
    """`moments` holds the means of the gradient, and then those of its square."""
    objective = _objective(k, weights, gradient, offset, has_offset, curvature)
    clip, steps = _clipping(k, norm, limit), step.to(DOUBLE)
    rate = (minus_lr / (1 - k.math("pow", first, steps))).to(k.real)
    correction = (1 / k.math("sqrt", 1 - k.math("pow", second, steps))).to(k.real)
    shrink, means, squares = (1 + minus_lr * decoupled_decay).to(k.real), moments, moments + count
    to_mean, to_square, kept = (1 - first).to(k.real), (1 - second).to(k.real), second.to(k.real)
    for place in k.range(0, count, k.lanes):
        slope = clip * objective(place)
        mean = k.fma(to_mean, slope - means.vector(place), means.vector(place))
        square = k.fma(to_square * slope, slope, kept * squares.vector(place))
        means[place], squares[place] = mean, square
        scale = k.fma(k.math("sqrt", square), correction, ADAM_EPSILON)
        weights[place] = k.fma(rate, mean / scale, shrink * weights.vector(place))
