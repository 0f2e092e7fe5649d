"""Operators whose result may share memory with their argument."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from singe.core.ops import Shape
from singe.graph.free_sizes import is_free, pinned, same
from singe.interop.pytorch import metadata
from singe.interop.pytorch.aliases import DETACHED, View, ViewCell
from singe.interop.pytorch.ops.table import F, Role, aten, op, rewrite
from singe.interop.pytorch.proxy import Proxy, outside
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, manipulation, movement, selection

Dims = Sequence[int]
_END = 2**62
"""PyTorch writes an open end as the largest int64."""


def _view(*names: str) -> Callable[[F], F]:
    return op(*names, role=Role.VIEW)


def _reshaping(shape: Sequence[int]) -> View:
    return View(lambda x: movement.reshape(x, shape), lambda x, new: new.reshape(x.shape))


def _permuting(order: Dims) -> View:
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return View(
        lambda x: movement.permute_dims(x, order),
        lambda _, new: movement.permute_dims(new, inverse),
    )


def _indexing(x: Tensor, dim: int, item: Any) -> View:
    index = (*[slice(None)] * (dim % x.ndim), item)
    return View(lambda x: x[index], lambda x, new: x.at[index].set(new))


def _as_view(_op: Any, args: Any, kwargs: Any) -> metadata.Inferred:
    """Kernels for the meta device don't always choose the CPU's strides, so a view never fails."""
    return metadata.infer(aten.reshape.default, args, kwargs)._replace(is_view=True)


@op("view.default", "_unsafe_view", role=Role.VIEW, infers=_as_view)
@_view("reshape")
def reshape(x: Tensor, shape: Shape) -> View:
    return _reshaping(shape)


@rewrite("_reshape_alias")
def reshape_alias(x: Any, size: Any, stride: Any) -> Any:
    return x.view(size)


@_view("alias", "contiguous", "lift_fresh", "resolve_conj", "resolve_neg", "_conj")
def alias(x: Tensor) -> View:
    return View(lambda x: x, lambda _, new: new)


@_view("detach")
def detach(x: Tensor) -> View:
    return DETACHED


@_view("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> View:
    dim %= x.ndim + 1
    return _reshaping((*x.shape[:dim], 1, *x.shape[dim:]))


@_view("squeeze")
def squeeze(x: Tensor, dim: int | Dims | None = None) -> View:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    dropped = {d % x.ndim for d in dims if x.ndim and x.shape[d] == 1}
    return _reshaping([size for d, size in enumerate(x.shape) if d not in dropped])


@_view("permute")
def permute(x: Tensor, dims: Dims) -> View:
    return _permuting([dim % x.ndim for dim in dims])


@_view("transpose.int", "t")
def transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> View:
    order = list(range(x.ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permuting(order)


@_view("expand")
def expand(x: Tensor, size: Shape, *, implicit: bool = False) -> View:
    own = (*size[: len(size) - x.ndim], *x.shape)
    shape = tuple(old if same(new, -1) else new for new, old in zip(size, own, strict=True))
    return View(lambda x: movement.broadcast_to(x, shape))


@_view("select.int")
def select(x: Tensor, dim: int, index: int) -> View:
    return _indexing(x, dim, index)


@_view("slice.Tensor")
def slice_(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> View:
    is_open = end is not None and not is_free(end) and end >= _END
    return _indexing(x, dim, slice(start, None if is_open else end, step))


@_view("unbind.int")
def unbind(x: Tensor, dim: int = 0) -> list[View]:
    return [_indexing(x, dim, index) for index in range(x.shape[dim])]


@_view("split.Tensor", "unsafe_split")
def split(x: Tensor, size: int, dim: int = 0) -> list[View]:
    length = x.shape[dim]
    count = pinned((length + size - 1) // size) if length else 1
    return split_with_sizes(x, [*[size] * (count - 1), length - size * (count - 1)], dim)


@_view("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[View]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_indexing(x, dim, slice(start, stop)) for start, stop in bounds]


@_view("diagonal.default")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    def read(x: Tensor) -> Tensor:
        y = manipulation.moveaxis(x, (dim1, dim2), (-2, -1))
        y = y[..., max(-offset, 0) :, max(offset, 0) :]
        count = min(y.shape[-2:])
        flat = y[..., :count, :count].reshape(*y.shape[:-2], count * count)
        if not is_free(count):
            return flat[..., :: count + 1]
        places = creation.positions((count,), x.device) * (count + 1)
        return selection.take_valid(flat, places, flat.ndim - 1)

    return View(read)


@_view("unfold")
def unfold(x: Tensor, dimension: int, size: int, step: int) -> View:
    def read(x: Tensor) -> Tensor:
        if not x.ndim:
            return x.reshape(1)[:size]
        dim = dimension % x.ndim
        starts = creation.positions(((x.shape[dim] - size) // step + 1, 1), x.device) * step
        windows = selection.take_valid(x, starts + creation.positions((size,), x.device), dim)
        return manipulation.moveaxis(windows, dim + 1, -1)

    return View(read)


@rewrite("as_strided")
def as_strided(x: Proxy, size: Any, stride: Any, storage_offset: Any = None) -> Proxy:
    """It addresses the memory, so it is a view of the tensor that owns that."""
    return outside(lambda: _strided(x, size, stride, storage_offset))


def _strided(x: Proxy, size: Any, stride: Any, storage_offset: Any) -> Proxy:
    x.pin()
    root = x.cell.root
    numbers = [list(map(int, size)), list(map(int, stride))]
    offset = x.storage_offset() if storage_offset is None else int(storage_offset)
    meta = metadata.infer(aten.as_strided.default, [x, *numbers, offset], {}).results
    owned = _addresses(root.meta)
    capacity = root.meta.untyped_storage().nbytes() // root.meta.itemsize
    wanted = _addresses(meta)
    if wanted.size and wanted.max() >= capacity:
        raise RuntimeError(
            f"as_strided: size {numbers[0]} with stride {numbers[1]} is out of bounds."
        )
    element_at = np.zeros(capacity, np.int64)
    element_at[owned.reshape(-1)] = np.arange(owned.size)
    places = element_at[wanted].reshape(-1)

    def read(base: Tensor) -> Tensor:
        index = creation.tensor(places, None, base.device)
        flat = base.reshape(math.prod(base.shape))
        return along_axis.gather(flat, index, 0).reshape(wanted.shape)

    return Proxy(ViewCell(root, View(read), meta))


def _addresses(meta: Any) -> Any:
    grids = np.indices(meta.shape, sparse=True)
    steps = (grid * stride for grid, stride in zip(grids, meta.stride(), strict=True))
    return np.broadcast_to(sum(steps, np.int64(meta.storage_offset())), meta.shape)


@rewrite("resize_")
def resize(x: Any, size: Any, *, memory_format: Any = None) -> Any:
    """It keeps its memory from its offset on. If that is too little, it gets a longer copy."""
    if list(x.shape) == list(size) and memory_format is None:
        return x
    like, root = torch.empty(size, memory_format=memory_format), x.cell.root.meta
    available = root.untyped_storage().nbytes() // root.itemsize - x.storage_offset()
    memory = x.as_strided([available], [1])
    if like.numel() > available:
        memory = torch.cat([memory, memory.new_zeros(like.numel() - available)])
    x.become(memory.as_strided(size, like.stride()))
    return x


@rewrite("resize_as_")
def resize_as(x: Any, other: Any, **options: Any) -> Any:
    return resize(x, other.shape, **options)
