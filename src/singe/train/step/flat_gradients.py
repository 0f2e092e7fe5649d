"""Flattens a shard's gradients and state updates into one vector for all-reduce.

The vector holds the count, then the trainable parameters' gradients, and then a count and a new
value for each `State`. Gradients and values are multiplied by the count. Tensors that the shard did
not use get zeros, so every shard's vector has the same layout. Only its end may differ, which marks
the used rows of each sparse gradient. `flatten` and `unflatten` run inside compiled programs.
"""

from __future__ import annotations

import math

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.module import Module, Param, State
from singe.module.traversal import rewrite, state_changer
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation, logic, movement, rounding
from singe.train.step.accumulator import Accumulator

Reached = bytes
"""Two flags for each of `members`: whether it has a dense gradient or an update, and whether it has
a sparse gradient. A sum of shards may have both, and is then dense.
"""
FLAGS = 2


def members(model: Module) -> dict[str, Tensor]:
    """The tensors that training changes, by path."""
    tensors = model.tensors().items()
    params = {path: x for path, x in tensors if isinstance(x, Param) and not x.frozen}
    return params | {path: x for path, x in tensors if isinstance(x, State)}


def zeros(model: Module, reached: Reached, device: str) -> Tensor:
    """The vector of an empty shard."""
    size = _rows_start(model) + sum(_row_widths(model, reached).values())
    return creation.zeros(size, dtype=_dtype(model), device=device)


def aligned(model: Module, vector: Tensor, own: Reached, reached: Reached) -> Tensor:
    """A shard's vector with room for the used rows of every shard's sparse gradients."""
    if own[1::FLAGS] == reached[1::FLAGS]:
        return vector
    rows = _used_rows(model, own, vector)
    pieces = [movement.narrow(vector, 0, 0, _rows_start(model))]
    for path, width in _row_widths(model, reached).items():
        absent = creation.zeros(width, dtype=vector.dtype, device=vector.device)
        pieces.append(rows.get(path, absent))
    return movement.concat(pieces)


def flatten(
    model: Module, grads: Gradients, count: Operand, like: Tensor
) -> tuple[Reached, Tensor]:
    """The vector of one shard, on the device of `like`."""
    accumulator, dtype, device = (
        Accumulator.of(model, grads, count, like),
        _dtype(model),
        like.device,
    )
    weight, advance = accumulator.count.astype(dtype), state_changer(grads._updates)
    reached, pieces = list[bool](), [weight.reshape(1)]
    for path, x in members(model).items():
        own = []
        if path in accumulator.sums:
            own = [creation.tensor(accumulator.sums[path], dtype, device).reshape(x.size)]
        elif (new := advance(x)) is not x:
            # A counter may be too large for a float to hold exactly, so send its increment.
            value = new if x.dtype.is_float else new.astype(dtypes.int64) - x.astype(dtypes.int64)
            term = logic.where(weight == 0, 0, creation.tensor(value, dtype, device) * weight)
            own = [weight.reshape(1), term.reshape(x.size)]
        reached += bool(own) and path not in accumulator.uses, path in accumulator.uses
        pieces += own or [creation.zeros(_width(x), dtype=dtype, device=device)]
    for path, width in _row_widths(model, bytes(reached)).items():
        pieces.append(creation.tensor(accumulator.uses[path] != 0, dtype, device).reshape(width))
    return bytes(reached), movement.concat(pieces)


def unflatten(model: Module, reached: Reached, total: Tensor) -> tuple[Module, Accumulator]:
    """Split the summed vector into the model with its updated state, and the gradients."""
    sums, states, uses, start, rows = {}, {}, {}, 1, _used_rows(model, reached, total)
    for (path, x), is_dense in zip(members(model).items(), reached[::FLAGS], strict=True):
        if path in rows and not is_dense:
            uses[path] = rows[path].reshape(*x.shape[:-1], 1).astype(dtypes.int64).to(x.device)
        if is_dense or path in rows:
            piece = movement.narrow(total, 0, start, _width(x)).to(x.device)
            if isinstance(x, State):
                states[id(x)] = _updated_state(x, piece[0], piece[1:].reshape(x.shape))
            else:
                sums[path] = piece.reshape(x.shape).astype(dtypes.widened(x.dtype))
        start += _width(x)
    updated = rewrite(model, lambda _, x, mode: states.get(id(x), x))
    return updated, Accumulator(sums, total[0], uses)


def _rows_start(model: Module) -> int:
    return 1 + sum(map(_width, members(model).values()))


def _row_widths(model: Module, reached: Reached) -> dict[str, int]:
    pairs = zip(members(model).items(), reached[1::FLAGS], strict=True)
    return {path: math.prod(x.shape[:-1]) for (path, x), is_sparse in pairs if is_sparse}


def _used_rows(model: Module, reached: Reached, vector: Tensor) -> dict[str, Tensor]:
    rows, start = {}, _rows_start(model)
    for path, width in _row_widths(model, reached).items():
        rows[path] = movement.narrow(vector, 0, start, width)
        start += width
    return rows


def _updated_state(state: State, weight: Tensor, total: Tensor) -> Tensor:
    old, new = state.detach(), total / logic.where(weight == 0, 1, weight)
    if not state.dtype.is_float:
        new = old.astype(dtypes.int64) + rounding.round(new).astype(dtypes.int64)
    return state._with_values(logic.where(weight == 0, old, new.astype(state.dtype)))


def _width(member: Tensor) -> int:
    return member.size + isinstance(member, State)


def _dtype(model: Module) -> DType:
    is_double = any(x.dtype is dtypes.float64 for x in members(model).values())
    return dtypes.float64 if is_double else dtypes.float32
