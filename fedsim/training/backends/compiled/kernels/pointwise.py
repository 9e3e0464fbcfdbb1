"""Activations and dropout. Each works in place, and leaves its slopes for the backward pass."""

import math
from collections.abc import Callable

from fedsim.core.randomness import GOLDEN_GAMMA, SPLITMIX_ROUNDS, SPLITMIX_SHIFT
from fedsim.training.backends.compiled.kernels import functions
from fedsim.training.backends.compiled.llvm.emitter import (
    WORD,
    Array,
    Double,
    Emitter,
    Value,
)
from fedsim.training.backends.compiled.program import KernelCall, kernel
from fedsim.training.dropout import MASK_BITS, MASK_ROUNDS

Pair = tuple[Value, Value]

_SATURATED = 1e4


def _activation(
    function: Callable[[Emitter, Value, Value, Value], Pair],
) -> Callable[..., KernelCall]:
    """`function` gives the value and the slope at x, for the layer's options p and q."""

    def apply(
        k: Emitter,
        values: Array,
        slopes: Array,
        rows: Value,
        pitch: Value,
        features: Value,
        p: Double,
        q: Double,
    ) -> None:
        options = [k.splat(option.to(k.real)) for option in (p, q)]
        for row_start in k.range(0, rows * pitch, pitch):
            for first in k.range(0, features, k.lanes):
                value, slope = function(k, values.vector(row_start + first), *options)
                # Padding must stay zero, or weights that do not exist would learn from it.
                is_real = k.places(first) < features.to(WORD)
                values[row_start + first] = k.where(is_real, value, 0)
                slopes[row_start + first] = k.where(is_real, slope, 0)

    return kernel(apply, function.__name__)


@_activation
def clamp(k: Emitter, x: Value, low: Value, high: Value) -> Pair:
    return k.minimum(k.maximum(x, low), high), k.where((x <= low) | (x >= high), 0, 1)


@_activation
def leaky_relu(k: Emitter, x: Value, leak: Value, _: Value) -> Pair:
    slope = k.where(x > 0, 1, leak)
    return slope * x, slope


@_activation
def elu(k: Emitter, x: Value, alpha: Value, scale: Value) -> Pair:
    below = alpha * functions.expm1(k, k.minimum(x, 0))
    return scale * k.where(x > 0, x, below), scale * k.where(x > 0, 1, below + alpha)


@_activation
def sigmoid(k: Emitter, x: Value, *_: Value) -> Pair:
    y = functions.sigmoid(k, x)
    return y, y * (1 - y)


@_activation
def tanh(k: Emitter, x: Value, *_: Value) -> Pair:
    y = functions.tanh(k, x)
    return y, 1 - y * y


@_activation
def swish(k: Emitter, x: Value, linear: Value, cubic: Value) -> Pair:
    """x sigmoid(linear x + cubic x^3), which is SiLU or the tanh form of GELU."""
    # The gate is 0 or 1 long before, and an infinite square times 0 would not be a number.
    square = k.where(k.math("fabs", x) < _SATURATED, x * x, _SATURATED**2)
    gate = functions.sigmoid(k, x * k.fma(cubic, square, linear))
    return x * gate, gate + x * gate * (1 - gate) * k.fma(3 * cubic, square, linear)


@_activation
def gelu(k: Emitter, x: Value, *_: Value) -> Pair:
    share, density = functions.normal_cdf(k, x), functions.exp(k, -0.5 * x * x)
    return x * share, k.fma(x, density * (2 * math.pi) ** -0.5, share)


@_activation
def softplus(k: Emitter, x: Value, beta: Value, threshold: Value) -> Pair:
    z = beta * x
    small = functions.exp(k, -k.math("fabs", z))
    value = (k.maximum(z, 0) + functions.log1p(k, small)) / beta
    slope = k.where(z < 0, small, 1) / (1 + small)
    return k.where(z > threshold, x, value), k.where(z > threshold, 1, slope)


@kernel
def dropout(
    k: Emitter,
    values: Array,
    slopes: Array,
    samples: Value,
    pixels: Value,
    pitch: Value,
    first_sample: Value,
    sample_stride: Value,
    pixel_stride: Value,
    channel_stride: Value,
    seed: Value,
    salt: Value,
    threshold: Value,
    scale: Double,
) -> None:
    """The masks of `training/dropout.py`. The strides give a value's place in PyTorch's mask."""
    key = (seed ^ salt) + _signed(GOLDEN_GAMMA, 64)
    for shift, factor in SPLITMIX_ROUNDS:
        key = (key ^ (key >> shift)) * _signed(factor, 64)
    key ^= key >> SPLITMIX_SHIFT
    halves: list[Value | int] = [key.to(WORD), (key >> 32).to(WORD), 0]
    for sample in k.range(0, samples):
        for pixel in k.range(0, pixels):
            row = (sample * pixels + pixel) * pitch
            corner = (first_sample + sample) * sample_stride + pixel * pixel_stride
            for first in k.range(0, pitch, k.lanes):
                bits = k.places(first) * channel_stride.to(WORD) + corner.to(WORD)
                for half, (factor, shift) in zip(halves, MASK_ROUNDS, strict=True):
                    bits = (bits ^ half) * _signed(factor, 32)
                    bits ^= bits >> shift
                is_kept = (bits >> (32 - MASK_BITS)) >= threshold.to(WORD)
                slope = k.where(is_kept, scale.to(k.real), 0)
                values[row + first], slopes[row + first] = slope * values.vector(row + first), slope


def _signed(number: int, bits: int) -> int:
    return number - (number >> (bits - 1) << bits)
