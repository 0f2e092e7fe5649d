"""Properties of element types, and promotion queries."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singe.core import dtypes
from singe.core.dtypes import DType, Kind
from singe.core.errors import ArgumentError, DTypeError
from singe.tensor.base import Operand, RuntimeFloat, Tensor
from singe.tensor.ops import creation

# The bits of the fraction, and the greatest exponent.
_FORMATS = {
    dtypes.float16: (10, 15),
    dtypes.bfloat16: (7, 127),
    dtypes.float32: (23, 127),
    dtypes.float64: (52, 1023),
}
_KINDS: dict[str, Callable[[DType], bool]] = {
    "bool": lambda dtype: dtype.kind is Kind.BOOL,
    "signed integer": lambda dtype: dtype.is_int and dtype.is_signed,
    "unsigned integer": lambda dtype: dtype.is_int and not dtype.is_signed,
    "integral": lambda dtype: dtype.is_int,
    "real floating": lambda dtype: dtype.is_float,
    "complex floating": lambda dtype: False,
    "numeric": lambda dtype: dtype.kind is not Kind.BOOL,
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """The precision and finite range of a float type."""
    dtype = _type_of(type)
    if not dtype.is_float:
        raise DTypeError(f"finfo: {dtype} is not a float type. For ints there is singe.iinfo.")
    fraction, exponent = _FORMATS[dtype]
    eps = 2.0**-fraction
    greatest = (2 - eps) * 2.0**exponent
    return FloatInfo(8 * dtype.itemsize, eps, greatest, -greatest, 2.0 ** (1 - exponent), dtype)


def iinfo(type: DType | Tensor, /) -> IntInfo:
    """The range of an int type."""
    dtype = _type_of(type)
    if not dtype.is_int:
        raise DTypeError(f"iinfo: {dtype} is not an int type. For floats there is singe.finfo.")
    low, high = dtype.limits
    return IntInfo(8 * dtype.itemsize, int(high), int(low), dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Whether `dtype` matches `kind`: a type, a name such as "integral", or a tuple of these."""
    dtype = dtypes.as_dtype(dtype)
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, each) for each in kind]
    if not isinstance(kind, str):
        return dtype is dtypes.as_dtype(kind)
    if kind not in _KINDS:
        raise ArgumentError(f"isdtype: unknown kind {kind!r}. Use one of: {', '.join(_KINDS)}.")
    return _KINDS[kind](dtype)


def result_type(*arrays_and_dtypes: Operand | DType) -> DType:
    """The type that an op on these tensors, types and Python numbers gives."""
    types, kind = [], Kind.BOOL
    for item in arrays_and_dtypes:
        if isinstance(item, RuntimeFloat):
            kind = Kind.FLOAT
        elif isinstance(item, int | float | np.generic):
            kind = max(kind, dtypes.kind_of(creation.as_number("result_type", item)))
        else:
            types.append(_type_of(item))
    if not types:
        raise ArgumentError("result_type: give at least one tensor or element type.")
    dtype = functools.reduce(dtypes.promote, types)
    return dtype if dtype.kind >= kind else dtypes.DEFAULTS[kind]


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Whether promoting the first type with the second gives the second."""
    target = dtypes.as_dtype(to)
    return dtypes.promote(_type_of(from_), target) is target


def _type_of(value: DType | Tensor) -> DType:
    return value.dtype if isinstance(value, Tensor) else dtypes.as_dtype(value)
