"""Special functions, as formulas in float64. Each states its derivative."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from numpy.polynomial import Polynomial

from singe.core import dtypes
from singe.core.errors import ArgumentError
from singe.interop.pytorch.ops.table import op, rewrite
from singe.tensor.base import Tensor
from singe.tensor.ops import functions, logic, rounding
from singe.tensor.tape import taped, wrt

Function = Callable[[Tensor], Tensor]

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B(2), B(4) and so on."""
_SHIFT = 12
"""Stirling's series are exact to float64 from here on."""
_TAIL = 2.5
"""Where 1 - erf(x) has lost three digits, and a continued fraction takes over."""
_SLOPE = 2 / math.sqrt(math.pi)


def _with_slope(slope: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Function], Function]:
    """`slope(x, y)` is the derivative of the formula, which is given untracked float64."""

    def decorate(formula: Function) -> Function:
        @functools.wraps(formula)
        def function(x: Tensor) -> Tensor:
            x = x.astype(dtypes.float64)
            y = formula(x.detach())
            return taped(y, wrt(x, lambda grad, x, y: grad * slope(x, y), x, y))

        return function

    return decorate


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x ** 2) * erfc(x) for x from `_TAIL` on, by Laplace's continued fraction."""
    denominator = x = x.clip(_TAIL)
    for k in range(28, 0, -1):
        denominator = x + (k / 2) / denominator
    return (_SLOPE / 2) / denominator


@op("erfc")
@_with_slope(lambda x, _: -_SLOPE * (-x * x).exp())
def erfc(x: Tensor) -> Tensor:
    return logic.where(x > _TAIL, _scaled_tail(x) * (-x * x).exp(), 1 - functions.erf(x))


@op("special_erfcx")
@_with_slope(lambda x, y: 2 * x * y - _SLOPE)
def erfcx(x: Tensor) -> Tensor:
    return logic.where(x > _TAIL, _scaled_tail(x), (x * x).exp() * (1 - functions.erf(x)))


@op("special_log_ndtr")
@_with_slope(lambda x, y: (-x * x / 2 - y).exp() / math.sqrt(math.tau))
def log_normal_cdf(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    return logic.where(x < -1, (erfcx(-t) / 2).log() - t * t, (-erfc(t) / 2).log1p())


def _error_quantile(near: Tensor, far: Tensor) -> Tensor:
    """The x >= 0 with erf(x) = near and erfc(x) = far. Whichever is smaller is used."""
    # Winitzki's approximation has three digits, and each of Halley's steps triples them.
    w = -(far * (1 + near)).log()
    t = 2 / (math.pi * 0.147) - w / 2
    x = ((t * t + w / 0.147).sqrt() - t).clip(0).sqrt()
    for _ in range(3):
        # In the tail the step is taken on log(erfc(x)), which is nearly a parabola.
        scaled = erfcx(x)
        tail = x + (scaled.log() - x * x - far.log()) * scaled / _SLOPE
        step = (functions.erf(x) - near) * (x * x).exp() / _SLOPE
        x = logic.where(near < 0.99, x - step / (1 + x * step), tail)
    return logic.where(far == 0, math.inf, x)


@op("erfinv")
@_with_slope(lambda _, y: (y * y).exp() / _SLOPE)
def erfinv(x: Tensor) -> Tensor:
    return rounding.copysign(_error_quantile(abs(x), 1 - abs(x)), x)


@op("special_ndtri")
@_with_slope(lambda _, y: math.sqrt(math.tau) * (y * y / 2).exp())
def normal_quantile(p: Tensor) -> Tensor:
    x = _error_quantile(abs(2 * p - 1), 2 * logic.where(p < 0.5, p, 1 - p))
    return rounding.copysign(x * math.sqrt(2), p - 0.5)


def _angle(x: Tensor) -> Tensor:
    """pi * x, less a multiple of pi, so that it is exactly 0 at the poles."""
    return math.pi * (x - rounding.round(x))


def _series(z: Tensor, factors: list[float]) -> Tensor:
    """The sum of factors[k - 1] / z ** (2 * k)."""
    square = 1 / (z * z)
    return functools.reduce(lambda total, c: (total + c) * square, reversed(factors), square * 0)


@op("lgamma")
@_with_slope(lambda x, _: polygamma(0, x))
def lgamma(x: Tensor) -> Tensor:
    positive = logic.where(x < 0, 1 - x, x)
    small = positive.clip(max=_SHIFT)
    product = functools.reduce(lambda total, k: total * (small + k), range(1, _SHIFT), small)
    z = logic.where(positive < _SHIFT, positive + _SHIFT, positive)
    factors = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    y = (z - 0.5) * z.log() - z + math.log(math.tau) / 2 + z * _series(z, factors)
    y = logic.where(positive < _SHIFT, y - product.log(), y)
    y = logic.where(x < 0, (math.pi / abs(_angle(x).sin())).log() - y, y)
    return logic.where(logic.isinf(x), math.inf, logic.where((x == 1) | (x == 2), 0, y))


def polygamma(n: int, x: Tensor) -> Tensor:
    if n < 0:
        raise ArgumentError(f"polygamma: n must be at least 0, got {n}.")
    return _with_slope(lambda x, _: polygamma(n + 1, x))(functools.partial(_polygamma, n))(x)


def _polygamma(n: int, x: Tensor) -> Tensor:
    positive, shift, factorial = logic.where(x < 0, 1 - x, x), _SHIFT + n, math.factorial
    z = positive + shift
    terms = enumerate(_BERNOULLI, 1)
    factors = [b * factorial(2 * k + n - 1) / factorial(2 * k) for k, b in terms]
    y = (_series(z, factors) + factorial(n) / (2 * z)) / z**n
    y = y + (float(factorial(n - 1)) / z**n if n else -z.log())
    skipped = [positive, *(positive + k for k in range(1, shift))]  # -0.0 keeps its sign
    y = y + float(factorial(n)) * sum((1 / term) ** (n + 1) for term in skipped)
    # The reflection formula has the nth derivative of the cotangent, a polynomial in it.
    derivative, cotangent = Polynomial([0, 1]), 1 / functions.tan(_angle(x))
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-1, 0, -1])
    *lower, highest = map(float, derivative.coef)
    wave = highest * cotangent
    for factor in reversed(lower[1:]):
        wave = (wave + factor) * cotangent
    reflected = -y - math.pi ** (n + 1) * (wave + lower[0])
    at_pole = math.nan if n == 0 else math.inf if n % 2 else -math.inf
    return logic.where(x < 0, logic.where(x == x.floor(), at_pole, reflected), y if n % 2 else -y)


op("digamma")(functools.partial(polygamma, 0))


op("polygamma")(polygamma)


@rewrite("polygamma_")
def polygamma_in_place(x: Any, n: int) -> Any:
    return x.copy_(x.polygamma(n))
