"""Exact draws from the gamma and Poisson distributions, and the gradients of draws.

Everything here is float64, so that the devices' different roundings don't change a draw.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.distributions import tails
from singe.distributions.formulas import gamma_log_density
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic, typeinfo
from singe.tensor.random import sampling
from singe.tensor.tape import taped, wrt
from singe.transforms.loops import while_loop

_LEAST_REJECTED_RATE = 10
_MOST_COUNTED = 50
"""Under that rate, the chance of a greater count is below 1e-18."""


def open_unit(like: Tensor) -> Tensor:
    """Uniform values in that shape, which are never 0 or 1."""
    return sampling.uniform(like.shape, dtype=dtypes.float64, device=like.device).clip(2.0**-54)


def _first_accepted(propose: Callable[[], tuple[Tensor, Tensor]], wanted: Tensor) -> Tensor:
    """Rejection sampling, where `wanted` is true. `propose` gives candidates, and which to reject.

    A comparison with NaN must not reject, or a bad parameter would never end the loop.
    """

    def attempt(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        (kept, is_pending), (candidates, is_rejected) = state, propose()
        return logic.where(is_pending, candidates, kept), is_pending & is_rejected

    start = creation.zeros_like(wanted, dtype=dtypes.float64), wanted
    return while_loop(lambda state: state[1].any(), attempt, start)[0]


def log_gamma(concentration: Tensor) -> Tensor:
    """The logarithms of untracked draws from Gamma(concentration, 1), which may underflow.

    This is Marsaglia and Tsang's method. A concentration under 1 is raised by 1, and the draw is
    scaled down.
    """
    a = concentration.detach().astype(dtypes.float64)
    d = logic.where(a < 1, a + 1, a) - 1 / 3

    def propose() -> tuple[Tensor, Tensor]:
        z = sampling.normal(a.shape, dtype=dtypes.float64, device=a.device)
        root = z / (9 * d).sqrt()
        log_v = 3 * root.log1p()
        bound = z * z / 2 + d * (log_v - log_v.expm1())
        return log_v, (root <= -1) | (open_unit(a).log() > bound)

    scaling = logic.where(a < 1, open_unit(a).log() / a, 0)
    return logic.where(a >= 0, d.log() + _first_accepted(propose, a > 0) + scaling, math.nan)


def poisson(rate: Tensor) -> Tensor:
    """Untracked draws: by inversion for a small rate, or by Hörmann's transformed rejection."""
    mean = rate.detach().astype(dtypes.float64)
    is_large = mean >= _LEAST_REJECTED_RATE
    b = 0.931 + 2.53 * mean.sqrt()
    a = 0.02483 * b - 0.059

    def propose() -> tuple[Tensor, Tensor]:
        u = open_unit(mean) - 0.5
        edge = 0.5 - abs(u)
        k = ((2 * a / edge + b) * u + mean + 0.43).floor()
        height = open_unit(mean) * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
        return k, (k < 0) | (height.log() > gamma_log_density(k + 1, mean))

    small = _by_inversion(logic.where(is_large, 0, mean))
    counts = logic.where(is_large, _first_accepted(propose, is_large), small)
    return logic.where(mean == math.inf, mean, logic.where(mean >= 0, counts, math.nan))


def _by_inversion(mean: Tensor) -> Tensor:
    """Subtract each count's chance from a uniform value, until none of it is left."""

    def is_open(state: tuple[Tensor, ...]) -> Tensor:
        count, _, left = state
        return (left > 0) & (count < _MOST_COUNTED)

    def count_on(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        count, chance, left = state
        chance = chance * mean / (count + 1)
        return logic.where(left > 0, count + 1, count), chance, left - chance

    of_zero = (-mean).exp()
    start: tuple[Tensor, ...] = creation.zeros_like(mean), of_zero, open_unit(mean) - of_zero
    return while_loop(lambda state: is_open(state).any(), count_on, start)[0]


def inside(x: Tensor, dtype: DType, *, below_one: bool = False) -> Tensor:
    """Round positive values, but not to 0 or to inf, where a density's logarithm is infinite."""
    info = typeinfo.finfo(dtype)
    return x.clip(info.smallest_normal, 1 - info.eps / 2 if below_one else info.max).astype(dtype)


# Implicit reparameterisation: a draw moves with the parameters so that it keeps its rank. As in
# PyTorch, the gradient is that at the value returned, after its rounding.


def gamma(concentration: Tensor, rate: Tensor) -> Tensor:
    """Tracked draws from the gamma distribution, in the type and shape of its parameters."""
    a, log_rate = concentration.astype(dtypes.float64), rate.astype(dtypes.float64).log()
    x = inside((log_gamma(a) - log_rate.detach()).exp(), concentration.dtype)

    def rule(grad: Tensor, a: Tensor, log_rate: Tensor, x: Tensor) -> Tensor:
        x = x.astype(dtypes.float64)
        return grad * x * tails.log_gamma_drift(a, x.log() + log_rate)

    return taped(x, wrt(a, rule, a, log_rate, x), wrt(log_rate, lambda grad, x: -grad * x, x))


def beta(concentration1: Tensor, concentration0: Tensor) -> Tensor:
    """As `gamma`, for the beta distribution."""
    a, b = concentration1.astype(dtypes.float64), concentration0.astype(dtypes.float64)
    logit = log_gamma(a) - log_gamma(b)
    gap = (-abs(logit)).sigmoid()  # sigmoid itself would skip every second float below 1
    x = inside(logic.where(logit > 0, 1 - gap, gap), concentration1.dtype, below_one=True)

    def rule(sign: int) -> Callable[..., Tensor]:
        def gradient(grad: Tensor, own: Tensor, other: Tensor, x: Tensor) -> Tensor:
            x = x.astype(dtypes.float64)
            drift = tails.logit_beta_drift(own, other, sign * (x.log() - (-x).log1p()))
            return grad * (x * (1 - x)) * (sign * drift)

        return gradient

    return taped(x, wrt(a, rule(1), a, b, x), wrt(b, rule(-1), b, a, x))


def student(df: Tensor, dtype: DType) -> Tensor:
    """As `gamma`, for Student's t. `df` is float64."""
    half = df.detach() / 2
    z = sampling.normal(df.shape, dtype=dtypes.float64, device=df.device)
    size = inside(abs(z) * ((half.log() - log_gamma(half)) / 2).exp(), dtype)

    def rule(grad: Tensor, df: Tensor, t: Tensor) -> Tensor:
        # df / (df + t ** 2) follows Beta(df / 2, 1 / 2).
        t = t.astype(dtypes.float64)
        logit = df.log() - 2 * abs(t).log()
        drift = tails.logit_beta_drift(df / 2, creation.full_like(df, 0.5), logit)
        return grad * t * (1 / df - drift / 2) / 2

    t = logic.where(z < 0, -size, size)
    return taped(t, wrt(df, rule, df, t))
