"""Pooling, with the channels in the lanes.

`members` has a row for each pooled pixel, with the offsets of the pixels in its window. A window
that is cut off repeats its last member.
"""

from collections.abc import Iterator

from fedsim.training.backends.compiled.llvm.emitter import (
    Array,
    Emitter,
    Integers,
    Value,
    Variable,
)
from fedsim.training.backends.compiled.program import kernel


def _windows(k: Emitter, samples: Value, shape: Array) -> Iterator[tuple[Value, Value, Value]]:
    """For each vector of the output: its place, that of its input's corner, and its table's row."""
    image, pixels, pitch, window = (shape[place] for place in range(4))
    for sample in k.range(0, samples):
        for pixel in k.range(0, pixels):
            for first in k.range(0, pitch, k.lanes):
                place = (sample * pixels + pixel) * pitch + first
                yield place, sample * image + first, pixel * window


@kernel
def max_pool(
    k: Emitter,
    pooled: Array,
    images: Array,
    winners: Array,
    members: Integers,
    samples: Value,
    shape: Integers,
) -> None:
    """As in PyTorch, the first of equal values wins, and so does one that is not a number."""
    window = shape[3]
    for place, corner, row in _windows(k, samples, shape):
        best, winner = Variable(images.vector(corner + members[row])), Variable(k.splat(0))
        number = Variable(k.splat(0))
        for member in k.range(1, window):
            value = images.vector(corner + members[row + member])
            wins = (value > best.value) | value.is_nan()
            number.value += 1
            best.value = k.where(wins, value, best.value)
            winner.value = k.where(wins, number.value, winner.value)
        pooled[place], winners[place] = best.value, winner.value


@kernel
def max_pool_backward(
    k: Emitter,
    pooled: Array,
    images: Array,
    winners: Array,
    members: Integers,
    samples: Value,
    shape: Integers,
) -> None:
    """Add the errors of `pooled` to those of `images`."""
    window = shape[3]
    for place, corner, row in _windows(k, samples, shape):
        error, ahead = pooled.vector(place), Variable(winners.vector(place))
        for member in k.range(0, window):
            target = images + corner + members[row + member]
            target[0] = target.vector() + k.where(ahead.value.equals(0), error, 0)
            ahead.value -= 1


@kernel
def average_pool(
    k: Emitter,
    pooled: Array,
    images: Array,
    weights: Array,
    members: Integers,
    samples: Value,
    shape: Integers,
) -> None:
    """`weights` has an entry for each of `members`."""
    window = shape[3]
    for place, corner, row in _windows(k, samples, shape):
        total = Variable(k.splat(0))
        for entry in k.range(row, row + window):
            total.value = k.fma(weights[entry], images.vector(corner + members[entry]), total.value)
        pooled[place] = total.value


@kernel
def average_pool_backward(
    k: Emitter,
    pooled: Array,
    images: Array,
    weights: Array,
    members: Integers,
    samples: Value,
    shape: Integers,
) -> None:
    window = shape[3]
    for place, corner, row in _windows(k, samples, shape):
        error = pooled.vector(place)
        for entry in k.range(row, row + window):
            target = images + corner + members[entry]
            target[0] = k.fma(weights[entry], error, target.vector())
