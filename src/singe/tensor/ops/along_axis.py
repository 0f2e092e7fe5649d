"""Gather and scatter along one axis, on which all indexing by tensors is built.

Callers have already checked the operands against the rules in `core/ops.py`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from singe.core import dtypes
from singe.core.ops import Op, Shape
from singe.graph import tracing
from singe.tensor import checks, dispatch
from singe.tensor.base import Tensor
from singe.tensor.dispatch import apply
from singe.tensor.ops import creation, logic, movement
from singe.tensor.tape import taped, wrt


def require_none(wrong: Tensor, values: Tensor, error: Callable[[int], Exception]) -> None:
    """If any of `wrong` is set, raise `error(value)` with the greatest of the offending values."""
    # Uncompiled, skip the search for the offending value unless there is one.
    if wrong.size and (tracing.thread.trace is not None or wrong._read().any()):
        witness = logic.where(wrong, values.astype(dtypes.int64), dtypes.int64.limits[0]).max()
        dispatch.require(wrong.any(), witness, error)


@dataclasses.dataclass(frozen=True)
class ItemError:
    """A check's error that names a place in a batch, to which `vmap` adds its own axis.

    The witness is the negated row-major position, so that the first place is the greatest.
    """

    describe: Callable[[list[int]], Exception]
    batch: Shape

    def __call__(self, witness: int) -> Exception:
        position, index = -witness, list[int]()
        for size in reversed(self.batch):
            position, rest = divmod(position, int(size))
            index.insert(0, rest)
        return self.describe(index)

    def require_none(self, wrong: Tensor, witnesses: Tensor) -> None:
        """Make the checks of several batches, which lie along the axes of both tensors, as one."""
        starts = creation.positions(wrong.shape, wrong.device) * math.prod(self.batch)
        require_none(
            wrong, witnesses - starts, ItemError(self.describe, (*wrong.shape, *self.batch))
        )


def gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """result[..., i, ...] = x[..., index[..., i, ...], ...]."""
    others = checks.broadcast(
        "gather", movement.resized(x.shape, axis, 1), movement.resized(index.shape, axis, 1)
    )
    whole = movement.resized(others, axis, x.shape[axis])

    def rule(grad: Tensor, index: Tensor) -> Tensor:
        zeros = creation.zeros(whole, dtype=grad.dtype, device=grad.device)
        return scatter_add(zeros, index, grad, axis)

    y = apply(
        Op.GATHER, (x, index), movement.resized(others, axis, index.shape[axis]), x.dtype, axis
    )
    return taped(y, wrt(x, rule, index))


def scatter_add(base: Tensor, index: Tensor, values: Tensor, axis: int) -> Tensor:
    """`base` with each of the values added at its index."""
    shape = values.shape
    return taped(
        apply(Op.SCATTER_ADD, (base, index, values), base.shape, base.dtype, axis),
        wrt(base, lambda grad: grad),
        wrt(values, lambda grad, i: movement.broadcast_to(gather(grad, i, axis), shape), index),
    )


def scatter(base: Tensor, index: Tensor, values: Tensor, axis: int) -> Tensor:
    """`base` with each of the values written at its index. The last one at an index wins."""
    index = movement.broadcast_to(index, movement.resized(index.shape, axis, values.shape[axis]))
    whole = movement.resized(index.shape, axis, base.shape[axis])

    def winners(index: Tensor) -> Tensor:
        """For each position of the base, the index of the value written there, or -1."""
        order = movement.broadcast_to(creation.positions_along(index, axis), index.shape)
        return scatter(creation.full(whole, -1, device=index.device), index, order, axis)

    def values_rule(grad: Tensor, index: Tensor) -> Tensor:
        won = gather(winners(index), index, axis) == creation.positions_along(index, axis)
        return logic.where(won, gather(grad, index, axis), 0)

    return taped(
        apply(Op.SCATTER, (base, index, values), base.shape, base.dtype, axis),
        wrt(base, lambda grad, index: logic.where(winners(index) < 0, grad, 0), index),
        wrt(values, values_rule, index),
    )
