"""Random tensors. One seed gives the same bits on every device, compiled or not."""

from __future__ import annotations

import math

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import DTypeError, ShapeError
from singe.core.ops import Shape
from singe.tensor import checks, functions, stream
from singe.tensor.base import Operand, Tensor
from singe.tensor.creation import ShapeLike

_PRECISION = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


def uniform(
    shape: ShapeLike,
    low: Operand = 0,
    high: Operand = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Floats spread evenly from `low` to `high`."""
    dtype = _float_type("uniform", dtype)
    sizes, device = _placement("uniform", shape, device, low, high)
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        checks.between("uniform", "high", high, low, math.inf)
    return (_unit(sizes, dtype, device) * (high - low) + low).astype(dtype)


def normal(
    shape: ShapeLike,
    mean: Operand = 0,
    std: Operand = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Normally distributed floats."""
    dtype = _float_type("normal", dtype)
    sizes, device = _placement("normal", shape, device, mean, std)
    if not isinstance(std, Tensor):
        checks.between("normal", "std", std, 0, math.inf)
    # Box-Muller, in float64 so that the devices' different logs and cosines round alike.
    radius = functions.sqrt(-2 * functions.log(1 - _unit(sizes, dtypes.float64, device)))
    angle = _unit(sizes, dtypes.float32, device).astype(dtypes.float64) * math.tau
    standard = (radius * functions.cos(angle)).astype(dtypes.widened(dtype))
    return (standard * std + mean).astype(dtype)


def bernoulli(
    shape: ShapeLike, p: Operand, *, dtype: DType | None = None, device: str | None = None
) -> Tensor:
    """True with probability `p`, as bools unless `dtype` is given."""
    sizes, device = _placement("bernoulli", shape, device, p)
    if not isinstance(p, Tensor):
        checks.between("bernoulli", "p", p, 0, 1)
    return (_unit(sizes, dtypes.float32, device) < p).astype(dtype or dtypes.bool_)


def _unit(shape: Shape, dtype: DType, device: str | None) -> Tensor:
    """Multiples of the type's precision in [0, 1), made without rounding, in its widened type."""
    precision = _PRECISION[dtype]
    total: Operand = 0
    for done in range(0, precision, 31):
        count = min(31, precision - done)
        bits = stream.draw_bits(shape, device) & (2**count - 1)
        part = bits.astype(dtypes.widened(dtype)) * 2.0 ** -(done + count)
        total = total + part if done else part
    assert isinstance(total, Tensor)
    return total


def _placement(
    name: str, shape: ShapeLike, device: str | None, *parameters: Operand
) -> tuple[Shape, str | None]:
    """The checked shape, and the device: by default that of a tensor among the parameters."""
    sizes = checks.sizes(name, shape)
    for parameter in parameters:
        if isinstance(parameter, Tensor):
            if checks.broadcast(name, sizes, parameter.shape) != sizes:
                raise ShapeError(f"{name}: shape {parameter.shape} doesn't broadcast to {sizes}.")
            device = device or parameter.device
    return sizes, device


def _float_type(name: str, dtype: DType | None) -> DType:
    dtype = dtypes.as_dtype(dtype or dtypes.float32)
    if not dtype.is_float:
        raise DTypeError(f"{name}: dtype must be a float type, got {dtype}.")
    return dtype
