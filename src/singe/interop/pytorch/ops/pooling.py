"""Pooling and unpooling."""

from __future__ import annotations

import functools
import math
from typing import Any

from singe import nn
from singe.core import dtypes
from singe.core.ops import Shape
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.arguments import floats, in_range, per_axis
from singe.interop.pytorch.ops.table import op
from singe.nn.pooling.maxima import maxima
from singe.nn.pooling.unpooling import unpool
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, logic
from singe.tensor.ops.conversion import widen
from singe.tensor.ops.rounding import trunc


def pool(name: str, x: Tensor, *args: Any, **options: Any) -> Any:
    if name.startswith("avg") and len(args) == 6 and (args[5] or 0) < 0:
        raise UnsupportedError("a negative divisor")
    if "max" in name and x.dtype.is_int and x.dtype is not dtypes.int64:
        x = x.astype(dtypes.float64)  # which holds them exactly
    return getattr(nn, name)(floats(x), *map(per_axis, args), **options)


def _unpool(x: Tensor, indices: Tensor, size: Shape, *_settings: Shape) -> Tensor:
    return unpool(f"max_unpool{len(size)}d", x, indices, size)


def _fractional(x: Tensor, kernel: Shape, size: Shape, samples: Tensor) -> Any:
    """Each channel's windows start at random, but about evenly spaced, positions."""
    rank = len(size)
    batched = widen(x if x.ndim == rank + 2 else x[None])
    items = batched.shape[:2]
    index = creation.zeros((), dtype=dtypes.int64)
    for axis, (length, width, count) in enumerate(zip(x.shape[-rank:], kernel, size, strict=True)):
        # In two dimensions PyTorch has the width's draw first.
        draw = samples.detach()[: items[0], :, 1 - axis if rank == 2 else axis, None]
        step, places = (length - width) / max(count - 1, 1), creation.positions((count,), x.device)
        starts = trunc((places.astype(draw.dtype) + draw) * step) - trunc(draw * step)
        starts = logic.where(places == count - 1, length - width, starts.astype(dtypes.int64))
        taps = starts[..., None] + creation.positions((width,), x.device)
        taps = in_range("fractional_max_pool", taps, x.ndim - rank + axis, length)
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = count, width
        index = index * length + taps.reshape(*items, *shape)
    flat = batched.reshape(*items, math.prod(x.shape[-rank:]))
    windows = along_axis.gather(flat, index.reshape(*items, math.prod(index.shape[2:])), 2)
    return maxima(x, windows.reshape(index.shape), None, index)


for _rank in ("1d", "2d", "3d"):
    for _name in ("max_pool" + _rank, "avg_pool" + _rank):
        op(_name)(functools.partial(pool, _name))
    _name = "adaptive_avg_pool" + _rank
    op(_name, "_" + _name)(functools.partial(pool, _name))
    for _name, _suffix in (("max_pool", "_with_indices"), ("adaptive_max_pool", "")):
        op(_name + _rank + _suffix)(functools.partial(pool, _name + _rank, return_indices=True))
op("max_unpool2d", "max_unpool3d", infers=None)(_unpool)  # the meta kernel would read the indices
op("fractional_max_pool2d", "fractional_max_pool3d")(_fractional)
