"""Matrix products."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from singe.core import dtypes
from singe.core.errors import ArgumentError, ShapeError
from singe.interop.pytorch import guessing
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.arguments import operand, require
from singe.interop.pytorch.ops.table import op
from singe.nn.linear import linear
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, cumulative, linalg, logic, movement, sorting
from singe.tensor.ops.conversion import widen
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
    return _added(x, a @ b, beta, alpha)


@op("addbmm")
def add_products(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _added(x, (widen(a) @ widen(b)).sum(0), beta, alpha)


def _added(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    if alpha != 1:
        product = product * operand(alpha, product.dtype)
    if beta == 0:  # and so a NaN in x does not spread
        return product
    return product + (x if beta == 1 else x * operand(beta, x.dtype))


@op("einsum")
def contract(equation: str, operands: Sequence[Tensor], *, path: Any = None) -> Tensor:
    inputs, arrow, output = equation.partition("->")
    if not arrow or "..." in output or "..." not in inputs:
        return einsum(equation, *operands)
    y = einsum(f"{inputs}->...{output}", *operands)  # PyTorch sums over what is left out
    return y.sum(tuple(range(y.ndim - len(output.replace(" ", "")))))


@op("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, _, width = weight.shape
    rows = a @ weight.swapaxes(0, 1).reshape(a.shape[-1], outputs * width)
    y = (rows.reshape(*a.shape[:-1], outputs, width) * b[..., None, :]).sum(-1)
    return y if bias is None else y + bias


@op("_grouped_mm", infers=None)
def grouped_product(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """Each run of rows times its own matrix. The runs end at `offs`, and later rows give zeros.

    If the ends are only known when a program runs, every row meets every matrix.
    """
    if bias is not None or out_dtype not in (None, a.dtype):
        raise UnsupportedError("a bias or another type of result")
    if offs is None and a.ndim == b.ndim == 3:
        return a @ b
    if offs is None or (a.ndim, b.ndim) != (2, 3):
        raise UnsupportedError("groups along another axis than the rows")
    if offs.shape != b.shape[:1]:
        raise ShapeError(f"_grouped_mm: {b.shape[0]} matrices need as many ends, not {offs.shape}.")
    ends, count = offs.astype(dtypes.int64), b.shape[0]
    error = ArgumentError("_grouped_mm: offs must rise from 0 to at most the number of rows.")
    require((cumulative.diff(ends, prepend=ends[:1] * 0) >= 0) & (ends <= a.shape[0]), error)
    if (known := guessing.if_known(ends)) is not None:
        bounds = [0, *known.tolist()]
        parts = [a[start:end] @ b[n] for n, (start, end) in enumerate(itertools.pairwise(bounds))]
        rest = creation.zeros((a.shape[0] - bounds[-1], b.shape[2]), dtype=a.dtype)
        return movement.concat([*parts, rest])
    groups = sorting.searchsorted(ends, creation.positions_along(a, 0), side="right")
    y = along_axis.gather(a @ b, groups.clip(max=count - 1)[None], 0)[0]
    return logic.where(groups < count, y, 0)
