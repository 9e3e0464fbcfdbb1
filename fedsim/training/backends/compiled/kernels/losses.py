"""The built-in losses. Each adds `share` times a sample's loss to `total`, and writes errors."""

from fedsim.training.backends.compiled.kernels.functions import exp
from fedsim.training.backends.compiled.llvm.emitter import (
    DOUBLE,
    WORD,
    Array,
    Double,
    Doubles,
    Emitter,
    Integers,
    Value,
    Variable,
)
from fedsim.training.backends.compiled.program import kernel

_LARGE_PRODUCT = 1e30


@kernel
def cross_entropy(
    k: Emitter,
    errors: Array,
    logits: Array,
    pitch: Value,
    classes: Value,
    labels: Integers,
    rows: Integers,
    first: Value,
    samples: Value,
    share: Double,
    total: Doubles,
) -> None:
    weight = share.to(k.real)
    # A logarithm is a slow call, so one is taken of the product of many samples' norms.
    norms, margins = Variable(k.constant(1, DOUBLE)), Variable(k.constant(0, DOUBLE))
    for sample in k.range(0, samples):
        own, error = logits + sample * pitch, errors + sample * pitch
        label = labels[rows[first + sample]]
        top = Variable(own[0])
        for place in k.range(1, classes):
            top.value = k.maximum(top.value, own[place])
        powers = Variable(k.splat(0))
        for place in k.range(0, classes, k.lanes):
            is_class = k.places(place) < classes.to(WORD)
            power = k.where(is_class, exp(k, own.vector(place) - top.value), 0)
            error[place], powers.value = power, powers.value + power
        norm = k.sum_of_lanes(powers.value)
        chosen = own[k.minimum(k.maximum(label, 0), classes - 1)]
        margins.value += (top.value - chosen).to(DOUBLE)
        norms.value *= norm.to(DOUBLE)
        with k.when((norms.value > _LARGE_PRODUCT) | sample.equals(samples - 1)):
            total[0] += share * (k.math("log", norms.value) + margins.value)
            norms.value, margins.value = k.constant(1, DOUBLE), k.constant(0, DOUBLE)
        for place in k.range(0, classes, k.lanes):
            pull = k.where(k.places(place).equals(label.to(WORD)), -weight, 0)
            error[place] = k.fma(error.vector(place), weight / norm, pull)


@kernel
def squared_error(
    k: Emitter,
    errors: Array,
    outputs: Array,
    pitch: Value,
    columns: Value,
    targets: Array,
    rows: Integers,
    first: Value,
    samples: Value,
    share: Double,
    total: Doubles,
    factor: Double,
) -> None:
    """`factor` times the sum over the columns."""
    weight, squares = share * factor, Variable(k.constant(0, DOUBLE))
    for sample in k.range(0, samples):
        wanted = targets + rows[first + sample] * columns
        for column in k.range(0, columns):
            miss = outputs[sample * pitch + column] - wanted[column]
            errors[sample * pitch + column] = (2 * weight).to(k.real) * miss
            squares.value += (miss * miss).to(DOUBLE)
    total[0] += weight * squares.value
