"""The tails and inverses of the error function. Operands are float64."""

from __future__ import annotations

import math

from singe.tensor.base import Tensor
from singe.tensor.ops import functions, logic, rounding
from singe.tensor.special.slopes import with_slope

_TAIL = 2.5
"""Where 1 - erf(x) has lost three digits, and a continued fraction takes over."""
_SLOPE = 2 / math.sqrt(math.pi)


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x ** 2) * erfc(x) for x from `_TAIL` on, by Laplace's continued fraction."""
    denominator = x = x.clip(_TAIL)
    for k in range(28, 0, -1):
        denominator = x + (k / 2) / denominator
    return (_SLOPE / 2) / denominator


@with_slope(lambda x, _: -_SLOPE * (-x * x).exp())
def erfc(x: Tensor) -> Tensor:
    return logic.where(x > _TAIL, _scaled_tail(x) * (-x * x).exp(), 1 - functions.erf(x))


@with_slope(lambda x, y: 2 * x * y - _SLOPE)
def erfcx(x: Tensor) -> Tensor:
    return logic.where(x > _TAIL, _scaled_tail(x), (x * x).exp() * (1 - functions.erf(x)))


@with_slope(lambda x, y: (-x * x / 2 - y).exp() / math.sqrt(math.tau))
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


@with_slope(lambda _, y: (y * y).exp() / _SLOPE)
def erfinv(x: Tensor) -> Tensor:
    return rounding.copysign(_error_quantile(abs(x), 1 - abs(x)), x)


@with_slope(lambda _, y: math.sqrt(math.tau) * (y * y / 2).exp())
def normal_quantile(p: Tensor) -> Tensor:
    x = _error_quantile(abs(2 * p - 1), 2 * logic.where(p < 0.5, p, 1 - p))
    return rounding.copysign(x * math.sqrt(2), p - 0.5)
