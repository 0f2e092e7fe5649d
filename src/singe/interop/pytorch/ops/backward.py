"""The core operators that compute gradients, as pullbacks of the forward entries."""

from __future__ import annotations

import functools
import math
from typing import Any

from singe.interop.pytorch.ops.convolution import convolution
from singe.interop.pytorch.ops.pooling import pool
from singe.interop.pytorch.ops.scattering import scatter_add
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.transforms.derivatives import vjp


@op("convolution_backward.default", infers=None)
def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, _bias_sizes: Any, *rest: Any
) -> tuple[Tensor | None, ...]:
    *settings, wanted = rest
    grads = vjp(lambda x, weight: convolution(x, weight, None, *settings), (x, weight), grad)
    grads.append(grad.sum((0, *range(2, grad.ndim))))
    return tuple(y if is_wanted else None for y, is_wanted in zip(grads, wanted, strict=True))


def _average_backward(name: str, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return vjp(lambda x: pool(name, x, *settings), (x,), grad)[0]


def _adaptive_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    return _average_backward(f"adaptive_avg_pool{rank}d", grad, x, grad.shape[-rank:])


def _max_backward(rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    flat = (*x.shape[:-rank], math.prod(grad.shape[-rank:]))
    zeros = creation.zeros((*flat[:-1], math.prod(x.shape[-rank:])), dtype=grad.dtype)
    index, last = rest[-1].reshape(flat), len(flat) - 1
    return scatter_add(zeros, last, index, grad.reshape(flat)).reshape(x.shape)


for _rank in (2, 3):
    op(f"avg_pool{_rank}d_backward")(functools.partial(_average_backward, f"avg_pool{_rank}d"))
    op(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_adaptive_backward, _rank))
    op(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_backward, _rank))
