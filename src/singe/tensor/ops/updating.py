"""`x.at[...].set(values)` and `.add(values)`: changed copies, by NumPy's rules of indexing."""

from __future__ import annotations

from typing import Any, NoReturn

from singe.core import dtypes
from singe.core.callsite import returns_new_value
from singe.core.errors import ImmutableError, ShapeError
from singe.core.ops import Shape
from singe.graph.free_sizes import is_free
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import along_axis, creation, indexing, logic, movement, promotion
from singe.tensor.ops.indexing import Span, Subscript


class Indexer:
    """The value of `x.at`. Indexing it selects elements of `x` to update."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> Selection:
        return Selection(self._x, indexing.parse(self._x, index))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise in_place()


class Selection:
    """The selected elements of a tensor. New values broadcast to the shape of `x[index]`."""

    def __init__(self, x: Tensor, subscript: Subscript) -> None:
        self._x = x
        self._subscript = subscript

    @returns_new_value("x = x.at[index].set(values)")
    def set(self, values: Operand) -> Tensor:
        """A copy with the selected elements replaced. At a repeated index, the last value wins."""
        return _updated("at[...].set", self._x, self._subscript, values, add=False)

    @returns_new_value("x = x.at[index].add(values)")
    def add(self, values: Operand) -> Tensor:
        """A copy with these values added to the selected elements. Repeated indices accumulate."""
        promotion.numeric("at[...].add", self._x)
        return _updated("at[...].add", self._x, self._subscript, values, add=True)


def in_place() -> ImmutableError:
    return ImmutableError(
        "tensors cannot be changed in place. Use x = x.at[index].set(values), "
        "or x = x.at[index].add(values). If a library makes this change, give it x.numpy()."
    )


def _updated(name: str, x: Tensor, subscript: Subscript, operand: Operand, add: bool) -> Tensor:
    values = promotion.stored_in(name, x, operand)
    if not subscript.arrays:
        part = _spread(name, values, subscript.view_shape)
        part = indexing.view(x, subscript) + part if add else part
    elif (mask := _selecting_mask(subscript, values)) is not None:
        old = indexing.view(x, subscript)
        values = _spread(name, values, old.shape[old.ndim - values.ndim :])
        part = logic.where(mask, old + values if add else values, old)
    else:
        part = _scattered(name, x, subscript, values, add)
    spans = subscript.spans
    return _written(x, spans, movement.reshape(part, [span.length for span in spans]))


def _selecting_mask(subscript: Subscript, values: Tensor) -> Tensor | None:
    """The mask aligned with the view, if it is the only index array and `values` doesn't span it.

    The update is then a `where`, whose shape doesn't depend on the mask.
    """
    (mask, _, first), *others = subscript.arrays
    if others or not isinstance(mask, Tensor) or mask.dtype is not dtypes.bool_:
        return None
    trailing = len(subscript.view_shape) - first - max(mask.ndim, 1)
    if values.ndim > trailing:
        return None
    if not mask.size:  # it selects nothing, and need not have the view's sizes
        return creation.full((), False, device=mask.device)
    return movement.reshape(mask, mask.shape + (1,) * trailing)


def _scattered(name: str, x: Tensor, subscript: Subscript, values: Tensor, add: bool) -> Tensor:
    """The view, with the values scattered at the index arrays' positions."""
    order, merged_shape, positions = indexing.merged_index(x, subscript)
    axis = subscript.front
    values = _spread(
        name, values, (*merged_shape[:axis], *positions.shape, *merged_shape[axis + 1 :])
    )
    permuted = movement.permute_dims(indexing.view(x, subscript), order)
    merged = (along_axis.scatter_add if add else along_axis.scatter)(
        movement.reshape(permuted, merged_shape),
        movement.reshape(
            positions, movement.resized((1,) * len(merged_shape), axis, positions.size)
        ),
        movement.reshape(values, movement.resized(merged_shape, axis, positions.size)),
        axis,
    )
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return movement.permute_dims(movement.reshape(merged, permuted.shape), inverse)


def _spread(name: str, values: Tensor, shape: Shape) -> Tensor:
    rank = max(values.ndim, len(shape))
    target = checks.padded(shape, rank)
    if not checks.broadcasts_to(values.shape, target):
        raise ShapeError(f"{name}: values of shape {values.shape} don't fit places of {shape}.")
    return movement.reshape(movement.broadcast_to(values, target), shape)


def _written(x: Tensor, spans: list[Span], part: Tensor) -> Tensor:
    """`x` with `part` at these positions on each axis."""
    axes = [axis for axis, size in enumerate(x.shape) if not spans[axis].is_whole(size)]
    # With free sizes, a part of the concat could be empty in some calls and not in others.
    is_fixed = not any(is_free(n) for axis in axes for n in (x.shape[axis], *spans[axis]))
    if len(axes) == 1 and spans[axes[0]].step == 1 and is_fixed:
        # The common case, such as writing a cache's next row, is a single concat.
        axis, span = axes[0], spans[axes[0]]
        stop = span.start + span.length
        after = movement.narrow(x, axis, stop, x.shape[axis] - stop)
        return movement.concat([movement.narrow(x, axis, 0, span.start), part, after], axis=axis)
    inside = creation.ones_like(part, dtype=dtypes.bool_)
    if axes:
        inside, part = (
            movement.place(y, indexing.strided_slice(spans), x.shape) for y in (inside, part)
        )
    # Even when all is replaced, x stays on the tape, with a gradient of zeros.
    return logic.where(inside, part, x)
