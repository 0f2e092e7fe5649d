"""Reductions and running totals."""

import math
from typing import Any

import torch

from singe.core.ops import Op, Shape

_BLOCK = 64  # terms that are added in float32 before float64 takes over
_EXTREMES = {Op.MAX: torch.amax, Op.MIN: torch.amin}


def reduce(op: Op, x: torch.Tensor, axes: Any, total: torch.dtype) -> torch.Tensor:
    """Sums and products are accumulated in the type `total`. There is at least one axis."""
    match op:
        case Op.CUMULATIVE_SUM:
            return x.cumsum(axes, dtype=total)
        case Op.CUMULATIVE_PROD:
            return x.cumprod(axes, dtype=total)
        case Op.SUM:
            return x.sum(axes, keepdim=True, dtype=total)
        case Op.PROD:
            for axis in axes:
                x = x.prod(axis, keepdim=True, dtype=total)
            return x
    return _EXTREMES[op](x, axes, keepdim=True)


def sum_in_blocks(x: torch.Tensor, axes: Shape) -> torch.Tensor:
    """A sum of float32 or a half type, whose error doesn't grow with the number of terms.

    Asked for a float64 sum, PyTorch first copies the whole input to float64. CUDA reads these types
    into a float32 sum as they are, so it sums short blocks, and only their totals are copied.
    """
    # A block spans the shortest axes, as many as fit, and part of the next one.
    *inner, axis = sorted(axes, key=x.size)
    while math.prod(map(x.size, inner)) > _BLOCK:
        axis = inner.pop()
    length, step = x.size(axis), _BLOCK // max(1, math.prod(map(x.size, inner)))
    if length <= step:
        return x.sum(axes, keepdim=True, dtype=torch.float32)
    whole = length - length % step
    blocks = x.narrow(axis, 0, whole).unflatten(axis, (whole // step, step))
    within = [axis + 1, *(other + (other > axis) for other in inner)]
    totals = blocks.sum(within, keepdim=True, dtype=torch.float32).squeeze(axis + 1)
    if whole < length:
        rest = x.narrow(axis, whole, length - whole)
        totals = torch.cat([totals, rest.sum([axis, *inner], True, dtype=torch.float32)], axis)
    return totals.sum(axes, keepdim=True, dtype=torch.float64)


def extreme_by_halves(op: Op, x: torch.Tensor, axes: Shape) -> torch.Tensor:
    """The greatest or least int64, from int32 extremes of the high halves and then the low ones."""
    extreme, bounds = _EXTREMES[op], torch.iinfo(torch.int32)
    high, low = (x >> 32).int(), ((x & 0xFFFF_FFFF) + bounds.min).int()
    top = extreme(high, axes, keepdim=True)
    low = low.masked_fill(high != top, bounds.min if op is Op.MAX else bounds.max)
    return (top.long() << 32) | (extreme(low, axes, keepdim=True).long() - bounds.min)
