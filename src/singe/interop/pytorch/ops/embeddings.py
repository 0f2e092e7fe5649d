"""Rows of a table, one by one or combined in bags."""

from __future__ import annotations

from typing import Any

from singe import nn
from singe.core import dtypes
from singe.core.errors import ArgumentError, ShapeError
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.arguments import floats, in_range, require
from singe.interop.pytorch.ops.scattering import place_of_greatest
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, logic, movement, selection, sorting, statistics
from singe.tensor.ops.conversion import widen
from singe.tensor.tape import taped, wrt

_SUM, _MEAN, _MAX = range(3)


def _counts(index: Tensor, size: int, counted: Tensor | None = None) -> Tensor:
    ones = creation.ones_like(index) if counted is None else counted.astype(dtypes.int64)
    return along_axis.scatter_add(creation.zeros((size,), dtype=dtypes.int64), index, ones, 0)


@op("embedding")
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    rows = weight.shape[0]
    if not weight.dtype.is_float:
        return selection.take_valid(weight, in_range("embedding", indices, 0, rows), 0)
    if scale_grad_by_freq:
        counts = _counts(in_range("embedding", indices.reshape(indices.size), 0, rows), rows)
        divisors = counts.clip(1)[:, None].astype(weight.dtype)
        weight = taped(weight.detach(), wrt(weight, lambda grad, n: grad / n, divisors))
    return nn.embedding(indices, weight, None if padding_idx < 0 else padding_idx)


@op("embedding_renorm", infers=None)
def renormalized(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = weight.shape[0]
    index = selection.validated("embedding", indices.reshape(indices.size), 0, rows)
    norms = statistics.vector_norm(weight, axis=1, keepdims=True, ord=norm_type)
    shrinks = (_counts(index, rows)[:, None] > 0) & (norms > max_norm)
    return logic.where(shrinks, weight * (max_norm / (norms + 1e-7)), weight)


@op("_embedding_bag", "_embedding_bag_forward_only", infers=None)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """The bags; each index's bag; the bags' sizes; and for a maximum, the rows that gave it."""
    if scale_grad_by_freq:
        raise UnsupportedError("scale_grad_by_freq")
    if indices.ndim != 1 or offsets.ndim != 1 or offsets.size < include_last_offset:
        raise ShapeError(
            f"embedding_bag: indices and offsets must be vectors, got shapes {indices.shape} and "
            f"{offsets.shape}."
        )
    rows = widen(nn.embedding(indices, floats(weight)))
    if per_sample_weights is not None:
        if mode != _SUM or per_sample_weights.shape != indices.shape:
            raise ArgumentError("embedding_bag: only a sum takes weights, one for each index.")
        rows = rows * widen(per_sample_weights)[:, None]
    count = offsets.size - include_last_offset
    bags = _bag_of_each(indices.size, offsets.astype(dtypes.int64))
    is_used = bags < count
    if padding_idx >= 0:
        is_used = is_used & (indices != padding_idx)
    # What is in no bag goes to one more, which is dropped.
    index = logic.where(is_used & (bags >= 0), bags, count)
    sizes = _counts(index, count + 1)[:count]
    empty = creation.zeros((count + 1, weight.shape[1]), dtype=rows.dtype)
    sources = sizes
    if mode != _MAX or not indices.size:
        y = along_axis.scatter_add(empty, index[:, None], rows, 0)[:count]
        y = y / sizes.clip(1)[:, None].astype(y.dtype) if mode == _MEAN else y
    else:
        places = place_of_greatest(
            empty, movement.broadcast_to(index[:, None], rows.shape), rows, 0
        )
        places = places[:count]
        y = logic.where(places < 0, 0, along_axis.gather(rows, places.clip(0), 0))
        sources = logic.where(places < 0, 0, selection.take_valid(indices, places.clip(0), 0))
    return y.astype(weight.dtype), *(x.astype(indices.dtype) for x in (bags, sizes, sources))


@op("embedding_bag", infers=None)
def embedding_bag_as_called(weight: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Here no padding is None, and a negative row counts from the end."""
    padding = [row % weight.shape[0] for row in args[7:] if row is not None]
    return embedding_bag(weight, *args[:7], *padding)


def _bag_of_each(count: int, offsets: Tensor) -> Tensor:
    error = ArgumentError("embedding_bag: offsets must rise from 0 to at most the indices' count.")
    is_valid = (offsets[:1] == 0).all() & (offsets[1:] >= offsets[:-1]).all()
    require(is_valid & (offsets <= count).all(), error)
    places = creation.positions((count,), offsets.device)
    return sorting.searchsorted(offsets, places, side="right") - 1
