"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from singe.interop.pytorch.ops.table import op
from singe.nn.linear import linear
from singe.tensor.base import Tensor
from singe.tensor.ops import linalg
from singe.tensor.ops.einsum import einsum

op("mm.default", "bmm.default", "matmul", "mv", "dot")(linalg.matmul)


@op("linear")
def affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim == 2 and x.dtype.is_float and (bias is None or bias.shape == weight.shape[:1]):
        return linear(x, weight, bias)
    y = x @ (weight.mT if weight.ndim == 2 else weight)
    return y if bias is None else y + bias


@op("addmm.default", "baddbmm.default", "addmv")
def add_product(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    if beta == 0:  # and so a NaN in x does not spread
        return product
    return product + (x if beta == 1 else x * beta)


@op("einsum")
def contract(equation: str, operands: Sequence[Tensor], *, path: Any = None) -> Tensor:
    return einsum(equation, *operands)
