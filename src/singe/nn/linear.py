"""The fully connected layer."""

from singe.core.dtypes import DType
from singe.core.errors import ShapeError
from singe.core.keywords import explain_keywords
from singe.module import Module
from singe.nn.weights import check_operands, uniform_param
from singe.tensor import checks
from singe.tensor.base import Tensor


@explain_keywords
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias: [..., in] and [out, in] -> [..., out]."""
    checks.tensors("linear", input, weight)
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: an input of shape {input.shape} doesn't fit a weight of shape "
            f"{weight.shape}, which is [out_features, in_features]."
        )
    check_operands("linear", input, weight, bias, len(weight))
    y = input @ weight.mT
    return y if bias is None else y + bias


class Linear(Module):
    """An affine map of the last axis: [..., in_features] -> [..., out_features]."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features = checks.integer("Linear", "in_features", in_features, least=0)
        self.out_features = checks.integer("Linear", "out_features", out_features, least=0)
        self.weight = uniform_param((out_features, in_features), in_features, device, dtype)
        self.bias = uniform_param((out_features,), in_features, device, dtype) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
