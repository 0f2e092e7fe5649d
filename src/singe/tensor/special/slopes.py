"""Giving a formula the derivative of the function that it approximates."""

from __future__ import annotations

import functools
from collections.abc import Callable

from singe.tensor.base import Tensor
from singe.tensor.formulas import formula
from singe.tensor.tape import taped, wrt

Function = Callable[[Tensor], Tensor]


def with_slope(slope: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Function], Function]:
    """`slope(x, y)` is the derivative. The formula gets untracked values, and may run fused."""

    def decorate(approximation: Function) -> Function:
        fused = formula(lambda x: [approximation(x)])

        @functools.wraps(approximation)
        def function(x: Tensor) -> Tensor:
            (y,) = fused(x.detach())
            return taped(y, wrt(x, lambda grad, x, y: grad * slope(x, y), x, y))

        return function

    return decorate
