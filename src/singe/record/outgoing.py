"""Casting tensors to `float_dtype` and `int_dtype` while they are written, a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from singe.core import dtypes, tree
from singe.core.backend import Array
from singe.core.dtypes import DType, Kind
from singe.core.errors import ArgumentError, DTypeError
from singe.core.ops import Shape
from singe.record import elements
from singe.record.base import Contents
from singe.record.capture import TensorOrArray
from singe.tensor.base import Tensor


class OutgoingTensor(NamedTuple):
    path: str
    held: TensorOrArray
    dtype: DType
    is_optimizer_state: bool

    @property
    def shape(self) -> Shape:
        return self.held.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self) -> Iterator[Array]:
        array = self.held._read() if isinstance(self.held, Tensor) else self.held
        # An optimizer divides by its moments, so one that is rounded to zero blows up a step.
        allow_underflow = not self.is_optimizer_state
        try:
            for piece in elements.pieces(array):
                yield elements.cast(piece, self.dtype.numpy, allow_underflow=allow_underflow)
        except elements.DoesNotFit as value:
            setting = "float_dtype" if self.dtype.is_float else "int_dtype"
            underflows = abs(value.args[0].item()) < 1
            raise ArgumentError(
                f"save: {repr(self.path) if self.path else 'the tensor'} holds {value}, which does "
                f"not fit {setting}={self.dtype}"
                f"{': it would become 0 in the state of an optimizer' if underflows else ''}. "
                f"Choose a type of wider range, or leave {setting} out."
            ) from None


def prepare(
    contents: Contents[TensorOrArray], float_dtype: DType | None, int_dtype: DType | None
) -> Contents[OutgoingTensor]:
    chosen = {
        Kind.FLOAT: _setting("float_dtype", float_dtype, Kind.FLOAT),
        Kind.INT: _setting("int_dtype", int_dtype, Kind.INT),
    }
    states = _optimizer_states(contents)

    def outgoing(path: str, held: TensorOrArray) -> OutgoingTensor:
        own = dtypes.as_dtype(held.dtype)
        return OutgoingTensor(path, held, chosen.get(own.kind) or own, _is_beneath(path, states))

    return contents.map(outgoing)


def _setting(name: str, spec: DType | None, kind: Kind) -> DType | None:
    if spec is None:
        return None
    dtype = dtypes.as_dtype(spec)
    if dtype.kind is not kind:
        choices = ", ".join(str(other) for other in dtypes.DTYPES.values() if other.kind is kind)
        raise DTypeError(f"save: {name} must be one of {choices}, got {dtype}.")
    return dtype


def _optimizer_states(contents: Contents[TensorOrArray]) -> set[str]:
    """The paths of optimizer states.

    An optimizer is recognised by its entries `id` and `step`, which also works for a `Record`.
    """
    owners = (path.removesuffix(".id") for path in contents.ids if path.endswith(".id"))
    return {
        tree.child_path(owner, "state") for owner in owners if f"{owner}.step" in contents.arrays
    }


def _is_beneath(path: str, roots: set[str]) -> bool:
    while roots and path and path not in roots:
        path = path.rpartition(".")[0]
    return path in roots
