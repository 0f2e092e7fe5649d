"""Tail areas of the gamma and beta distributions, and how a quantile moves with a parameter.

The logarithm u of a gamma variable, and the logit u of a beta variable, have smooth log-concave
densities f. So a tail's area, divided by f at its start, is the integral of exp(-drop(w)) over the
distance w into the tail, where `drop` is convex and starts at 0. One rule of Gauss and Legendre
gives that for all parameters, where series and continued fractions would need a case for each
range and a loop. It is made of plain ops, and so has derivatives of any order.

A small concentration makes a left tail decay too slowly for the rule. That tail is integrated by
parts once, which adds 1 to the concentration. Everything here is float64.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.distributions.formulas import gamma_log_density
from singe.graph import tracing
from singe.nn.activations.functions import logsigmoid
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic
from singe.tensor.special.gamma import digamma_rise, positive_log_gamma

_POINTS = 40
_DEPTH = 36
"""The drop at which an integral ends: exp(-36) is float64's rounding error."""
_REACHES = np.geomspace(3, 48, 8)
"""Where it may end, in units of the first decay. The slowest tails reach the depth before 48."""
_ELEMENTS_AT_ONCE = 2**15

Integrand = Callable[[Tensor], tuple[Tensor, Sequence[Tensor]]]
"""From distances, along a new first axis, to the drop and to the factors of further integrals."""


@functools.cache
def _rule() -> tuple[Array, Array]:
    """The points and weights on [0, 1]."""
    points, weights = np.polynomial.legendre.leggauss(_POINTS)
    return (points + 1) / 2, weights / 2


def _integrals(integrand: Integrand, slope: Tensor, curvature: Tensor) -> list[Tensor]:
    """That of exp(-drop), and of it times each factor. The drop starts with this slope and bend."""
    unit = 1 / (slope.detach() + curvature.detach().sqrt())

    def column(values: Array) -> Tensor:
        return creation.tensor(values.reshape(-1, *[1] * unit.ndim), dtypes.float64, unit.device)

    reaches = column(_REACHES) * unit
    end = logic.where(integrand(reaches)[0] > _DEPTH, reaches, _REACHES[-1] * unit).min(0)
    # Compiled, the terms are summed as they are made. Uncompiled they take memory.
    step = _POINTS if tracing.thread.trace else max(_ELEMENTS_AT_ONCE // max(unit.size, 1), 1)
    totals: list[Tensor] = []
    for start in range(0, _POINTS, step):
        points, weights = (column(x[start : start + step]) for x in _rule())
        drop, factors = integrand(points * end)
        terms = weights * (-drop).exp()
        sums = [terms.sum(0), *((terms * factor).sum(0) for factor in factors)]
        totals = [x + y for x, y in zip(totals, sums, strict=True)] if totals else sums
    return [total * end for total in totals]


class _GammaTail(NamedTuple):
    is_left: Tensor
    area: Tensor
    """Of the tail away from the mode, divided by the density of log(x)."""
    moment: Tensor
    """How `area` changes with the concentration, but for a term -area / a on the left."""


def _gamma_tail(a: Tensor, x: Tensor) -> _GammaTail:
    is_left = x < a + 1
    raised = logic.where(is_left, a + 1, a)

    def integrand(w: Tensor) -> tuple[Tensor, list[Tensor]]:
        step = logic.where(is_left, -w, w)
        return x * step.expm1() - raised * step, [step]

    area, moment = _integrals(integrand, abs(x - raised), x)
    return _GammaTail(
        is_left,
        logic.where(is_left, (1 + x * area) / a, area),
        logic.where(is_left, x * moment / a, moment),
    )


def gamma_cdf(a: Tensor, x: Tensor) -> Tensor:
    """The regularised lower incomplete gamma function."""
    x = x.clip(max=1e300)
    is_zero = x == 0
    inside = logic.where(is_zero, 1, x)
    tail = _gamma_tail(a, inside)
    area = (gamma_log_density(a, inside) + inside.log()).exp() * tail.area
    return logic.where(is_zero, 0, logic.where(tail.is_left, area, 1 - area))


def log_gamma_drift(a: Tensor, log_x: Tensor) -> Tensor:
    """d log(x) / da, for an x that keeps its rank in Gamma(a, 1)."""
    tail = _gamma_tail(a, log_x.exp())
    score = log_x - positive_log_gamma(1)(logic.where(tail.is_left, a + 1, a))
    change = tail.area * score + tail.moment
    return logic.where(tail.is_left, -change, change)


def logit_beta_drift(a: Tensor, b: Tensor, logit: Tensor) -> Tensor:
    """d logit(x) / da, for an x that keeps its rank in Beta(a, b)."""
    # A right tail is the left one of the mirrored distribution, Beta(p, q) at 1 - x.
    is_left = logit < ((a + 1) / (b + 1)).log()
    p, q = logic.where(is_left, a, b), logic.where(is_left, b, a)
    u = logic.where(is_left, logit, -logit)
    x, y, total = u.sigmoid(), (-u).sigmoid(), a + b
    is_low = u < 0

    def integrand(w: Tensor) -> tuple[Tensor, list[Tensor]]:
        # How far log(x) and log(1 - x) drop. They differ by w, and the smaller is computed.
        smaller = (logic.where(is_low, x, y) * logic.where(is_low, -w, w).expm1()).log1p()
        of_x = logic.where(is_low, smaller + w, smaller)
        of_y = logic.where(is_low, smaller, smaller - w)
        return (p + 1) * of_x + q * of_y, [logic.where(is_left, of_x, of_y)]

    inner, moment = _integrals(integrand, abs((p + 1) * y - q * x), (total + 1) * x * y)

    score = logsigmoid(logit) + digamma_rise(a, b) - logic.where(is_left, 1 / a, 0)
    change = ((1 + total * x * inner) * score + x * (inner - total * moment)) / p
    return logic.where(is_left, -change, change)
