"""What the layers with a weight and a bias share."""

import math

from singe.core.dtypes import DType
from singe.core.errors import DTypeError, ShapeError
from singe.core.ops import Shape
from singe.module import Param
from singe.tensor import checks, distributions
from singe.tensor.base import Tensor


def uniform_param(shape: Shape, fan_in: int, device: str | None, dtype: DType | None) -> Param:
    """PyTorch's default: uniform within 1 / sqrt(fan_in)."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    return Param(distributions.uniform(shape, -bound, bound, dtype=dtype, device=device))


def check_operands(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, outputs: int) -> None:
    checks.floats(name, x, weight)
    if x.dtype is not weight.dtype:
        raise DTypeError(
            f"{name}: the input is {x.dtype} and the weight {weight.dtype}. "
            "Convert the input or the model with .astype(...)."
        )
    if bias is not None:
        checks.floats(name, bias)
        if bias.shape != (outputs,):
            raise ShapeError(f"{name}: the bias has shape {bias.shape}, not {(outputs,)}.")
