"""Adding, dropping and moving axes, and reordering or repeating elements along them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape, StridedSlice
from singe.graph.free_sizes import is_free, typical
from singe.tensor import checks
from singe.tensor.base import Axes, Tensor, adopt
from singe.tensor.ops import creation, logic, movement, selection


@explain_keywords
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """Insert axes of size 1 at these positions of the result."""
    checks.tensors("expand_dims", x)
    places = axis if isinstance(axis, Sequence) else (axis,)
    shape = list(x.shape)
    for place in sorted(checks.axes("expand_dims", places, x.ndim + len(places))):
        shape.insert(place, 1)
    return movement.reshape(x, shape)


@explain_keywords
def squeeze(x: Tensor, /, axis: Axes = None) -> Tensor:
    """Remove these axes, which must have size 1. None removes every axis of size 1."""
    checks.tensors("squeeze", x)
    if axis is None:
        axis = [place for place, size in enumerate(x.shape) if size == 1]
    axes = checks.axes("squeeze", axis, x.ndim)
    for place in axes:
        if x.shape[place] != 1:
            raise ShapeError(f"squeeze: axis {place} of shape {x.shape} doesn't have size 1.")
    return movement.reshape(x, [size for place, size in enumerate(x.shape) if place not in axes])


@explain_keywords
def flatten(x: Tensor, /, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """`x` with the axes from `start_axis` to `end_axis`, both included, merged into one."""
    checks.tensors("flatten", x)
    shape = x.shape or (1,)
    first, last = (checks.axis("flatten", axis, len(shape)) for axis in (start_axis, end_axis))
    if first > last:
        raise ArgumentError(f"flatten: start_axis {start_axis} comes after end_axis {end_axis}.")
    merged = math.prod(shape[first : last + 1])
    return movement.reshape(x, (*shape[:first], merged, *shape[last + 1 :]))


def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """Move some axes to new positions, keeping the order of the others."""
    checks.tensors("moveaxis", x)
    sources, places = (checks.axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(places):
        raise ArgumentError(f"moveaxis: cannot move axes {source} to {destination}: counts differ.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return movement.permute_dims(x, order)


def swapaxes(x: Tensor, axis1: int, axis2: int, /) -> Tensor:
    """`x` with two axes exchanged."""
    checks.tensors("swapaxes", x)
    first, second = (checks.axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return movement.permute_dims(x, order)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape to which all of these broadcast."""
    sizes = (checks.sizes("broadcast_shapes", shape) for shape in shapes)
    return functools.reduce(functools.partial(checks.broadcast, "broadcast_shapes"), sizes, ())


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """The tensors, each broadcast to the shape that they share."""
    checks.tensors("broadcast_arrays", *arrays)
    shape: Shape = ()
    for x in arrays:
        shape = checks.broadcast("broadcast_arrays", shape, x.shape)
    return tuple(movement.broadcast_to(x, shape) for x in arrays)


@explain_keywords
def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """`x` reversed along these axes."""
    checks.tensors("flip", x)
    axes = checks.axes("flip", axis, x.ndim)
    axes = tuple(place for place in axes if typical(x.shape[place]) > 1)
    if not axes:
        return x._alias()
    starts = tuple(size - 1 if place in axes else 0 for place, size in enumerate(x.shape))
    steps = tuple(-1 if place in axes else 1 for place in range(x.ndim))
    return movement.take_slice(x, StridedSlice(starts, steps), x.shape)


@explain_keywords
def roll(x: Tensor, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """Shift elements along axes, wrapping around. `axis=None` rolls the flattened tensor."""
    checks.tensors("roll", x)
    if axis is None:
        return movement.reshape(roll(flatten(x), shift, axis=0), x.shape)
    axes = checks.axes("roll", axis, x.ndim)
    shifts = shift if isinstance(shift, Sequence) else [shift] * len(axes)
    if len(shifts) != len(axes):
        raise ArgumentError(f"roll: shift {shift} needs one entry for each of the axes {axes}.")
    for place, distance in zip(axes, shifts, strict=True):
        size, distance = x.shape[place], checks.size("roll", "shift", distance)
        if is_free(size) or is_free(distance):  # either slice could be empty
            sources = (creation.positions((size,), x.device) - distance) % size
            x = selection.take_valid(x, sources, place)
        elif wrapped := distance % max(size, 1):
            tail = movement.narrow(x, place, size - wrapped, wrapped)
            x = movement.concat([tail, movement.narrow(x, place, 0, size - wrapped)], axis=place)
    return x._alias()


def tile(x: Tensor, repetitions: int | Sequence[int], /) -> Tensor:
    """Repeat the whole tensor, as `numpy.tile` does. The counts apply to the last axes."""
    checks.tensors("tile", x)
    counts = checks.sizes("tile", repetitions)
    rank = max(x.ndim, len(counts))
    pairs = list(zip(checks.padded(counts, rank), checks.padded(x.shape, rank), strict=True))
    spaced = movement.reshape(x, [n for _, size in pairs for n in (1, size)])
    copies = movement.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return movement.reshape(copies, [count * size for count, size in pairs])


@explain_keywords
def repeat(
    x: Tensor, repeats: int | Sequence[int] | Tensor, /, *, axis: int | None = None
) -> Tensor:
    """Repeat each slice along the axis. With `axis=None`, `x` is flattened first.

    `repeats` is one count, or one for each slice. Under `jit` it cannot be a tensor.
    """
    checks.tensors("repeat", x)
    if axis is None:
        x, axis = flatten(x), 0
    axis = checks.axis("repeat", axis, x.ndim)
    if isinstance(repeats, Tensor):
        if not repeats.dtype.is_int:
            raise DTypeError(f"repeat: the counts must be ints, got {repeats.dtype}.")
        repeats = checks.concrete_values("repeat", repeats, "Give the counts as ints.").tolist()
    counts = [checks.size("repeat", "each count", count, least=0) for count in checks.each(repeats)]
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(counts) == 1:
        copies = movement.broadcast_to(expand_dims(x, axis + 1), (*before, size, *counts, *after))
        return movement.reshape(copies, (*before, size * counts[0], *after))
    if len(counts) != size:
        raise ShapeError(f"repeat: {len(counts)} counts don't fit axis {axis} of shape {x.shape}.")
    sources = np.arange(size, dtype=np.int64).repeat(np.array(counts, np.int64))
    return selection.take_valid(x, adopt(sources, x.device), axis)


@explain_keywords
def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """The matrices in the last two axes, with zeros above diagonal `k`."""
    return logic.where(_diagonals("tril", x) <= checks.size("tril", "k", k), x, False)


@explain_keywords
def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """The matrices in the last two axes, with zeros below diagonal `k`."""
    return logic.where(_diagonals("triu", x) >= checks.size("triu", "k", k), x, False)


def _diagonals(name: str, x: Tensor) -> Tensor:
    """The diagonal of each matrix element: its column minus its row."""
    checks.tensors(name, x)
    if x.ndim < 2:
        raise ShapeError(f"{name}: shape {x.shape} has fewer than two axes.")
    return creation.positions_along(x, x.ndim - 1) - creation.positions_along(x, x.ndim - 2)
