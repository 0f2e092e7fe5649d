"""Argument checks that many ops share. `name` is the op's name, for the error message."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, cast

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.callsite import user_line
from singe.core.dtypes import DType, Number
from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    AxisError,
    DTypeError,
    ShapeError,
    TraceError,
)
from singe.core.ops import Shape
from singe.graph import tracing
from singe.graph.free_sizes import FreeSize, is_free, is_positive, same, within_limit
from singe.tensor.base import Axes, RuntimeFloat, Tensor


def tensors(name: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise not_a_tensor(name, value)


def some_tensors(name: str, values: Iterable[Tensor]) -> list[Tensor]:
    """A sequence of at least one tensor, as a list."""
    if isinstance(values, Tensor) or not isinstance(values, Iterable):
        raise ArgumentTypeError(
            f"{name}: expected a list of tensors, got one {type(values).__name__}."
        )
    parts = list(values)
    if not parts:
        raise ArgumentError(f"{name}: there are no tensors to join.")
    tensors(name, *parts)
    return parts


def concrete_values(name: str, x: Tensor, instead: str) -> Array:
    """Read values that determine a result's shape. Under `jit` this raises."""
    if isinstance(x._backend, tracing.Trace):
        x._backend.require_recording()
        raise TraceError(
            f"{x._backend.name}: {user_line()} uses {name}, whose result has a shape that depends "
            f"on values, but a traced function's shapes are fixed. {instead}"
        )
    return x._read()


def not_a_tensor(name: str, value: object) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{name}: expected a tensor, got {type(value).__name__}. Convert it with singe.tensor(...)."
    )


def floats(name: str, *values: Tensor) -> None:
    tensors(name, *values)
    for x in values:
        if not x._dtype.is_float:
            raise DTypeError(
                f"{name}: expected a float tensor, got {x.dtype}. "
                "Convert it with .astype(singe.float32)."
            )


def integer(name: str, role: str, value: Any, least: int | None = None) -> int:
    if type(value) is int and (least is None or value >= least):
        return value
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TraceError:
        raise
    except TypeError:
        number = None
    if number is None:
        raise ArgumentTypeError(f"{name}: {role} must be an int, got {value!r}.")
    if least is not None and number < least:
        raise ArgumentError(f"{name}: {role} must be at least {least}, got {number}.")
    return number


def size(name: str, role: str, value: Any, least: int | None = None) -> int:
    """As `integer`, but the size of a free axis stays free."""
    if type(value) is FreeSize and (least is None or within_limit(least, value)):
        current: int = +value
        return current
    return integer(name, role, value, least)


def require_static(name: str, role: str, value: object) -> None:
    """Raise for a traced float where a value is needed at compile time."""
    if isinstance(value, RuntimeFloat):
        raise TraceError(
            f"jit: {user_line()} gives {name} a float argument as {role}, which must be known "
            "while compiling. Name that argument in jit(static=...)."
        )


def float_type(name: str, dtype: DType | None) -> DType:
    """A float type. None means the default one."""
    dtype = dtypes.as_dtype(dtype or dtypes.default_float())
    if not dtype.is_float:
        raise DTypeError(f"{name}: dtype must be a float type, got {dtype}.")
    return dtype


def between(name: str, role: str, value: Any, low: float, high: float) -> float:
    require_static(name, role, value)
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name}: {role} must be a number, got {value!r}.")
    if is_free(value) and high == math.inf and (low == -high or (low <= 0 and is_positive(value))):
        return cast(float, value * 1.0)
    if not low <= float(value) <= high:
        raise ArgumentError(f"{name}: {role} must be from {low} to {high}, got {value}.")
    return float(value)


def fitting(name: str, number: Number, dtype: DType) -> Number:
    """Convert a number for this dtype, and raise if it is out of range."""
    if dtype.is_float:
        return number if is_free(number) else float(number)
    if not dtype.is_int:
        return bool(number)
    low, high = dtype.limits
    if (
        is_free(number)
        and isinstance(number, int)
        and (dtype is dtypes.int64 or (within_limit(low, number) and within_limit(number, high)))
    ):
        return number
    if not low <= number <= high:
        raise ArgumentError(f"{name}: {number} does not fit {dtype}.")
    return int(number)


def each(value: Any) -> Iterable[Any]:
    """The entries of an argument that may be one int, or several."""
    if type(value) is tuple or type(value) is list:
        return value
    return value if isinstance(value, Iterable) and getattr(value, "ndim", None) != 0 else (value,)


def sizes(name: str, shape: int | Iterable[int], least: int = 0) -> Shape:
    """A shape given as an int or a sequence of ints."""
    result = tuple([n if type(n) is int else size(name, "each size", n) for n in each(shape)])
    for n in result:
        if n < least if type(n) is int else not within_limit(least, n):
            raise ShapeError(f"{name}: shape {result} has a negative size.")
    return result


def axis(name: str, value: int, ndim: int) -> int:
    """Check an axis, and make it non-negative."""
    index = integer(name, "axis", value)
    if not -ndim <= index < ndim:
        raise AxisError(f"{name}: axis {index} is out of range for {ndim} dimensions.")
    return index % ndim


def axes(name: str, value: Axes, ndim: int) -> tuple[int, ...]:
    """Check distinct axes and make them non-negative, keeping their order. None means all."""
    if value is None:
        return tuple(range(ndim))
    result = tuple([axis(name, item, ndim) for item in each(value)])
    if len(set(result)) != len(result):
        raise AxisError(f"{name}: axes {value} name an axis twice.")
    return result


def broadcast(name: str, first: Shape, second: Shape) -> Shape:
    """The shape to which two shapes broadcast."""
    if not second:
        return first
    if not first:
        return second
    if same(first[-len(second) :], second):
        return first
    rank = max(len(first), len(second))
    result = []
    for left, right in zip(padded(first, rank), padded(second, rank), strict=True):
        if (joint := broadcast_size(left, right)) is None:
            raise ShapeError(
                f"{name}: shapes {first} and {second} don't broadcast: "
                f"sizes {left} and {right} differ, and neither is 1."
            )
        result.append(joint)
    return tuple(result)


def broadcast_size(left: int, right: int) -> int | None:
    """None if they don't broadcast. A free size is taken for 1 only if nothing else fits."""
    if same(left, 1):
        return right
    if same(right, 1) or left == right or right == 1:
        return left
    return right if left == 1 else None


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(padded(shape, len(target)), target, strict=True)
    return len(shape) <= len(target) and all(same(n, 1) or n in (m, 1) for n, m in pairs)


def padded(shape: Shape, rank: int) -> Shape:
    """The shape with leading ones, up to this rank."""
    return (1,) * (rank - len(shape)) + shape
