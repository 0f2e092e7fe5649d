"""Comparisons, bitwise logic and selection."""

from __future__ import annotations

import math

from singe.core import dtypes
from singe.core.errors import DTypeError
from singe.core.ops import Op
from singe.graph.free_sizes import is_free
from singe.tensor import checks, dispatch
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation, promotion
from singe.tensor.tape import taped, wrt


def _compare(name: str, op: Op, x1: Operand, x2: Operand) -> Tensor:
    a, b = promotion.unify(name, _wide_enough(x1, x2), _wide_enough(x2, x1))
    checks.broadcast(name, a._shape, b._shape)
    return promotion.binary(op, a, b, dtypes.bool_)


def _wide_enough(x: Operand, other: Operand) -> Operand:
    """Widen an int tensor to int64 if the number it is compared with is out of its range."""
    if isinstance(x, Tensor) and x._dtype.is_int and isinstance(other, int):
        low, high = x.dtype.limits
        return x if not is_free(other) and low <= other <= high else x.astype(dtypes.int64)
    return x


def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 == x2."""
    return _compare("equal", Op.EQUAL, x1, x2)


def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 != x2."""
    return _compare("not_equal", Op.NOT_EQUAL, x1, x2)


def less(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 < x2."""
    return _compare("less", Op.LESS, x1, x2)


def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 <= x2."""
    return _compare("less_equal", Op.LESS_EQUAL, x1, x2)


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 > x2."""
    return _compare("greater", Op.LESS, x2, x1)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 >= x2."""
    return _compare("greater_equal", Op.LESS_EQUAL, x2, x1)


def isnan(x: Tensor, /) -> Tensor:
    """Where `x` is NaN."""
    return _compare("isnan", Op.NOT_EQUAL, x, x)


def isinf(x: Tensor, /) -> Tensor:
    """Where `x` is infinite, of either sign."""
    return _compare("isinf", Op.EQUAL, x, math.inf) | (x == -math.inf)


def isfinite(x: Tensor, /) -> Tensor:
    """Where `x` is neither infinite nor NaN."""
    return _compare("isfinite", Op.LESS, -math.inf, x) & (x < math.inf)


def _bitwise(name: str, op: Op, x1: Operand, x2: Operand) -> Tensor:
    a, b = promotion.unify(name, x1, x2)
    if a.dtype.is_float:
        raise DTypeError(f"{name}: expected bools or ints, got {a.dtype}.")
    checks.broadcast(name, a.shape, b.shape)
    return promotion.binary(op, a, b)


def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 & x2, for bools and ints."""
    return _bitwise("bitwise_and", Op.AND, x1, x2)


def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 | x2, for bools and ints."""
    return _bitwise("bitwise_or", Op.OR, x1, x2)


def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 ^ x2, for bools and ints."""
    return _bitwise("bitwise_xor", Op.XOR, x1, x2)


def bitwise_invert(x: Tensor, /) -> Tensor:
    """~x, for bools and ints."""
    checks.tensors("bitwise_invert", x)
    all_ones = -1 if x.dtype.is_signed else x.dtype.limits[1]
    return _bitwise("bitwise_invert", Op.XOR, x, all_ones)


def _shift(name: str, op: Op, x1: Operand, x2: Operand) -> Tensor:
    a, b = promotion.unify(name, x1, x2)
    if not a.dtype.is_int:
        raise DTypeError(f"{name}: expected ints, got {a.dtype}.")
    checks.broadcast(name, a.shape, b.shape)
    return promotion.binary(op, a, b)


def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 << x2. A count that is negative or beyond the type's width shifts everything out."""
    return _shift("bitwise_left_shift", Op.SHIFT_LEFT, x1, x2)


def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 >> x2, keeping the sign. A negative or too large count shifts everything out."""
    return _shift("bitwise_right_shift", Op.SHIFT_RIGHT, x1, x2)


def _logical(name: str, op: Op, x1: Operand, x2: Operand) -> Tensor:
    truths = (
        x.astype(dtypes.bool_) if isinstance(x, Tensor) else bool(creation.as_number(name, x))
        for x in (x1, x2)
    )
    a, b = promotion.unify(name, *truths)
    checks.broadcast(name, a.shape, b.shape)
    return promotion.binary(op, a, b)


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Where neither operand is zero."""
    return _logical("logical_and", Op.AND, x1, x2)


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Where either operand isn't zero."""
    return _logical("logical_or", Op.OR, x1, x2)


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Where exactly one operand isn't zero."""
    return _logical("logical_xor", Op.XOR, x1, x2)


def logical_not(x: Tensor, /) -> Tensor:
    """Where `x` is zero."""
    return _logical("logical_not", Op.XOR, x, True)


def where(condition: Tensor, x1: Operand, x2: Operand, /) -> Tensor:
    """x1 where the condition holds, and x2 elsewhere."""
    checks.tensors("where", condition)
    if condition.dtype is not dtypes.bool_:
        raise DTypeError(f"where: the condition must be bool, got {condition.dtype}. Try x != 0.")
    a, b = promotion.unify("where", x1, x2, beside=condition)
    shape = checks.broadcast("where", condition.shape, checks.broadcast("where", a.shape, b.shape))
    return taped(
        dispatch.apply(Op.WHERE, (condition, a, b), shape, a.dtype),
        wrt(a, lambda grad, condition: where(condition, grad, 0), condition),
        wrt(b, lambda grad, condition: where(condition, 0, grad), condition),
    )
