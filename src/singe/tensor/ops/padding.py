"""Extending a tensor at its edges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from singe.core import dtypes, tree
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import StridedSlice
from singe.graph.free_sizes import is_free, same
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor, adopt
from singe.tensor.ops import creation, logic, movement, promotion, selection

PadMode = Literal["constant", "reflect", "edge", "wrap"]
PadWidth = int | Sequence[int] | Sequence[Sequence[int]]
Widths = list[tuple[int, int]]


@explain_keywords
def pad(
    x: Tensor,
    /,
    pad_width: PadWidth,
    mode: PadMode = "constant",
    *,
    constant_values: Operand | None = None,
) -> Tensor:
    """Pad `x` at its edges, as in NumPy.

    `pad_width` is a `(before, after)` pair for each axis, first axis first, or one pair or int
    for all. A constant border holds `constant_values`, one number, which is 0 by default.
    """
    checks.tensors("pad", x)
    if mode not in get_args(PadMode):
        raise ArgumentError(f"pad: mode must be one of {get_args(PadMode)}, got {mode!r}.")
    widths = _widths(pad_width, x)
    if mode == "constant":
        return _with_constant(x, widths, constant_values)
    if constant_values is not None:
        raise ArgumentError(f"pad: constant_values needs mode='constant', not {mode!r}.")
    for axis, width in enumerate(widths):
        if not same(width, (0, 0)):
            if not x.shape[axis]:
                raise ShapeError(
                    f"pad: axis {axis} is empty, so mode {mode!r} has nothing to copy."
                )
            x = selection.take_valid(x, _sources(x.shape[axis], width, mode, x.device), axis)
    return x._alias()


def _sources(size: int, width: tuple[int, int], mode: PadMode, device: str) -> Tensor:
    """For each position along a padded axis, the one that it copies."""
    if not any(map(is_free, (size, *width))):
        return adopt(np.pad(np.arange(size, dtype=np.int64), width, mode), device)
    places = creation.positions((size + sum(width),), device) - width[0]
    if mode == "edge":
        return places.clip(0, size - 1)
    if mode == "wrap":
        return places % size
    period = creation.full((), 2 * size - 2, device=device).clip(1)
    return (places % period).clip(max=-places % period)


def _with_constant(x: Tensor, widths: Widths, value: Operand | None) -> Tensor:
    region = StridedSlice(tuple(before for before, _ in widths), (1,) * x.ndim)
    shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
    padded = x._alias() if same(shape, x.shape) else movement.place(x, region, shape)
    if value is None or (isinstance(value, int | float) and not is_free(value) and value == 0):
        return padded
    border = promotion.stored_in("pad", x, value)
    if border.ndim:
        raise ShapeError(f"pad: constant_values must be one number, got shape {border.shape}.")
    inside = movement.place(creation.ones_like(x, dtype=dtypes.bool_), region, shape)
    return logic.where(inside, padded, border)


def _widths(pad_width: PadWidth, x: Tensor) -> Widths:
    # NumPy would turn a free size into an int, but leaves a slice alone.
    boxed = tree.map_leaves(pad_width, lambda _, n: slice(n) if is_free(n) else n)
    try:
        pairs = np.broadcast_to(np.array(boxed, object), (x.ndim, 2))
    except ValueError:
        raise ShapeError(
            f"pad: pad_width {pad_width} doesn't fit shape {x.shape}. Give a (before, after) pair "
            "for each axis, first axis first."
        ) from None
    given = (n.stop if type(n) is slice and is_free(n.stop) else n for n in pairs.flat)
    widths = [checks.size("pad", "each width", width, least=0) for width in given]
    return list(zip(widths[::2], widths[1::2], strict=True))
