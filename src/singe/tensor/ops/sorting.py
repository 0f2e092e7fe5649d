"""Sorting, and searching what is sorted. NaN counts as greater than any number."""

from __future__ import annotations

from typing import Literal, NamedTuple

from singe.core import dtypes
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Op
from singe.graph.free_sizes import is_free, within_limit
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.dispatch import apply
from singe.tensor.ops import (
    along_axis,
    arithmetic,
    creation,
    logic,
    manipulation,
    movement,
    promotion,
    selection,
)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@explain_keywords
def argsort(
    x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort `x`. Equal elements keep their order even if `stable` is false."""
    checks.tensors("argsort", x)
    return _order(x, checks.axis("argsort", axis, x.ndim), descending)


@explain_keywords
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The sorted values. Equal elements keep their order even if `stable` is false."""
    checks.tensors("sort", x)
    axis = checks.axis("sort", axis, x.ndim)
    return along_axis.gather(x, _order(x, axis, descending), axis)


@explain_keywords
def topk(x: Tensor, /, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest, or smallest, values in order, with their indices. Ties go to the first."""
    checks.tensors("topk", x)
    axis = checks.axis("topk", axis, x.ndim)
    count = checks.size("topk", "k", k, least=0)
    if not within_limit(count, x.shape[axis]):
        raise ShapeError(f"topk: k is {count}, but axis {axis} of shape {x.shape} is shorter.")
    indices = movement.narrow(_order(x, axis, largest), axis, 0, count)
    return TopK(along_axis.gather(x, indices, axis), indices)


def _order(x: Tensor, axis: int, descending: bool) -> Tensor:
    if not descending:
        return apply(Op.ARGSORT, (x,), x.shape, dtypes.int64, axis)
    # Flipping before and after keeps the sort stable. Negating could overflow an int.
    backwards = _order(manipulation.flip(x.detach(), axis=axis), axis, False)
    return x.shape[axis] - 1 - manipulation.flip(backwards, axis=axis)


@explain_keywords
def searchsorted(
    x1: Tensor,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Tensor | None = None,
) -> Tensor:
    """The indices at which to insert x2 into the sorted vector x1, on `side` of equal values.

    If x1 isn't sorted, `sorter` holds the indices that sort it.
    """
    checks.tensors("searchsorted", x1)
    if x1.ndim != 1:
        raise ShapeError(f"searchsorted: expected a sorted vector, got shape {x1.shape}.")
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: side must be 'left' or 'right', got {side!r}.")
    if sorter is not None:
        checks.tensors("searchsorted", sorter)
        if sorter.shape != x1.shape:
            raise ShapeError(f"searchsorted: sorter has shape {sorter.shape}, not {x1.shape}.")
        x1 = selection.take_valid(x1, selection.validated("searchsorted", sorter, 0, x1.size), 0)
    table, values = (x.detach() for x in promotion.unify("searchsorted", x1, x2))
    # A vectorized binary search, which finds one bit of every answer per step.
    passed = creation.zeros_like(values, dtype=dtypes.int64)
    counts = range(8, 65, 8) if is_free(table.size) else range(64)  # few programs serve all sizes
    bits = next(n for n in counts if table.size < 2**n)
    for bit in reversed(range(bits)):
        trial = arithmetic.minimum(passed + 2**bit, table.size)
        entry = selection.take_valid(table, trial - 1, 0)
        beyond = _precedes(entry, values) if side == "left" else ~_precedes(values, entry)
        passed = logic.where(beyond, trial, passed)
    return passed


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (logic.isnan(b) & ~logic.isnan(a))
