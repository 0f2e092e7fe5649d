"""Terms that several densities have."""

from __future__ import annotations

import math

from singe.tensor.base import Tensor
from singe.tensor.ops import logic
from singe.tensor.special.gamma import LARGE, positive_log_gamma, stirling_error

HALF_LOG_TAU = math.log(math.tau) / 2


def times_log(factor: Tensor, x: Tensor) -> Tensor:
    """factor * log(x), which is 0 with finite gradients where both are 0."""
    return factor * logic.where((factor == 0) & (x == 0), 1, x).log()


def times_log1p(factor: Tensor, x: Tensor) -> Tensor:
    """As `times_log`, of 1 + x."""
    return factor * logic.where((factor == 0) & (x == -1), 0, x).log1p()


def gamma_log_density(a: Tensor, x: Tensor, rate: Tensor | None = None) -> Tensor:
    """That of Gamma(a, rate) at x. Without a rate, it is also Poisson(x)'s at a - 1."""
    scaled = x if rate is None else rate * x
    # The plain terms grow like a log(a), and near the mode their sum doesn't.
    is_near = (a > LARGE + 1) & (abs(scaled - a) < a / 2)
    k = logic.where(is_near, a - 1, LARGE)
    excess = (logic.where(is_near, scaled, LARGE) - k) / k
    near = k * (excess.log1p() - excess) - k.log() / 2 - HALF_LOG_TAU - stirling_error(0)(k)
    plain = times_log(a - 1, x) - scaled - positive_log_gamma(0)(a)
    if rate is None:
        return logic.where(is_near, near, plain)
    return logic.where(is_near, near + rate.log(), plain + a * rate.log())
