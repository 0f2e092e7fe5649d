"""Type promotion: converts the operands of an elementwise op to one element type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from singe.backends import devices
from singe.core import dtypes
from singe.core.dtypes import DType, Kind
from singe.core.errors import ArgumentError, DTypeError
from singe.core.ops import Op
from singe.graph.free_sizes import same
from singe.tensor import checks, dispatch
from singe.tensor.base import Operand, RuntimeFloat, Tensor
from singe.tensor.ops import conversion, creation

P = ParamSpec("P")

_PYTHON_OPERATORS = frozenset(
    {"add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow"}
    | {"abs", "negative", "positive", "equal", "not_equal"}
    | {"less", "less_equal", "greater", "greater_equal"}
)
"""On Python floats these compute in float64, so on traced floats they do too."""
_INT = Kind.INT
_NUMBERS = (int, float, np.generic)


def unify(
    name: str, *operands: Operand, least: Kind = Kind.BOOL, beside: Tensor | None = None
) -> list[Tensor]:
    """The operands as tensors of one type, of kind `least` or higher.

    Numbers are placed on the device of a tensor operand, or else on that of `beside`.
    """
    if len(operands) == 2 and (pair := _plain_pair(name, least or _INT, *operands)):
        return pair
    dtype: DType | None = None
    kind = least
    for operand in operands:
        if isinstance(operand, Tensor):
            beside = operand
            if type(operand) is RuntimeFloat:
                kind = Kind.FLOAT
            else:
                dtype = operand._dtype if dtype is None else dtypes.promote(dtype, operand._dtype)
        elif isinstance(operand, _NUMBERS):
            kind = max(kind, dtypes.kind_of(creation.as_number(name, operand)))
        else:
            raise checks.not_a_tensor(name, operand)
    if dtype is None and name in _PYTHON_OPERATORS and RuntimeFloat in map(type, operands):
        dtype = dtypes.float64
    if dtype is None or dtype.kind < kind:
        dtype = dtypes.DEFAULTS[kind]

    backend = devices.backend_for_new(None) if beside is None else beside._backend
    return [
        (x if x._dtype is dtype else conversion.promoted(x, dtype))
        if isinstance(x, Tensor)
        else dispatch.operand(
            backend, checks.fitting(name, creation.as_number(name, x), dtype), dtype
        )
        for x in operands
    ]


def _plain_pair(name: str, least: Kind, a: Operand, b: Operand) -> list[Tensor] | None:
    """The fast path of `unify`, for a numeric tensor and an operand that needs no promotion."""
    x, other = (a, b) if isinstance(a, Tensor) else (b, a)
    if not isinstance(x, Tensor) or type(x) is RuntimeFloat or (dtype := x._dtype).kind < least:
        return None
    if type(other) is int or (type(other) is float and dtype.is_float):
        number = dispatch.operand(x._backend, checks.fitting(name, other, dtype), dtype)
        return [x, number] if x is a else [number, x]
    return [x, other] if isinstance(other, Tensor) and other._dtype is dtype else None


def numeric(name: str, *operands: Operand) -> list[Tensor]:
    """Like `unify`, but raises for bools."""
    if len(operands) == 2 and (pair := _plain_pair(name, _INT, *operands)):
        return pair
    unified = unify(name, *operands)
    if unified[0]._dtype is dtypes.bool_:
        raise DTypeError(
            f"{name}: bools have no arithmetic. Use &, | and ~, or .astype(singe.int64) first."
        )
    return unified


def stored_in(name: str, x: Tensor, value: Operand) -> Tensor:
    """Convert a value to be stored in `x` to its dtype. Raises if it needs a higher kind."""
    if not isinstance(value, Tensor):
        number = creation.as_number(name, value)
        exact = x._dtype.is_float or (x._dtype.is_int and number % 1 == 0) or number in (0, 1)
        if exact:
            return dispatch.operand(x._backend, checks.fitting(name, number, x._dtype), x._dtype)
        raise ArgumentError(f"{name}: {number} does not fit {x._dtype}.")
    if value._dtype.kind > x._dtype.kind:
        raise DTypeError(
            f"{name}: {value._dtype} values don't fit a tensor of {x._dtype}. "
            "Convert one of them with .astype(...)."
        )
    return conversion.promoted(value, x._dtype)


def binary(op: Op, a: Tensor, b: Tensor, dtype: DType | None = None) -> Tensor:
    """Run a primitive on two operands of one type."""
    shape, other = a._shape, b._shape
    if other and shape is not other and not same(shape, other):
        shape = checks.broadcast(op, shape, other)
    return dispatch.apply(op, (a, b), shape, dtype or a._dtype)


def unary(op: Op, x: Tensor) -> Tensor:
    return dispatch.apply(op, (x,), x._shape, x._dtype)


def python_operator(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorate an op that Python has for floats, so that `lr * 0.5` stays a float under `jit`.

    A number and a half-precision tensor are combined in float32 and then rounded, so that
    `x * 65536` and `x / 1e5` work.
    """

    @functools.wraps(function)
    def keeping_floats(*operands: P.args, **options: P.kwargs) -> Tensor:
        if len(operands) == 2 and (half := _half_beside_number(*operands)):
            wide: Any = (conversion.widen(x) if isinstance(x, Tensor) else x for x in operands)
            return conversion.astype(function(*wide, **options), half)
        y = function(*operands, **options)
        if y._dtype is dtypes.float64 and _are_float_arguments(*operands):
            return RuntimeFloat._of(y._backend, y._data, y._shape, y._dtype)
        return y

    return keeping_floats


def are_numbers(*operands: object) -> bool:
    """Whether every operand is a Python number or a traced float."""
    return all(type(x) is RuntimeFloat or not isinstance(x, Tensor) for x in operands)


def _are_float_arguments(*operands: object) -> bool:
    return RuntimeFloat in map(type, operands) and are_numbers(*operands)


def _half_beside_number(first: object, second: object) -> DType | None:
    if isinstance(first, Tensor) and first._dtype.is_half:
        x, other = first, second
    elif isinstance(second, Tensor) and second._dtype.is_half:
        x, other = second, first
    else:
        return None
    return x._dtype if are_numbers(other) else None
