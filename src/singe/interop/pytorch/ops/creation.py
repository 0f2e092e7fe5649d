"""Operators that make tensors, random ones too. Draws come from singe's stream."""

from __future__ import annotations

from typing import Any

import torch

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import Shape
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.pointwise import operand
from singe.interop.pytorch.ops.table import aten, op, rewrite
from singe.nn.dropout import dropout
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation, logic, movement, sorting
from singe.tensor.random import sampling


@op("full", "zeros", "empty.memory_format")
def full(size: Shape, value: Any = 0, *, dtype: DType) -> Tensor:
    return movement.broadcast_to(operand(value, dtype), size)


@op("ones")
def ones(size: Shape, *, dtype: DType) -> Tensor:
    return full(size, 1, dtype=dtype)


@op("empty_strided", "empty_permuted")
def empty_strided(size: Shape, _layout: Shape, *, dtype: DType) -> Tensor:
    return full(size, dtype=dtype)


@op("full_like", "zeros_like", "empty_like")
def full_like(x: Tensor, value: Any = 0, *, dtype: DType) -> Tensor:
    return full(x.shape, value, dtype=dtype)


@op("ones_like")
def ones_like(x: Tensor, *, dtype: DType) -> Tensor:
    return full(x.shape, 1, dtype=dtype)


@op("new_full", "new_zeros", "new_empty")
def new_full(_: Tensor, size: Shape, value: Any = 0, *, dtype: DType) -> Tensor:
    return full(size, value, dtype=dtype)


@op("new_ones")
def new_ones(_: Tensor, size: Shape, *, dtype: DType) -> Tensor:
    return full(size, 1, dtype=dtype)


@op("scalar_tensor")
def scalar_tensor(value: Any, *, dtype: DType) -> Tensor:
    return operand(value, dtype)


@op("arange")
def arange(*bounds: Any, dtype: DType) -> Tensor:
    is_whole = all(isinstance(bound, int) for bound in bounds)
    return creation.arange(*bounds, dtype=dtypes.int64 if is_whole else dtypes.float64).astype(
        dtype
    )


@op("rand.default")
def rand(size: Shape, *, dtype: DType) -> Tensor:
    return sampling.uniform(size, dtype=dtype)


@rewrite("rand.default")
def marked_rand(size: Any, **options: Any) -> Any:
    x = torch.rand_like(torch.empty(size, **options))
    x.is_unit_draw = True
    return x


@op("rand_like")
def rand_like(x: Tensor, *, dtype: DType) -> Tensor:
    return rand(x.shape, dtype=dtype)


@op("randn")
def randn(size: Shape, *, dtype: DType) -> Tensor:
    return sampling.normal(size, dtype=dtype)


@op("randn_like")
def randn_like(x: Tensor, *, dtype: DType) -> Tensor:
    return randn(x.shape, dtype=dtype)


@op("randint")
def randint(*args: Any, dtype: DType) -> Tensor:
    *low, high, size = args
    return sampling.randint(size, low[0] if low else 0, high)


@op("randint_like.default", "randint_like.low_dtype")
def randint_like(x: Tensor, *bounds: int, dtype: DType) -> Tensor:
    return randint(*bounds, x.shape, dtype=dtype)


@op("randperm")
def randperm(n: int, *, dtype: DType) -> Tensor:
    return sampling.permutation(n)


@op("uniform")
def uniform(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return rand(x.shape, dtype=x.dtype) * (high - low) + low


@op("normal_functional")
def normal_like(x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return randn(x.shape, dtype=x.dtype) * std + mean


@op("bernoulli")
def bernoulli(x: Tensor, p: Operand | None = None) -> Tensor:
    chance = x if p is None else p
    return sampling.bernoulli(x.shape, chance.detach() if isinstance(chance, Tensor) else chance)


@rewrite("bernoulli_.float")
def bernoulli_in_place(x: Any, p: float = 0.5) -> Any:
    return x.copy_(aten.bernoulli.p(x, p))


@op("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    logits = weights.detach().astype(dtypes.widened(weights.dtype)).log()
    if replacement or count == 1:
        shape = (*weights.shape[:-1], count, weights.shape[-1])
        return sampling.categorical(logits=movement.broadcast_to(logits[..., None, :], shape))
    noise = -(-rand(logits.shape, dtype=logits.dtype)).log1p()
    return sorting.topk(logits - noise.log(), count)[1]  # the Gumbel trick


@rewrite("dropout")
def dropout_or_same(x: Any, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


@rewrite("dropout_")
def dropout_in_place(x: Any, p: float, train: bool) -> Any:
    return x.copy_(torch.dropout(x, p, train)) if train and p else x


op("dropout")(dropout)


@op("native_dropout")
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    factor = dropout(creation.ones_like(x), p, train is not False)
    return logic.where(factor > 0, x * factor, 0), factor > 0


@rewrite("set_", "set_data", "record_stream")
def replace_memory(*_args: Any) -> Any:
    raise UnsupportedError("access to a tensor's memory")
