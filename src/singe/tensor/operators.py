# mypy: disable-error-code="misc"
# (Each `self` is a Tensor, which mypy doesn't expect of a base class.)
"""Python's operators on a `Tensor`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from singe.core.errors import ArgumentTypeError
from singe.core.ops import Op
from singe.tensor.base import Operand, Tensor, part_of_tensor
from singe.tensor.ops import (
    arithmetic,
    indexing,
    linalg,
    logic,
    promotion,
    reduction,
    stacking,
    updating,
)
from singe.tensor.shortcuts import arithmetic_operator


def _is_numeric(value: object) -> bool:
    return isinstance(value, (Tensor, int, float, np.ndarray, np.generic, list, tuple))


@part_of_tensor
class Operators:
    def __pos__(self: Tensor) -> Tensor:
        return arithmetic.positive(self)

    def __neg__(self: Tensor) -> Tensor:
        if type(self) is Tensor and self._node is None and self._dtype.is_float:
            return promotion.unary(Op.NEGATIVE, self)
        return arithmetic.negative(self)

    def __abs__(self: Tensor) -> Tensor:
        return arithmetic.abs(self)

    def __invert__(self: Tensor) -> Tensor:
        return logic.bitwise_invert(self)

    @arithmetic_operator(Op.ADD)
    def __add__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.add(self, other)

    @arithmetic_operator(Op.SUBTRACT)
    def __sub__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.subtract(self, other)

    @arithmetic_operator(Op.MULTIPLY)
    def __mul__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.multiply(self, other)

    @arithmetic_operator(Op.DIVIDE)
    def __truediv__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.divide(self, other)

    def __floordiv__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.floor_divide(self, other)

    def __mod__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.remainder(self, other)

    def __pow__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.pow(self, other)

    def __matmul__(self: Tensor, other: Tensor) -> Tensor:
        return linalg.matmul(self, other)

    def __and__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_and(self, other)

    def __or__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_or(self, other)

    def __xor__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_xor(self, other)

    def __lshift__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_left_shift(self, other)

    def __rshift__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_right_shift(self, other)

    @arithmetic_operator(Op.ADD, reflected=True)
    def __radd__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.add(other, self)

    @arithmetic_operator(Op.SUBTRACT, reflected=True)
    def __rsub__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.subtract(other, self)

    @arithmetic_operator(Op.MULTIPLY, reflected=True)
    def __rmul__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.multiply(other, self)

    @arithmetic_operator(Op.DIVIDE, reflected=True)
    def __rtruediv__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.divide(other, self)

    def __rfloordiv__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.floor_divide(other, self)

    def __rmod__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.remainder(other, self)

    def __rpow__(self: Tensor, other: Operand) -> Tensor:
        return arithmetic.pow(other, self)

    def __rmatmul__(self: Tensor, other: Tensor) -> Tensor:
        return linalg.matmul(other, self)

    def __rand__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_and(other, self)

    def __ror__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_or(other, self)

    def __rxor__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_xor(other, self)

    def __rlshift__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_left_shift(other, self)

    def __rrshift__(self: Tensor, other: Operand) -> Tensor:
        return logic.bitwise_right_shift(other, self)

    def __lt__(self: Tensor, other: Operand) -> Tensor:
        return logic.less(self, other)

    def __le__(self: Tensor, other: Operand) -> Tensor:
        return logic.less_equal(self, other)

    def __gt__(self: Tensor, other: Operand) -> Tensor:
        return logic.greater(self, other)

    def __ge__(self: Tensor, other: Operand) -> Tensor:
        return logic.greater_equal(self, other)

    def __eq__(self: Tensor, other: Operand) -> Tensor:  # type: ignore[override]
        return logic.equal(self, other) if _is_numeric(other) else NotImplemented

    def __ne__(self: Tensor, other: Operand) -> Tensor:  # type: ignore[override]
        return logic.not_equal(self, other) if _is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    def __contains__(self: Tensor, value: Operand) -> bool:
        return bool(reduction.any(logic.equal(self, value)))

    def __getitem__(self: Tensor, index: Any) -> Tensor:
        return indexing.get(self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise updating.in_place()

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        if not self.ndim:
            raise ArgumentTypeError("a zero-dimensional tensor cannot be iterated over.")
        return stacking.slices(self, 0)
