"""`x[...]`, by NumPy's rules: slice first, then gather along the axes that have index arrays."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, ShapeError
from singe.core.ops import Shape, StridedSlice
from singe.graph.free_sizes import FreeSize, is_empty, is_free, same, within_limit
from singe.tensor import checks
from singe.tensor.base import Tensor, adopt
from singe.tensor.free_arrays import FreeArray
from singe.tensor.ops import creation, movement, selection

_NAME = "x[...]"


class ArrayIndex(NamedTuple):
    """An int array or a mask, and the first axis to which it applies."""

    index_array: Tensor | Array
    axis: int
    view_axis: int


class Span(NamedTuple):
    """Evenly spaced positions. Unlike a `range`, it can hold free sizes."""

    start: int
    step: int
    length: int

    @classmethod
    def whole(cls, size: int) -> Span:
        return tuple.__new__(cls, (0, 1, size))  # quicker than the constructor

    def is_whole(self, size: int) -> bool:
        return same(self, (0, 1, size))


class Subscript(NamedTuple):
    """A parsed index, checked against a shape."""

    spans: list[Span]
    """The positions that ints and slices select on each axis."""
    view_shape: Shape
    """The shape after basic indexing: ints remove an axis, and None adds one."""
    arrays: list[ArrayIndex]
    front: int
    """The number of result axes before those that the index arrays produce."""


class MergedIndex(NamedTuple):
    """All index arrays merged into one gather, along one axis of the permuted and reshaped view."""

    order: list[int]
    merged_shape: Shape
    positions: Tensor


def get(x: Tensor, index: Any) -> Tensor:
    subscript = parse(x, index)
    y = view(x, subscript)
    if not subscript.arrays:
        return y
    order, merged_shape, positions = merged_index(x, subscript)
    merged = movement.reshape(movement.permute_dims(y, order), merged_shape)
    return selection.take_valid(merged, positions, subscript.front)


def view(x: Tensor, subscript: Subscript) -> Tensor:
    """Apply the basic part of an index: its ints, slices and Nones."""
    spans = subscript.spans
    if not all(map(Span.is_whole, spans, x.shape)):
        x = movement.take_slice(x, strided_slice(spans), tuple([span.length for span in spans]))
    return movement.reshape(x, subscript.view_shape)


def strided_slice(spans: list[Span]) -> StridedSlice:
    return StridedSlice(tuple(span.start for span in spans), tuple(span.step for span in spans))


def parse(x: Tensor, index: Any) -> Subscript:
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    ellipses = sum(item is Ellipsis for item in items)
    if ellipses > 1:
        raise OutOfRangeError(f"{_NAME}: an index can have only one '...'.")
    named = sum(map(_axes_taken, items))
    if named > x.ndim:
        raise OutOfRangeError(f"{_NAME}: {named} indices are too many for shape {x.shape}.")

    spans: list[Span] = []
    shape: list[int] = []
    arrays = []
    advanced = {}  # maps the position of each int or array in the index to its axis in the view
    for place, item in enumerate(items if ellipses else [*items, Ellipsis]):
        axis = len(spans)
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            spans.append(_sliced(item, x.shape[axis]))
            shape.append(spans[-1].length)
        elif isinstance(item, int):
            advanced[place] = len(shape)
            spans.append(_single(item, axis, x.shape[axis]))
        else:
            count = x.ndim - named if item is Ellipsis else _axes_taken(item)
            sizes = x.shape[axis : axis + count]
            spans += map(Span.whole, sizes)
            if item is not Ellipsis:
                _check_mask(item, sizes, axis)
                advanced[place] = len(shape)
                arrays.append(ArrayIndex(item, axis, len(shape)))
                sizes = sizes or (1,)  # a lone bool masks a new axis
            shape += sizes
    # As in NumPy, the new axes stay in place if the ints and arrays are adjacent, or else go first.
    adjacent = bool(arrays) and max(advanced) - min(advanced) < len(advanced)
    return Subscript(spans, tuple(shape), arrays, advanced[min(advanced)] if adjacent else 0)


def merged_index(x: Tensor, subscript: Subscript) -> MergedIndex:
    shape, front = subscript.view_shape, subscript.front
    axes: list[int] = []
    parts = []
    for index in subscript.arrays:
        count = max(_axes_taken(index.index_array), 1)
        size = math.prod(shape[index.view_axis : index.view_axis + count])
        axes += range(index.view_axis, index.view_axis + count)
        parts.append((_positions(index, size, x.device), size))
    try:
        shapes = [positions.shape for positions, _ in parts]
        functools.reduce(functools.partial(checks.broadcast, _NAME), shapes)
    except ShapeError:
        raise OutOfRangeError(
            f"{_NAME}: index arrays of shapes {', '.join(map(str, shapes))} don't broadcast."
        ) from None
    flat, total = parts[0]
    for positions, size in parts[1:]:
        flat, total = flat * size + positions, total * size
    others = [axis for axis in range(len(shape)) if axis not in axes]
    sizes = [shape[axis] for axis in others]
    order = [*others[:front], *axes, *others[front:]]
    return MergedIndex(order, (*sizes[:front], total, *sizes[front:]), flat)


def is_mask(item: Tensor | Array) -> bool:
    return item.dtype is dtypes.bool_ if isinstance(item, Tensor) else item.dtype == np.bool_


def _positions(index: ArrayIndex, size: int, device: str) -> Tensor:
    """The flat, row-major positions that an index array selects within the axes that it covers."""
    item = index.index_array
    if is_mask(item):
        if isinstance(item, Tensor):
            item = checks.concrete_values(
                "a mask as an index",
                item,
                "Use singe.where(mask, x, other), or x.at[mask].set(value) with one value for all.",
            )
        return adopt(np.flatnonzero(item).astype(np.int64), device)
    if isinstance(item, Tensor):
        return selection.validated(_NAME, item, index.axis, size)
    for extreme in (item.max(), item.min()) if item.size else ():
        _single(int(extreme), index.axis, size)
    if is_free(size):
        return adopt(np.array(item, np.int64), device) % size
    return adopt(np.asarray(item.astype(np.int64) % max(size, 1)), device)


def _item(item: Any) -> Any:
    """One entry of an index, as None, '...', a slice, an int, or a tensor or array."""
    if item is None or item is Ellipsis or type(item) is int or isinstance(item, slice):
        return item
    if type(item) is FreeSize:
        return item
    if type(item) is FreeArray and (traced := item.traced(None)) is not None:
        item = traced if traced.dtype.is_int else item
    if isinstance(item, Tensor):
        if item.dtype.is_float:
            raise _not_an_index(f"a {item.dtype} tensor")
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    if not isinstance(item, bool | np.bool_ | np.ndarray | list | tuple | range):
        raise _not_an_index(type(item).__name__)
    try:
        array = np.asarray(item)
    except ValueError:
        raise _not_an_index("lists of different lengths") from None
    if not array.size and not isinstance(item, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise _not_an_index(f"{array.dtype} values")
    return array


def _not_an_index(found: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{_NAME}: an index is made of ints, slices, None, '...', and tensors, arrays or lists "
        f"of ints or bools, not {found}."
    )


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return int(item.ndim) if isinstance(item, Tensor | np.ndarray) and is_mask(item) else 1


def _check_mask(item: Tensor | Array, sizes: Shape, axis: int) -> None:
    # As in NumPy and the array API standard, an empty axis of a mask fits any size.
    if is_mask(item) and not all(n in (m, 0) for n, m in zip(item.shape, sizes, strict=True)):
        raise OutOfRangeError(
            f"{_NAME}: a mask of shape {item.shape} doesn't fit the sizes {sizes} from axis {axis}."
        )


def _sliced(item: slice, size: int) -> Span:
    if item.start is None and item.stop is None and item.step is None:
        return Span.whole(size)
    for bound in (item.start, item.stop, item.step):
        if isinstance(bound, Tensor) and bound.dtype.is_int:
            advice = "Index with start + singe.arange(length) instead."
            checks.concrete_values("a tensor as a slice's bound", bound, advice)
    try:
        if FreeSize in (type(size), type(item.start), type(item.stop)):
            start, stop, step = _free_indices(item, size)
        else:
            start, stop, step = item.indices(size)
    except TypeError as error:
        raise ArgumentTypeError(f"{_NAME}: a slice's bounds must be ints, got {item}.") from error
    except ValueError as error:
        raise ArgumentError(f"{_NAME}: a slice's step cannot be zero.") from error
    length = creation.count_between(start, stop, step)
    if is_empty(length):
        return Span.whole(0)
    return Span(start, 1 if same(length, 1) else step, length)


def _free_indices(item: slice, size: int) -> tuple[int, int, int]:
    """`item.indices(size)`. A bound that may lie beyond the axis leaves a guard."""
    step = slice(None, None, item.step).indices(0)[2]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        position: int = (
            bound if is_free(bound) and isinstance(bound, int) else operator.index(bound)
        )
        return max(position + size, low) if position < 0 else min(position, high)

    first, last = (low, high) if step > 0 else (high, low)
    return clamped(item.start, first), clamped(item.stop, last), step


def _single(position: int, axis: int, size: int) -> Span:
    if not (within_limit(-size, position) and within_limit(position, size - 1)):
        raise selection.out_of_range(_NAME, position, axis, size)
    return Span(position + size if position < 0 else position, 1, 1)
