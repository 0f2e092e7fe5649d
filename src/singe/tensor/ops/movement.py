"""Ops that rearrange elements without computing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from singe.core.errors import ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Op, Shape, StridedSlice
from singe.graph.free_sizes import same
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.dispatch import apply
from singe.tensor.ops import promotion, slice_gradients
from singe.tensor.tape import taped, wrt


def reshape(x: Tensor, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order, in another shape. One size may be -1.

    `copy` is ignored, since tensors are immutable.
    """
    checks.tensors("reshape", x)
    original = x._shape
    wanted = sizes = checks.sizes("reshape", shape, least=-1)
    count = math.prod(original)
    unknown = [axis for axis, size in enumerate(sizes) if size == -1]
    if len(unknown) == 1 and (known := -math.prod(sizes)):
        sizes = resized(sizes, unknown.pop(), count // known)
    if unknown or math.prod(sizes) != count:
        raise ShapeError(f"reshape: the {count} elements of shape {original} don't fit {wanted}.")
    return reshaped(x, sizes)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`reshape` to a shape that is known to fit."""
    original = x._shape
    if same(shape, original):
        return x._alias()
    y = apply(Op.RESHAPE, (x,), shape, x._dtype)
    return taped(y, wrt(x, lambda grad: reshaped(grad, original)))


def broadcast_to(x: Tensor, /, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated along new leading axes and along axes of size 1."""
    checks.tensors("broadcast_to", x)
    sizes = checks.sizes("broadcast_to", shape)
    if same(sizes, x.shape):
        return x._alias()
    if checks.broadcast("broadcast_to", x.shape, sizes) != sizes:
        raise ShapeError(f"broadcast_to: shape {x.shape} doesn't broadcast to {sizes}.")
    return taped(apply(Op.BROADCAST, (x,), sizes, x.dtype), wrt(x, lambda grad: grad))


@explain_keywords
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in the order given."""
    checks.tensors("permute_dims", x)
    order = checks.axes("permute_dims", axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"permute_dims: {tuple(axes)} must name each axis of shape {x.shape}.")
    return x._alias() if order == tuple(range(x.ndim)) else _permuted(x, order)


def _permuted(x: Tensor, order: Shape) -> Tensor:
    def rule(grad: Tensor) -> Tensor:
        return _permuted(grad, tuple(sorted(range(len(order)), key=order.__getitem__)))

    shape = tuple(map(x._shape.__getitem__, order))
    return taped(apply(Op.PERMUTE, (x,), shape, x._dtype, order), wrt(x, rule))


def matrix_transpose(x: Tensor, /) -> Tensor:
    """`x` with its last two axes swapped."""
    checks.tensors("matrix_transpose", x)
    if (rank := len(x._shape)) < 2:
        raise ShapeError(f"matrix_transpose: shape {x.shape} has fewer than two axes.")
    return _permuted(x, (*range(rank - 2), rank - 1, rank - 2))


@explain_keywords
def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """Join tensors along an existing axis. With `axis=None` they are flattened first."""
    parts = checks.some_tensors("concat", arrays)
    if axis is None:
        parts, axis = [reshape(part, (part.size,)) for part in parts], 0
    parts = promotion.unify("concat", *parts)
    first = parts[0].shape
    axis = checks.axis("concat", axis, len(first))
    for part in parts:
        if part.ndim != len(first) or resized(part.shape, axis, first[axis]) != first:
            raise ShapeError(f"concat: shapes {first} and {part.shape} differ beyond axis {axis}.")
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    y = apply(Op.CONCAT, parts, resized(first, axis, starts.pop()), parts[0].dtype, axis)
    edges = (
        wrt(part, functools.partial(narrow, axis=axis, start=start, length=part.shape[axis]))
        for part, start in zip(parts, starts, strict=True)
    )
    return taped(y, *edges)


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    rank = len(x._shape)
    region = StridedSlice(resized((0,) * rank, axis, start), (1,) * rank)
    return take_slice(x, region, resized(x._shape, axis, length))


def take_slice(x: Tensor, region: StridedSlice, shape: Shape) -> Tensor:
    """The elements of `x` in a strided slice, which must lie inside it."""
    y = apply(Op.SLICE, (x,), shape, x.dtype, region)
    return taped(y, wrt(x, lambda grad: slice_gradients.SliceGradient(grad, region)))


def place(x: Tensor, region: StridedSlice, shape: Shape) -> Tensor:
    """Zeros of this shape, with `x` written into a strided slice."""
    part = x.shape
    y = apply(Op.PLACE, (x,), shape, x.dtype, region)
    return taped(y, wrt(x, lambda grad: take_slice(grad, region, part)))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
