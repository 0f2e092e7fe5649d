"""Indexing by tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from singe.core import dtypes
from singe.core.errors import ArgumentError, ShapeError
from singe.interop.pytorch import guessing
from singe.interop.pytorch.ops.arguments import in_range, require, with_an_axis
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Tensor
from singe.tensor.ops import (
    along_axis,
    creation,
    cumulative,
    manipulation,
    selection,
    sorting,
    stacking,
)

Indices = Sequence[Tensor | None]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (dtypes.bool_, dtypes.uint8)


def _axes_taken(index: Tensor | None) -> int:
    return index.ndim if index is not None and _is_mask(index) else 1


def _subscript(x: Tensor, indices: Indices, *, needs_values: bool) -> tuple[Any, ...]:
    items: list[Any] = []
    for place, index in enumerate(indices):
        if index is None or not _is_mask(index):
            items.append(slice(None) if index is None else index)
            continue
        mask = index.astype(dtypes.bool_)
        if needs_values and mask.ndim and guessing.if_known(mask) is None:
            if mask.shape != (
                axes := x.shape[sum(map(_axes_taken, indices[:place])) :][: mask.ndim]
            ):
                raise ShapeError(f"a mask of shape {mask.shape} doesn't fit axes of sizes {axes}.")
            items += guessing.true_positions(mask)
        else:
            items.append(guessing.known(mask).numpy() if needs_values else mask)
    return tuple(items)


@op("index.Tensor", "_unsafe_index", infers=None)
def index(x: Tensor, indices: Indices) -> Tensor:
    return x[_subscript(x, indices, needs_values=True)]


@op("index_put", "_unsafe_index_put", infers=None)
def index_put(x: Tensor, indices: Indices, new: Tensor, accumulate: bool = False) -> Tensor:
    """One value for all that a mask selects needs no shape that depends on the mask."""
    arrays = [index for index in indices if index is not None]
    while new.ndim and type(new.shape[0]) is int and new.shape[0] == 1:
        new = new.reshape(new.shape[1:])
    named = sum(map(_axes_taken, indices))
    is_select = len(arrays) == 1 and new.ndim <= x.ndim - named
    new = new.astype(x.dtype)
    if accumulate and x.dtype is dtypes.bool_:
        return index_put(x.astype(dtypes.int64), indices, new, True) > 0
    places = x.at[_subscript(x, indices, needs_values=not is_select)]
    return places.add(new) if accumulate else places.set(new)


@op("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise ShapeError(f"index_select: the indices must be a vector, got shape {index.shape}.")
    source = with_an_axis(x)
    dim %= source.ndim
    places = in_range("index_select", index.reshape(index.size), dim, source.shape[dim])
    found = selection.take_valid(source, places, dim)
    return found if x.ndim else found.reshape(())


@op("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not index.size:
        return x.reshape(x.size)[:0].reshape(index.shape)
    x, places = with_an_axis(x), with_an_axis(index)
    dim %= x.ndim
    x = x[tuple(slice(None if n == dim else size) for n, size in enumerate(places.shape))]
    found = along_axis.gather(x, in_range("gather", places, dim, x.shape[dim]), dim)
    return found.reshape(index.shape)


@op("take_along_dim")
def take_along_dim(x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    if dim is None or not x.ndim:
        found = gather(x.reshape(x.size), 0, index.reshape(index.size))
        return found if dim is None else found.reshape(())
    return selection.take_along_axis(x, index, axis=dim)


@op("one_hot", infers=None)
def one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    count = guessing.known(labels.max()).item() + 1 if num_classes == -1 else num_classes
    return selection.one_hot(labels, count)


@op("nonzero", infers=None)
def nonzero(x: Tensor) -> Tensor:
    mask = x.astype(dtypes.bool_)
    if mask.ndim and guessing.if_known(mask) is None:
        return stacking.stack(guessing.true_positions(mask), axis=1)
    return creation.tensor(np.argwhere(guessing.known(mask).numpy()))


@op("masked_select", infers=None)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = manipulation.broadcast_arrays(x, mask)
    return index(x.reshape(-1), [mask.reshape(-1)])


@op("repeat_interleave.Tensor", infers=None)
def repeat_interleave(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    if counts.ndim != 1 or counts.dtype not in (dtypes.int32, dtypes.int64):
        raise ArgumentError("repeat_interleave: the counts must be a vector of int32 or int64.")
    total = counts.sum()
    size = int(guessing.known(total).item()) if output_size is None else output_size
    error = ArgumentError("repeat_interleave: counts must be at least 0 and add up to output_size.")
    require((counts >= 0).all() & (total == size), error)
    ends, places = cumulative.cumulative_sum(counts), creation.positions((size,), counts.device)
    return sorting.searchsorted(ends, places, side="right").astype(counts.dtype)


@op("repeat_interleave.self_int")
def repeat_each(
    x: Tensor, count: int, dim: int | None = None, *, output_size: Any = None
) -> Tensor:
    return manipulation.repeat(x, count, axis=dim)
