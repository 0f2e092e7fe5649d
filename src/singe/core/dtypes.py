"""Element types and their promotion rules."""

from __future__ import annotations

import builtins
import enum
import functools
from typing import Any

import numpy as np

from singe.core.errors import DTypeError

Number = builtins.bool | int | float


class Kind(enum.IntEnum):
    """Families of element types, in promotion order."""

    BOOL = 0
    INT = 1
    FLOAT = 2


class DType:
    """An element type. There is one object for each, so compare with `is` or `==`."""

    def __init__(self, name: str, kind: Kind, itemsize: int) -> None:
        self.name = name
        self.kind = kind
        self.itemsize = itemsize
        self.is_float = kind is Kind.FLOAT
        self.is_int = kind is Kind.INT
        self.is_half = self.is_float and itemsize == 2
        self.is_signed = kind is not Kind.BOOL and not name.startswith("u")

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that stores these elements."""
        if self.name == "bfloat16":
            import ml_dtypes  # slow to import, so done on first use

            extension: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return extension
        return np.dtype(self.name)

    @functools.cached_property
    def limits(self) -> tuple[Number, Number]:
        """The least and greatest values, which are infinite for floats."""
        if self.is_float:
            return -np.inf, np.inf
        if self.is_int:
            return int(np.iinfo(self.name).min), int(np.iinfo(self.name).max)
        return False, True

    def __repr__(self) -> str:
        return f"singe.{self.name}"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


bool_ = DType("bool", Kind.BOOL, 1)
uint8 = DType("uint8", Kind.INT, 1)
int8 = DType("int8", Kind.INT, 1)
int16 = DType("int16", Kind.INT, 2)
int32 = DType("int32", Kind.INT, 4)
int64 = DType("int64", Kind.INT, 8)
float16 = DType("float16", Kind.FLOAT, 2)
bfloat16 = DType("bfloat16", Kind.FLOAT, 2)
float32 = DType("float32", Kind.FLOAT, 4)
float64 = DType("float64", Kind.FLOAT, 8)

DTYPES = {
    dtype.name: dtype
    for dtype in (bool_, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64)
}
DEFAULTS = {Kind.BOOL: bool_, Kind.INT: int64, Kind.FLOAT: float32}
"""The type that a Python number of each kind becomes. `set_default_dtype` changes the last."""
_FLOAT = Kind.FLOAT
_PYTHON_KINDS: dict[type, Kind] = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT}


def default_float() -> DType:
    return DEFAULTS[_FLOAT]


def set_default_dtype(dtype: DType | type[float]) -> None:
    """Set the default float type to float32 or float64, for all threads.

    It applies to Python floats, float64 arrays, new parameters and a loader's float batches.
    Existing tensors and models keep their types.
    """
    chosen = float64 if dtype is float else as_dtype(dtype)
    if chosen not in (float32, float64):
        advice = " For half precision, use model.astype(dtype)." if chosen.is_half else ""
        raise DTypeError(f"set_default_dtype: expected float32 or float64, got {chosen}.{advice}")
    DEFAULTS[_FLOAT] = chosen


def as_dtype(spec: object) -> DType:
    """Convert a `DType`, a name, or a Python or NumPy type to a `DType`."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, np.dtype):
        return from_numpy(spec)
    if isinstance(spec, str) and spec in DTYPES:
        return DTYPES[spec]
    if isinstance(spec, type) and spec in _PYTHON_KINDS:
        return DEFAULTS[_PYTHON_KINDS[spec]]
    if isinstance(spec, type) and issubclass(spec, np.generic):
        return from_numpy(np.dtype(spec))
    raise _unknown(repr(spec))


@functools.lru_cache(maxsize=64)
def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.name not in DTYPES:
        raise _unknown(str(dtype))
    return DTYPES[dtype.name]


def _unknown(name: str) -> DTypeError:
    return DTypeError(f"{name} is not an element type of singe. Use one of: {', '.join(DTYPES)}.")


def kind_of(number: Number) -> Kind:
    if isinstance(number, float):
        return Kind.FLOAT
    return Kind.BOOL if isinstance(number, bool) else Kind.INT


def promote(first: DType, second: DType) -> DType:
    """The result type for two operands. An int with a float gives that float type, even a half."""
    if first is second:
        return first
    if first.kind is not second.kind:
        return first if first.kind > second.kind else second
    if first.itemsize == second.itemsize:
        return float32 if first.is_float else int16
    return first if first.itemsize > second.itemsize else second


def widened(dtype: DType) -> DType:
    """The type in which to compute: float32 for the half types."""
    return float32 if dtype.is_half else dtype
