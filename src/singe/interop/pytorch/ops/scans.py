"""Running sums, products and extremes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from singe.core.dtypes import DType
from singe.interop.pytorch.ops.arguments import along_an_axis, numeric
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, cumulative, functions, logic, movement
from singe.tensor.ops.conversion import widen

Parts = tuple[Tensor, ...]


def doubling_scan(join: Callable[[Parts, Parts], Parts], parts: Parts, axis: int) -> Parts:
    """The running results of an associative `join(earlier, later)`, in log2(length) rounds."""
    places, reach = creation.positions_along(parts[0], axis), 1
    while reach < parts[0].shape[axis]:
        earlier = tuple(along_axis.gather(x, (places - reach).clip(0), axis) for x in parts)
        pairs = zip(join(earlier, parts), parts, strict=True)
        parts = tuple(logic.where(places >= reach, *pair) for pair in pairs)
        reach *= 2
    return parts


@op("cumsum")
@along_an_axis
def cumsum(x: Tensor, dim: int, *, dtype: DType) -> Tensor:
    return cumulative.cumulative_sum(widen(numeric(x.astype(dtype))), axis=dim)


@op("cumprod")
@along_an_axis
def cumprod(x: Tensor, dim: int, *, dtype: DType) -> Tensor:
    return cumulative.cumulative_prod(widen(numeric(x.astype(dtype))), axis=dim)


@op("logcumsumexp")
@along_an_axis
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return doubling_scan(lambda a, b: (functions.logaddexp(*a, *b),), (widen(x),), dim % x.ndim)[0]


def _running_extreme(beats: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Parts:
    """The last of equal values wins, and so does the last NaN."""

    def join(earlier: Parts, later: Parts) -> Parts:
        wins = beats(later[0], earlier[0]) | logic.isnan(later[0])
        return tuple(logic.where(wins, *pair) for pair in zip(later, earlier, strict=True))

    axis = dim % x.ndim
    places = movement.broadcast_to(creation.positions_along(x, axis), x.shape)
    _, index = doubling_scan(join, (numeric(x.detach()), places), axis)
    return along_axis.gather(x, index, axis), index


op("cummax")(along_an_axis(functools.partial(_running_extreme, operator.ge)))
op("cummin")(along_an_axis(functools.partial(_running_extreme, operator.le)))
