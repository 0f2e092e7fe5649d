"""Sinusoidal and rotary positions.

Pair i of the features at position p has the angle p / base ** (2 * i / width). The tables are
worked out on the host in float64, since a float32 angle is already 1e-4 off at position 2,000.
"""

import functools
import math
from typing import Literal, Self

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from singe.core.ids import ParamId
from singe.graph.free_sizes import within_limit
from singe.module import Constant, Module
from singe.tensor import checks
from singe.tensor.base import Tensor, adopt
from singe.tensor.ops import creation
from singe.tensor.ops.along_axis import gather, require_none
from singe.tensor.ops.conversion import widen
from singe.tensor.ops.movement import narrow
from singe.tensor.ops.stacking import split, stack, unstack

Order = Literal["alternating", "sines first", "cosines first"]
TableSpec = tuple[int, int, float, Order]
"""A table's length, width, base and order of columns."""


class SinusoidalPositions(Module):
    """Add each position's sines and cosines: [..., length, d_model] -> the same shape.

    `interleaved` alternates them, as the original transformer does; otherwise all sines come
    first. `offset`, an int or a scalar tensor, is the position of the first token.
    """

    def __init__(
        self,
        d_model: int,
        max_len: int = 4096,
        *,
        base: float = 10_000.0,
        interleaved: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        name = "SinusoidalPositions"
        self.d_model = checks.integer(name, "d_model", d_model, least=1)
        self.max_len = checks.integer(name, "max_len", max_len, least=1)
        self.base = checks.between(name, "base", base, 1, math.inf)
        self.interleaved = interleaved
        order: Order = "alternating" if interleaved else "sines first"
        self.table = _table(name, (self.max_len, self.d_model, self.base, order), dtype, device)

    def forward(self, input: Tensor, offset: int | Tensor = 0) -> Tensor:
        rows = _rows("SinusoidalPositions", self.table, input, offset)
        return (widen(input) + rows).astype(input.dtype)


class RotaryPositions(Module):
    """Rotary position embeddings (RoPE): [..., length, head_dim] -> the same shape.

    Feature i pairs with i + head_dim / 2, as in GPT-NeoX and Hugging Face's Llama; if
    `interleaved`, neighbours pair, as in RoFormer and GPT-J. `offset`, an int or a scalar tensor,
    is the position of the first token.
    """

    def __init__(
        self,
        head_dim: int,
        max_len: int = 4096,
        *,
        base: float = 10_000.0,
        interleaved: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        name = "RotaryPositions"
        self.head_dim = checks.integer(name, "head_dim", head_dim, least=2)
        if self.head_dim % 2:
            raise ArgumentError(
                f"{name}: features turn in pairs, so head_dim {head_dim} must be even."
            )
        self.max_len = checks.integer(name, "max_len", max_len, least=1)
        self.base = checks.between(name, "base", base, 1, math.inf)
        self.interleaved = interleaved
        spec: TableSpec = self.max_len, self.head_dim, self.base, "cosines first"
        self.table = _table(name, spec, dtype, device)

    def forward(self, input: Tensor, offset: int | Tensor = 0) -> Tensor:
        cos, sin = split(_rows("RotaryPositions", self.table, input, offset), 2, axis=-1)
        return rotate(input, cos, sin, self.interleaved)


def rotate(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair of features by an angle, given by its cosine and sine: [..., width / 2]."""
    half = input.shape[-1] // 2
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    x, y = unstack(widen(input).reshape(*input.shape[:-1], *pairs), axis=axis)
    rotated = stack([x * cos - y * sin, x * sin + y * cos], axis=axis)
    return rotated.reshape(input.shape).astype(input.dtype)


class PositionTable(Constant):
    """Sines and cosines. For a wider type they are computed again, not converted."""

    __slots__ = ("_spec",)
    _spec: TableSpec

    def _metadata(self) -> tuple[None, TableSpec]:
        return None, self._spec

    @classmethod
    def _from_metadata(cls, values: Tensor, key: ParamId | None, settings: TableSpec) -> Self:
        self = cls(values)
        self._spec = settings
        return self

    def _with_values(self, values: Tensor) -> Tensor:
        if values.dtype.itemsize > self.dtype.itemsize:
            table = np.broadcast_to(_sines_and_cosines(*self._spec), values.shape)  # for a stack
            values = creation.tensor(table, values.dtype, values.device)
        return super()._with_values(values)


def _sines_and_cosines(max_len: int, width: int, base: float, order: Order) -> Array:
    angles = np.outer(np.arange(max_len), base ** (-np.arange(0, width, 2) / width))
    parts = [np.sin(angles), np.cos(angles)][:: -1 if order == "cosines first" else 1]
    table = np.stack(parts, axis=2 if order == "alternating" else 1)
    return table.reshape(max_len, -1)[:, :width]  # an odd width leaves out the last cosine


@functools.lru_cache(maxsize=4)
def _in_float64(spec: TableSpec) -> Array:
    """The table for a float64 input to a narrower layer, cached since every call needs it."""
    return np.ascontiguousarray(_sines_and_cosines(*spec))


def _table(name: str, spec: TableSpec, dtype: DType | None, device: str | None) -> Constant:
    values = creation.tensor(_sines_and_cosines(*spec), dtype, device)
    checks.floats(name, values)
    return PositionTable._from_metadata(values, None, spec)


def _rows(name: str, table: Tensor, input: Tensor, offset: int | Tensor) -> Tensor:
    """The table's row for each token of the input, in the compute dtype."""
    checks.floats(name, input)
    max_len, width = table.shape
    if input.ndim < 2 or input.shape[-1] != width:
        raise ShapeError(f"{name}: expected [..., length, {width}], got shape {input.shape}.")
    length = input.shape[-2]
    if isinstance(table, PositionTable) and table.dtype is not input.dtype is dtypes.float64:
        table = adopt(_in_float64(table._spec), table.device)

    def outside(start: int) -> Exception:
        return OutOfRangeError(
            f"{name}: {length} positions from offset {start} don't lie within max_len={max_len}."
        )

    if isinstance(offset, Tensor):
        if not offset.dtype.is_int:
            raise DTypeError(f"{name}: offset must be an int, got {offset.dtype}.")
        if offset.ndim:
            raise ShapeError(f"{name}: offset must be a scalar, got shape {offset.shape}.")
        first = offset.astype(dtypes.int64)
        require_none((first < 0) | (first > max_len - length), first, outside)
        rows = gather(table, creation.positions((length, 1), table.device) + first, 0)
    else:
        start = checks.size(name, "offset", offset)
        if not (within_limit(0, start) and within_limit(start + length, max_len)):
            raise outside(start)
        rows = narrow(table, 0, start, length)
    return rows.astype(dtypes.widened(input.dtype))
