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


def _format(k: Emitter) -> tuple[Any, int, int]:
    """The integer as wide as a real, the bias of a real's exponent, and its further digits."""
    return (LONG, 1023, 52) if k.is_double else (WORD, 127, 23)


def _exponential_parts(k: Emitter, x: Value, more: Value | None = None) -> tuple[Value, Value]:
    """(2^(n + more), e^r - 1) for x = n log 2 + r. Where e^x would be subnormal, 2^n is zero."""
    (integer, bias, digits), degree = _format(k), 13 if k.is_double else 7
    x = k.maximum(x, -bias * math.log(2))
    # Adding this leaves n + bias in the lowest bits.
    shifter = 1.5 * 2.0**digits + bias
    shifted = k.fma(x, 1 / math.log(2), shifter)
    whole = shifted - shifter
    rest = k.fma(whole, -_LOG_TWO[1], k.fma(whole, -_LOG_TWO[0], x))
    series = polynomial(k, [1 / math.factorial(n) for n in range(1, degree + 1)], rest)
    shifted = shifted if more is None else shifted + more
    return (shifted.bits_as(integer) << digits).bits_as(k.real), series * rest


def _small_exp(k: Emitter, x: Value) -> Value:
    """For x <= 0."""
    power, excess = _exponential_parts(k, x)
    return k.fma(power, excess, power)


def exp(k: Emitter, x: Value) -> Value:
    """The largest results need a power of two that is itself too large, so it comes in two."""
    largest = (_format(k)[1] + 1.4) * math.log(2)
    is_large = x > 1
    x = k.minimum(x, largest)
    power, excess = _exponential_parts(k, x, k.where(is_large, -1, 0))
    return k.fma(power, excess, power) * k.where(is_large, 2, 1)


def expm1(k: Emitter, x: Value) -> Value:
    power, excess = _exponential_parts(k, k.minimum(x, 1))
    return k.where(x > 1, exp(k, x) - 1, k.fma(power, excess, power - 1))


def sigmoid(k: Emitter, x: Value) -> Value:
    small = _small_exp(k, -k.math("fabs", x))
    return k.where(x < 0, small, 1) / (1 + small)


def tanh(k: Emitter, x: Value) -> Value:
    power, excess = _exponential_parts(k, -2 * k.math("fabs", x))
    excess = k.fma(power, excess, power - 1)
    return k.math("copysign", excess / (2 + excess), x)


def log(k: Emitter, x: Value) -> Value:
    """With x = 2^n m and m near 1, it is n log 2 + 2 artanh((m - 1) / (m + 1))."""
    integer, bias, digits = _format(k)
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = k.where(is_subnormal, x * 2.0**digits, x).bits_as(integer)
    mantissa = ((bits & (2**digits - 1)) | (bias << digits)).bits_as(k.real)
    is_high = mantissa > math.sqrt(2)
    whole = ((bits >> digits) - bias).to(WORD).to(k.real) + k.where(is_high, 1, 0)
    whole -= k.where(is_subnormal, digits, 0)
    mantissa = k.where(is_high, 0.5 * mantissa, mantissa)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = [2 / (2 * n + 1) for n in range(11 if k.is_double else 5)]
    rest = k.fma(whole, _LOG_TWO[1], ratio * polynomial(k, series, ratio * ratio))
    beyond = k.where(x.equals(0), -math.inf, k.where(x > 0, math.inf, math.nan))
    return k.where((x > 0) & (x < math.inf), k.fma(whole, _LOG_TWO[0], rest), beyond)


def log1p(k: Emitter, x: Value) -> Value:
    """The quotient makes up for the rounding of 1 + x."""
    rounded = (1 + x) - 1
    return k.where(rounded.equals(0) | x.equals(math.inf), x, log(k, 1 + x) * (x / rounded))


def erf(k: Emitter, x: Value) -> Value:
    """erfc(z) exp(z^2) is smooth in t = 2 / (2 + z), so an interpolating polynomial serves."""

    def scaled_erfc(t: Any) -> Any:
        return np.vectorize(math.erfc)(2 / t - 2) * np.exp((2 / t - 2) ** 2)

    domain = 2 / (2 + _LARGEST_ERFC_ARGUMENT), 1
    degree = 24 if k.is_double else 10
    fit = Chebyshev.interpolate(scaled_erfc, degree, domain)
    shift, stretch = fit.mapparms()
    z = k.math("fabs", x)
    powers = fit.convert(domain, Polynomial).coef
    tail = _small_exp(k, -z * z) * polynomial(k, powers, 2 * stretch / (2 + z) + shift)
    return k.math("copysign", 1 - tail, x)
