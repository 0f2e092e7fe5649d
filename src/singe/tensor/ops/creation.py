"""Making tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from singe.backends import devices
from singe.core import dtypes, tree
from singe.core.backend import Array
from singe.core.dtypes import DType, Number
from singe.core.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Op, Shape
from singe.graph import tracing
from singe.graph.free_sizes import FreeSize, is_empty, is_free, pinned, same
from singe.tensor import checks, dispatch, precision
from singe.tensor.base import Operand, Tensor, adopt
from singe.tensor.free_arrays import FreeArray
from singe.tensor.ops import conversion, movement

ShapeLike = int | Sequence[int]


@explain_keywords
def tensor(values: Any, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Copy numbers, nested lists, a NumPy array or a DLPack object into a tensor.

    Unless `dtype` is given, Python floats and float64 arrays become the default float type (see
    `set_default_dtype`), and Python ints int64. Other arrays keep their type. The result is not
    tracked.
    """
    if isinstance(values, Tensor):
        x = conversion.plain(values) if dtype is None else values.astype(dtype)
        return x.detach().to(device or values.device)
    if is_free(values):
        return full((), values, dtype=dtype, device=device)
    if type(values) is FreeArray and (wide := values.traced(device)) is not None:
        return from_wide(wide, dtype)
    is_traced = tracing.thread.trace is not None and isinstance(values, list | tuple)
    if is_traced and any(isinstance(x, Tensor) or is_free(x) for _, x in tree.walk(values)):
        from singe.tensor.ops.stacking import stack

        # under jit, floats are tensors
        return stack([tensor(value, dtype, device) for value in values])
    array = to_array(values)
    source = dtypes.as_dtype(dtype) if array.dtype.kind == "u" and dtype else _type_of(array)
    default = dtypes.default_float() if source is dtypes.float64 else source
    target = default if dtype is None else dtypes.as_dtype(dtype)
    if target.is_int and array.size and array.dtype != target.numpy:
        for extreme in (array.min(), array.max()):
            checks.fitting("tensor", extreme.item(), target)
    with np.errstate(over="ignore"):
        x = adopt(np.array(array, target.numpy, order="C"), device)
    return precision.made_from(array, x) if dtype is None and source is dtypes.float64 else x


def from_wide(wide: Tensor, dtype: DType | None) -> Tensor:
    """What `tensor` makes of a NumPy array with these values."""
    if dtype is not None or wide.dtype is not dtypes.float64:
        return conversion.astype(wide, dtype or wide.dtype)
    return precision.made_from(wide, conversion.astype(wide, dtypes.default_float()))


@explain_keywords
def asarray(
    obj: Any,
    /,
    *,
    dtype: DType | None = None,
    device: str | None = None,
    copy: bool | None = None,
) -> Tensor:
    """Like `tensor`, but a tensor stays tracked. Other inputs are copied; `copy=False` raises."""
    if isinstance(obj, Tensor):
        x = conversion.plain(obj) if dtype is None else obj
        return conversion.astype(x, dtype or x.dtype, device=device)
    _require_copy("asarray", copy)
    return tensor(obj, dtype, device)


@explain_keywords
def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Copy another library's array, keeping its type even if that is float64."""
    if isinstance(x, Tensor):
        return tensor(x, device=device)
    if not hasattr(x, "__dlpack__"):
        raise ArgumentTypeError(f"from_dlpack: {type(x).__name__} has no __dlpack__.")
    _require_copy("from_dlpack", copy)
    return adopt(np.array(to_array(x), order="C"), device)


def _require_copy(name: str, copy: bool | None) -> None:
    if copy is False:
        raise ArgumentError(f"{name}: a tensor never shares memory, so copy=False cannot be met.")


def to_array(values: Any) -> Array:
    if not isinstance(values, np.ndarray) and hasattr(values, "__dlpack__"):
        try:
            if str(getattr(values, "dtype", "")) == "torch.bfloat16":  # which NumPy can't import
                return np.from_dlpack(values.float()).astype(dtypes.bfloat16.numpy)
            return np.from_dlpack(values)
        except (BufferError, RuntimeError) as error:
            raise ArgumentTypeError(f"tensor: cannot read {type(values)}: {error}") from error
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ShapeError("tensor: the nested lists have different lengths.") from error


def _type_of(array: Array) -> DType:
    if array.dtype.kind in "OUS":
        found = "text" if array.dtype.kind != "O" else "other objects, or ints beyond 64 bits"
        raise DTypeError(f"tensor: the values must be numbers, but they include {found}.")
    return dtypes.from_numpy(array.dtype)


@explain_keywords
def full(
    shape: ShapeLike, fill_value: Operand, *, dtype: DType | None = None, device: str | None = None
) -> Tensor:
    """A tensor filled with one value. The dtype defaults to that of `singe.tensor(fill_value)`."""
    sizes = checks.sizes("full", shape)
    if isinstance(fill_value, Tensor):
        return movement.broadcast_to(asarray(fill_value, dtype=dtype, device=device), sizes)
    number = as_number("full", fill_value)
    target = dtypes.DEFAULTS[dtypes.kind_of(number)] if dtype is None else dtypes.as_dtype(dtype)
    backend = devices.backend_for_new(device)
    x = dispatch.constant(backend, checks.fitting("full", number, target), target, sizes)
    return precision.made_from(number, x) if dtype is None or type(number) in (int, FreeSize) else x


@explain_keywords
def zeros(shape: ShapeLike, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """A tensor of zeros, of the default float type unless `dtype` is given."""
    return full(checks.sizes("zeros", shape), 0.0, dtype=dtype, device=device)


@explain_keywords
def ones(shape: ShapeLike, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """A tensor of ones, of the default float type unless `dtype` is given."""
    return full(checks.sizes("ones", shape), 1.0, dtype=dtype, device=device)


@explain_keywords
def empty(shape: ShapeLike, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """The same as `zeros`, since an immutable tensor cannot be filled in later."""
    return zeros(checks.sizes("empty", shape), dtype=dtype, device=device)


@explain_keywords
def empty_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """As `zeros_like`."""
    return zeros_like(x, dtype=dtype, device=device)


@explain_keywords
def full_like(
    x: Tensor, /, fill_value: Operand, *, dtype: DType | None = None, device: str | None = None
) -> Tensor:
    """A tensor filled with one value, with the shape and by default the dtype and device of `x`."""
    checks.tensors("full_like", x)
    if dtype is None and isinstance(fill_value, Tensor):
        fill_value = conversion.promoted(fill_value, x.dtype)
    y = full(x.shape, fill_value, dtype=dtype or x.dtype, device=device or x.device)
    return precision.made_from(fill_value, y) if not dtype and isinstance(fill_value, float) else y


@explain_keywords
def zeros_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Zeros with the shape, and by default the dtype and device, of `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


@explain_keywords
def ones_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Ones with the shape, and by default the dtype and device, of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


@explain_keywords
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Numbers in [start, stop), `step` apart. The default type is int64 if all three are ints."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    for bound in bounds:
        checks.require_static("arange", "a bound or step", bound)
    start, stop, step = (as_number("arange", bound) for bound in bounds)
    step = pinned(step)
    if step == 0 or not all(is_free(x) or math.isfinite(x) for x in (start, stop, step)):
        raise ArgumentError(f"arange: cannot count from {start} to {stop} in steps of {step}.")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        count, default = count_between(start, stop, step), dtypes.int64
    else:
        count, default = max(math.ceil((stop - start) / step), 0), dtypes.default_float()
    target = dtypes.as_dtype(dtype or default)
    for extreme in () if is_empty(count) else (start, start + (count - 1) * step):
        checks.fitting("arange", extreme, target)
    if default.is_float and (is_free(count) or is_free(start)):
        return from_wide(positions((count,), device).astype(dtypes.float64) * step + start, dtype)
    if default.is_float:  # on the host, since the device may lack float64
        return tensor(np.arange(count, dtype=np.float64) * step + start, dtype, device)
    values = positions((count,), device)
    is_plain = same((start, step), (0, 1))
    return conversion.astype(values if is_plain else values * step + start, target)


def count_between(start: int, stop: int, step: int) -> int:
    """len(range(start, stop, step)), for sizes that may be free."""
    span = stop - start if step > 0 else start - stop
    return (span + abs(step) - 1) // abs(step) if span >= 0 else 0


def positions(shape: Shape, device: str | None) -> Tensor:
    """Each element's row-major position."""
    backend = devices.backend_for_new(device)
    data = backend.run(Op.IOTA, (), shape, dtypes.int64, None)
    return Tensor._of(backend, data, shape, dtypes.int64)


def positions_along(x: Tensor, axis: int) -> Tensor:
    """The index along one axis of `x`, in a shape that broadcasts to it."""
    shape = tuple(size if index == axis else 1 for index, size in enumerate(x.shape))
    return positions(shape, x.device)


def as_number(name: str, value: object) -> Number:
    """Convert a Python or NumPy scalar to a Python number, which causes no type promotion."""
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, (int, float)):
        raise ArgumentTypeError(f"{name}: expected a number, got {type(value).__name__}.")
    return value
