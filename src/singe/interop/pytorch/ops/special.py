"""Special functions."""

from __future__ import annotations

import functools
from typing import Any

from singe.core import dtypes
from singe.core.errors import ArgumentError
from singe.interop.pytorch.ops.table import op, rewrite
from singe.tensor.base import Tensor
from singe.tensor.special import error_function, gamma
from singe.tensor.special.slopes import Function


def _in_float64(function: Function, x: Tensor) -> Tensor:
    return function(x.astype(dtypes.float64))


for name, function in {
    "erfc": error_function.erfc,
    "special_erfcx": error_function.erfcx,
    "special_log_ndtr": error_function.log_normal_cdf,
    "erfinv": error_function.erfinv,
    "special_ndtri": error_function.normal_quantile,
}.items():
    op(name)(functools.partial(_in_float64, function))

op("lgamma")(gamma.lgamma)
op("digamma")(gamma.digamma)


@op("polygamma")
def polygamma(n: int, x: Tensor) -> Tensor:
    if n < 0:
        raise ArgumentError(f"polygamma: n must be at least 0, got {n}.")
    return _in_float64(gamma.log_gamma(n + 1), x)


@rewrite("polygamma_")
def polygamma_in_place(x: Any, n: int) -> Any:
    return x.copy_(x.polygamma(n))
