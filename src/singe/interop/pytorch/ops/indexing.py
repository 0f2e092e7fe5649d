"""Operators that read or write at indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from singe import nn
from singe.core import dtypes
from singe.interop.pytorch import values
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.pointwise import operand
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import along_axis, creation, manipulation, movement, selection

Indices = Sequence[Tensor | None]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (dtypes.bool_, dtypes.uint8)


def _subscript(indices: Indices, *, needs_values: bool) -> tuple[Any, ...]:
    def item(index: Tensor | None) -> Any:
        if index is None or not _is_mask(index):
            return slice(None) if index is None else index
        mask = index.astype(dtypes.bool_)
        return values.known(mask).numpy() if needs_values else mask

    return tuple(map(item, indices))


@op("index.Tensor", "_unsafe_index", infers=None)
def index(x: Tensor, indices: Indices) -> Tensor:
    return x[_subscript(indices, needs_values=True)]


@op("index_put", "_unsafe_index_put", infers=None)
def index_put(x: Tensor, indices: Indices, new: Tensor, accumulate: bool = False) -> Tensor:
    """One value for all that a mask selects needs no shape that depends on the mask."""
    arrays = [index for index in indices if index is not None]
    while new.ndim and type(new.shape[0]) is int and new.shape[0] == 1:
        new = new.reshape(new.shape[1:])
    named = sum(index.ndim if index is not None and _is_mask(index) else 1 for index in indices)
    is_select = len(arrays) == 1 and new.ndim <= x.ndim - named
    places = x.at[_subscript(indices, needs_values=not is_select)]
    return places.add(new.astype(x.dtype)) if accumulate else places.set(new.astype(x.dtype))


@op("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.ndim:
        return selection.take(x.reshape(1), index.reshape(()))
    return selection.take(x, index.reshape(index.size), axis=dim)


@op("embedding")
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if scale_grad_by_freq:
        raise UnsupportedError("scale_grad_by_freq")
    if not weight.dtype.is_float:
        return selection.take(weight, indices, axis=0)
    return nn.embedding(indices, weight, None if padding_idx == -1 else padding_idx)


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


@op("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not index.size:
        return x.reshape(-1)[:0].reshape(index.shape)
    return selection.gather(_with_an_axis(x), dim, _with_an_axis(index)).reshape(index.shape)


@op("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if not index.size:
        return x
    operands = _with_an_axis(index), _with_an_axis(source)
    return selection.scatter_add(_with_an_axis(x), dim, *operands).reshape(x.shape)


@op("scatter.src", "scatter.value")
def scatter(x: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    if not index.size:
        return x
    base, index, new = _with_an_axis(x), _with_an_axis(index), operand(source, x.dtype)
    dim %= base.ndim
    corner = tuple(slice(size) for size in index.shape)
    region = (*corner[:dim], slice(None), *corner[dim + 1 :])
    new = movement.broadcast_to(new[corner] if new.ndim else new, index.shape)
    index = selection.validated("scatter", index, dim, base.shape[dim])
    return base.at[region].set(along_axis.scatter(base[region], index, new, dim)).reshape(x.shape)


@op("one_hot", infers=None)
def one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    count = values.known(labels.max()).item() + 1 if num_classes == -1 else num_classes
    return selection.one_hot(labels, count)


@op("nonzero", infers=None)
def nonzero(x: Tensor) -> Tensor:
    return creation.tensor(np.argwhere(values.known(x.astype(dtypes.bool_)).numpy()))


@op("masked_select", infers=None)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = manipulation.broadcast_arrays(x, mask)
    return index(x.reshape(-1), [mask.reshape(-1)])


@op("repeat_interleave.Tensor", infers=None)
def repeat_interleave(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    repeats = values.known(counts).numpy()
    return creation.tensor(np.repeat(np.arange(len(repeats), dtype=repeats.dtype), repeats))
