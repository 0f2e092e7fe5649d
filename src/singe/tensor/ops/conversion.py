"""Changing a tensor's element type or device."""

from __future__ import annotations

from singe.backends import devices
from singe.core import dtypes
from singe.core.callsite import user_line
from singe.core.dtypes import DType
from singe.core.errors import ArgumentTypeError, TraceError
from singe.core.ops import Op
from singe.graph.tracing import Trace
from singe.tensor import checks, precision
from singe.tensor.base import RuntimeFloat, Tensor
from singe.tensor.dispatch import apply
from singe.tensor.tape import taped, wrt


def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Convert the elements. To an int type, floats truncate and saturate, and NaN gives 0.

    `copy` is ignored, since tensors are immutable.
    """
    checks.tensors("astype", x)
    if device is not None:
        return to_device(astype(x, dtype), device)
    if x._dtype is not dtype:
        dtype = dtypes.as_dtype(dtype)
    if x._dtype is dtype:
        return x._alias()
    y = precision.unrounded(x) if dtype is dtypes.float64 else None
    if y is None:
        y = apply(Op.CAST, (x,), x._shape, dtype)
    return taped(y, wrt(x, lambda grad: grad)) if dtype.is_float else y


def to_device(x: Tensor, device: str) -> Tensor:
    if isinstance(device, DType):
        raise ArgumentTypeError(f"to: {device} is no device. Use x.astype({device!r}).")
    source, target = x.device, devices.backend_of(device)
    if source == target.device:
        return x._alias()
    if isinstance(x._backend, Trace):
        raise TraceError(
            f"{x._backend.name}: {user_line()} moves a tensor from {source!r} to {device!r}, but "
            "a traced function runs on one device. Move it outside."
        )
    y = Tensor._of(target, target.from_numpy(x._read()), x.shape, x.dtype)
    return taped(y, wrt(x, lambda grad: grad.to(source)))


def widen(x: Tensor) -> Tensor:
    """Convert half precision to float32, for formulas with several steps."""
    return astype(x, dtypes.float32) if x._dtype.is_half else x


def plain(x: Tensor) -> Tensor:
    """Convert a traced float argument to an ordinary tensor, as `singe.tensor` would."""
    return promoted(x, dtypes.default_float()) if type(x) is RuntimeFloat else x._alias()


def promoted(x: Tensor, dtype: DType) -> Tensor:
    """`astype` for an implicit promotion, to another operand's type or to the default."""
    y = astype(x, dtype)
    return precision.rounded_from(x, y) if type(x) is RuntimeFloat else y


def as_float(name: str, x: Tensor) -> Tensor:
    """Convert ints and bools to the default float type, for a function that returns floats."""
    checks.tensors(name, x)
    if type(x) is RuntimeFloat:
        return plain(x)
    return x if x._dtype.is_float else astype(x, dtypes.default_float())
