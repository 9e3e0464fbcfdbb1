"""`SecretNoise.add_to` for one row, in one pass. It computes in float64."""

import math

from fedsim.training.backends.compiled.kernels import functions
from fedsim.training.backends.compiled.llvm.emitter import (
    DOUBLE,
    SINGLE,
    Double,
    Doubles,
    Emitter,
    Integers,
    Value,
)
from fedsim.training.backends.compiled.program import kernel

_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(9)]


@kernel
def add_noise(
    k: Emitter,
    address: Value,
    width: Value,
    bits: Integers,
    spacings: Doubles,
    points: Double,
    *,
    form: int,
) -> None:
    """`form` is the size of the row's numbers, and `points` those of the grid in a deviation."""
    row, pairs = k.array(address, DOUBLE if form == 8 else SINGLE), (width + 1) / 2

    radii, rest = Doubles(k, bits.raw, DOUBLE), pairs & -k.lanes

    def measure(first: Value, mask: Value | None) -> None:
        uniform = (k.math("fabs", _as_real(bits.vector(first, mask))) + 0.5) * 2.0**-63
        (radii + first).store(-2 * functions.log(k, uniform), mask)

    def add(first: Value, masks: tuple[Value | None, Value | None]) -> None:
        radius = k.math("sqrt", radii.vector(first, masks[0])) * points
        turned = _cosine_and_sine(k, bits.vector(pairs + first, masks[0]))
        for place, direction, mask in zip((first, pairs + first), turned, masks, strict=True):
            spacing = spacings.vector(place, mask)
            total = k.fma(radius, direction, row.vector(place, mask).to(DOUBLE) / spacing)
            (row + place).store((k.math("rint", total) * spacing).to(row.element), mask)

    # In two loops, since a processor overlaps few turns of a long one.
    for first in k.range(0, rest, k.lanes):
        measure(first, None)
    measure(rest, k.first_lanes(pairs - rest))
    in_vectors = (width - pairs) & -k.lanes
    for first in k.range(0, in_vectors, k.lanes):
        add(first, (None, None))
    ends = k.first_lanes(pairs - in_vectors), k.first_lanes(width - pairs - in_vectors)
    add(in_vectors, ends)


def _as_real(integers: Value) -> Value:
    """Each half goes into the digits of a real, since AVX2 converts only one lane at a time."""
    high = ((integers >> 32) ^ 0x4530000080000000).bits_as(DOUBLE) - (2.0**84 + 2.0**63 + 2.0**52)
    return high + ((integers & 0xFFFFFFFF) | 0x4330000000000000).bits_as(DOUBLE)


def _cosine_and_sine(k: Emitter, angle: Value) -> tuple[Value, Value]:
    """Of `angle` pi / 2^63. Its top bits are the nearest quarter turn."""
    quarters = (angle + 2**61) >> 62
    rest = _as_real(angle - (quarters << 62)) * (math.pi / 2**63)
    cosine = functions.polynomial(k, _COSINE, rest * rest)
    sine = functions.polynomial(k, _SINE, rest * rest) * rest
    is_odd, sign = (quarters & 1).equals(1), k.where(quarters < 2, 1, -1)
    return sign * k.where(is_odd, -sine, cosine), sign * k.where(is_odd, cosine, sine)
