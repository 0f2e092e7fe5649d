"""What the layers with a weight and a bias share."""

import math

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import DTypeError, ShapeError
from singe.core.ops import Shape
from singe.module import Param
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.random import sampling


def uniform_param(shape: Shape, fan_in: int, device: str | None, dtype: DType | None) -> Param:
    """PyTorch's default: uniform within 1 / sqrt(fan_in)."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    return Param(sampling.uniform(shape, -bound, bound, dtype=dtype, device=device))


def check_operands(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, outputs: int) -> None:
    check_types(name, x, weight)
    if bias is not None:
        check_types(name, x, bias, "bias")
        if bias.shape != (outputs,):
            raise ShapeError(f"{name}: the bias has shape {bias.shape}, not {(outputs,)}.")


def check_types(name: str, x: Tensor, parameter: Tensor, role: str = "weight") -> None:
    checks.floats(name, x, parameter)
    if x.dtype is not parameter.dtype:
        advice = "Convert the input or the model with .astype(...)."
        if x.dtype is dtypes.float32 and parameter.dtype is dtypes.float64:
            advice += " To keep float64 data whole, use singe.set_default_dtype(singe.float64)."
        raise DTypeError(
            f"{name}: the input is {x.dtype} and the {role} {parameter.dtype}. {advice}"
        )


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    """[channels], shaped to broadcast against [batch, channels, *sizes]."""
    return values.reshape((values.size, *(1,) * (x.ndim - 2)))
