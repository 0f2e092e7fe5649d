"""Reading, writing and sorting along one axis."""

import math

import torch

from singe.core.ops import Shape


def gather(x: torch.Tensor, index: torch.Tensor, shape: Shape, axis: int) -> torch.Tensor:
    if index.numel() == index.shape[axis]:  # whole slices, which is much faster
        return x.index_select(axis, index.reshape(-1))
    return x.expand(_resized(shape, axis, x.shape[axis])).gather(axis, index.expand(shape))


def scatter_add(
    base: torch.Tensor, index: torch.Tensor, values: torch.Tensor, axis: int
) -> torch.Tensor:
    if not values.numel():
        return base
    return base.scatter_add(axis, index.expand(values.shape), values)


def scatter(
    base: torch.Tensor, index: torch.Tensor, values: torch.Tensor, axis: int
) -> torch.Tensor:
    """PyTorch lets any write to a place win. The greatest position is the same in any order."""
    if not values.numel():
        return base
    count = values.shape[axis]
    index = index.expand(_resized(index.shape, axis, count))
    kind = torch.int32 if count < 2**31 else torch.int64  # not every GPU has 64-bit atomics
    order = torch.arange(count, dtype=kind, device=index.device)
    order = order.reshape(_resized((1,) * index.ndim, axis, count)).expand(index.shape)
    nobody = order.new_full(_resized(index.shape, axis, base.shape[axis]), -1)
    winners = nobody.scatter_reduce(axis, index, order, "amax")
    return torch.where(
        winners < 0, base, gather(values, winners.clamp(min=0).long(), base.shape, axis)
    )


def argsort(x: torch.Tensor, axis: int) -> torch.Tensor:
    if x.is_floating_point():
        # A GPU sorts by bits, which would tell -0 from 0 and one NaN from another.
        x = (x + 0.0).masked_fill(x.isnan(), math.nan)
    elif x.dtype == torch.bool:
        x = x.to(torch.uint8)
    return x.argsort(dim=axis, stable=True)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
