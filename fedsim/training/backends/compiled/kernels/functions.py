"""Elementary functions of vectors, to the precision of their type. C's library has only scalars."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from fedsim.training.backends.compiled.llvm.emitter import LONG, WORD, Emitter, Value

# log 2 in two parts. The first has so few digits that its whole multiples are exact.
_LOG_TWO = 0.693359375, -2.1219444005469058e-4
_LARGEST_ERFC_ARGUMENT = 26.0


def polynomial(k: Emitter, coefficients: Iterable[float], x: Value) -> Value:
    """Horner's rule. The constant term comes first."""
    *lower, highest = map(float, coefficients)
    total = k.splat(highest)
    for coefficient in reversed(lower):
        total = k.fma(total, x, coefficient)
    return total


def _exponential_parts(k: Emitter, x: Value) -> tuple[Value, Value]:
    """(2^n, e^r - 1) for x = n log 2 + r <= 0. Where e^x would be subnormal, 2^n is zero."""
    integer, bias, digits, degree = (LONG, 1023, 52, 13) if k.is_double else (WORD, 127, 23, 7)
    x = k.maximum(x, -bias * math.log(2))
    # Adding this leaves n + bias in the lowest bits.
    shifter = 1.5 * 2.0**digits + bias
    shifted = k.fma(x, 1 / math.log(2), shifter)
    whole = shifted - shifter
    rest = k.fma(whole, -_LOG_TWO[1], k.fma(whole, -_LOG_TWO[0], x))
    series = polynomial(k, [1 / math.factorial(n) for n in range(1, degree + 1)], rest)
    return (shifted.bits_as(integer) << digits).bits_as(k.real), series * rest


def exp(k: Emitter, x: Value) -> Value:
    """For x <= 0."""
    power, excess = _exponential_parts(k, x)
    return k.fma(power, excess, power)


def expm1(k: Emitter, x: Value) -> Value:
    """For x <= 0."""
    power, excess = _exponential_parts(k, x)
    return k.fma(power, excess, power - 1)


def sigmoid(k: Emitter, x: Value) -> Value:
    small = exp(k, -k.math("fabs", x))
    return k.where(x < 0, small, 1) / (1 + small)


def tanh(k: Emitter, x: Value) -> Value:
    excess = expm1(k, -2 * k.math("fabs", x))
    return k.math("copysign", excess / (2 + excess), x)


def log1p(k: Emitter, x: Value) -> Value:
    """For 0 <= x <= 1, as 2 artanh(x / (2 + x))."""
    ratio = x / (2 + x)
    series = [2 / (2 * n + 1) for n in range(17 if k.is_double else 8)]
    return ratio * polynomial(k, series, ratio * ratio)


def normal_cdf(k: Emitter, x: Value) -> Value:
    """erfc(z) exp(z^2) is smooth in t = 2 / (2 + z), so an interpolating polynomial serves."""

    def scaled_erfc(t: Any) -> Any:
        return np.vectorize(math.erfc)(2 / t - 2) * np.exp((2 / t - 2) ** 2)

    domain = 2 / (2 + _LARGEST_ERFC_ARGUMENT), 1
    degree = 24 if k.is_double else 10
    fit = Chebyshev.interpolate(scaled_erfc, degree, domain)
    shift, stretch = fit.mapparms()
    z = k.math("fabs", x) * math.sqrt(0.5)
    powers = fit.convert(domain, Polynomial).coef
    tail = 0.5 * exp(k, -z * z) * polynomial(k, powers, 2 * stretch / (2 + z) + shift)
    return k.where(x < 0, tail, 1 - tail)
