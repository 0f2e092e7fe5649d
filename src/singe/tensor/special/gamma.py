"""The logarithm of the gamma function, and its derivatives.

Order 0 is log |gamma(x)|, order 1 is digamma, and so on. Stirling's series serves large operands,
a recurrence moves small ones, and the reflection formula gives the negative ones.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, creation, logic, rounding
from singe.tensor.special.slopes import Function, with_slope

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B(2), B(4) and so on."""
LARGE = 10
"""Stirling's series is exact to float64 from here on."""
_TAYLOR_TERMS = 26
"""Each is under a quarter of the one before."""


def lgamma(x: Tensor, /) -> Tensor:
    """log |gamma(x)|, which is inf at 0 and at the negative integers."""
    return _of_any_type("lgamma", 0, x)


def digamma(x: Tensor, /) -> Tensor:
    """The derivative of `lgamma`. It is -inf at 0, and NaN at the negative integers."""
    return _of_any_type("digamma", 1, x)


def _of_any_type(name: str, order: int, x: Tensor) -> Tensor:
    x = conversion.as_float(name, x)
    return log_gamma(order)(conversion.widen(x)).astype(x.dtype)


@functools.cache
def log_gamma(order: int) -> Function:
    """For any real operand."""

    @with_slope(lambda x, _: log_gamma(order + 1)(x))
    def function(x: Tensor) -> Tensor:
        return _reflected_derivative(order, x) if order else _reflected_value(x)

    return function


@functools.cache
def positive_log_gamma(order: int) -> Function:
    """As `log_gamma`, with less work, for operands from 0 up."""

    @with_slope(lambda x, _: positive_log_gamma(order + 1)(x))
    def function(x: Tensor) -> Tensor:
        return _derivative(order, x) if order else _value(x)

    return function


@functools.cache
def stirling_error(order: int) -> Function:
    """lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2, for x > 0.

    It is near 1 / (12 x). Formulas that are written with it need not subtract large terms.
    """

    @with_slope(lambda x, _: stirling_error(order + 1)(x))
    def function(x: Tensor) -> Tensor:
        whole = _derivative(order, x) if order else _value(x)
        return logic.where(x < LARGE, whole - _leading_terms(order, x), _series(order, x))

    return function


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """lgamma(a) + lgamma(b) - lgamma(a + b) for a, b > 0, also where one is far the larger."""
    error, total = stirling_error(0), a + b
    shares = (a - 0.5) * (b / a).log1p() + (b - 0.5) * (a / b).log1p()
    return error(a) + error(b) - error(total) - shares - (total / math.tau).log() / 2


def digamma_rise(a: Tensor, step: Tensor) -> Tensor:
    """digamma(a + step) - digamma(a) for a > 0, also where `a` is far the larger."""
    error, total = stirling_error(1), a + step
    return (step / a).log1p() + step / total / (2 * a) + (error(total) - error(a))


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """The constant term comes first."""
    *lower, highest = coefficients
    total = creation.full_like(x, highest) if not lower else highest * x + lower.pop()
    return functools.reduce(lambda total, c: total * x + c, reversed(lower), total)


def _leading_terms(order: int, z: Tensor) -> Tensor:
    if order == 0:
        return (z - 0.5) * (z.log() - 1) + (math.log(math.tau) - 1) / 2
    if order == 1:
        return z.log() - 0.5 / z
    factor = (-1.0) ** order * math.factorial(order - 2)
    return factor * (1 + (order - 1) / 2 / z) * (1 / z) ** (order - 1)


def _series(order: int, z: Tensor) -> Tensor:
    factors = [
        (-1) ** order * b * math.factorial(2 * k + order - 2) / math.factorial(2 * k)
        for k, b in enumerate(_BERNOULLI, 1)
    ]
    inverse = 1 / z
    return _polynomial(factors, inverse * inverse) * inverse ** (order + 1)


@functools.cache
def _taylor_at_two() -> list[float]:
    """Those of lgamma(2 + t) / t, where t ** (k - 1) has (-1) ** k (zeta(k) - 1) / k."""

    def zeta_less_one(k: int, n: int = 2000) -> float:
        rest = n ** (1 - k) / (k - 1) + n**-k / 2 + k * n ** (-k - 1) / 12  # Euler and Maclaurin
        return math.fsum([rest, *(j**-k for j in range(2, n))])

    first = 0.42278433509846713  # 1 less Euler's constant
    return [first, *((-1) ** k * zeta_less_one(k) / k for k in range(2, _TAYLOR_TERMS + 1))]


def _value(x: Tensor) -> Tensor:
    """For x from -1/2 up. Expanding about 2 keeps the digits beside the zeros at 1 and 2."""
    nearest = rounding.round(x)
    offset = x - nearest
    above = [logic.where(nearest >= k + 2, x - k, 1) for k in range(1, LARGE - 1)]
    below = logic.where(nearest == 1, x, abs(x * (x + 1)))
    steps = logic.where(nearest < 2, below, functools.reduce(Tensor.__mul__, above)).log()
    small = offset * _polynomial(_taylor_at_two(), offset) + logic.where(nearest < 2, -steps, steps)
    return logic.where(x < LARGE, small, _leading_terms(0, x) + _series(0, x))


def _derivative(order: int, x: Tensor) -> Tensor:
    """For x from 0 up."""
    shift = LARGE + order - 1
    skipped = [*(x + k for k in range(shift - 1, 0, -1)), x]  # -0.0 keeps its sign
    total = functools.reduce(Tensor.__add__, [(1 / term) ** order for term in skipped])
    shifted = _leading_terms(order, x + shift) + _series(order, x + shift)
    return shifted + (-1.0) ** order * math.factorial(order - 1) * total


def _angle(x: Tensor) -> Tensor:
    """pi * x, less a multiple of pi, so that it is exactly 0 at the poles."""
    return math.pi * (x - rounding.round(x))


def _reflected_value(x: Tensor) -> Tensor:
    is_reflected = x < -0.5
    y = _value(logic.where(is_reflected, -x, x))
    reflected = -abs(x * _angle(x).sin() / math.pi).log() - y
    return logic.where(is_reflected, logic.where(x == x.floor(), math.inf, reflected), y)


def _reflected_derivative(order: int, x: Tensor) -> Tensor:
    # The reflection formula has a derivative of the cotangent, which is a polynomial in it.
    wave, angle = np.polynomial.Polynomial([0, math.pi]), _angle(x)
    for _ in range(order - 1):
        wave = wave.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    cotangent = angle.cos() / angle.sin()  # ONNX Runtime has no tangent in float64
    y = _derivative(order, logic.where(x < 0, 1 - x, x))
    reflected = (y if order % 2 else -y) - _polynomial(list(map(float, wave.coef)), cotangent)
    at_pole = math.nan if order == 1 else -math.inf if order % 2 else math.inf
    return logic.where(x < 0, logic.where(x == x.floor(), at_pole, reflected), y)
