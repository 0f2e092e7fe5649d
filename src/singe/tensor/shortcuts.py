"""Fast paths for the most common operators, to cut Python's overhead in uncompiled code.

Gradient rules and optimizers are mostly arithmetic on untracked floats of one type. That needs no
promotion, no tape and no tensor for a scalar. Other operands take the ordinary path.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from singe.core import dtypes
from singe.core.ops import Op
from singe.graph import tracing
from singe.tensor import precision
from singe.tensor.base import Operand, Tensor
from singe.tensor.dispatch import shared_scalar

Method = Callable[[Tensor, Operand], Tensor]

_WIDE_FLOATS = (dtypes.float32, dtypes.float64)
_tensor_of = Tensor._of


def arithmetic_operator(op: Op, reflected: bool = False) -> Callable[[Method], Method]:
    """Add the fast path to an operator of `Tensor`. If `reflected`, `self` comes second."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def quickly(self: Tensor, other: Operand) -> Tensor:
            if type(self) is not Tensor or self._node is not None:
                return method(self, other)
            backend, shape, dtype = self._backend, self._shape, self._dtype
            if dtype not in _WIDE_FLOATS or tracing.thread.trace is not None:
                return method(self, other)
            if precision.thread.recipes is not None:
                return method(self, other)
            if type(other) is Tensor:
                if other._node is not None or other._dtype is not dtype:
                    return method(self, other)
                sizes = other._shape
                if other._backend is not backend or (sizes != shape and sizes and shape):
                    return method(self, other)
                values, shape = other._data, shape or sizes
            # a cache confuses 0.0 and -0.0
            elif (type(other) is float or type(other) is int) and other:
                values = shared_scalar(backend, float(other), dtype)
            else:
                return method(self, other)
            inputs = (values, self._data) if reflected else (self._data, values)
            return _tensor_of(backend, backend.run(op, inputs, shape, dtype, None), shape, dtype)

        return quickly

    return decorate
