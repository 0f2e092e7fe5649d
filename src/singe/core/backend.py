"""What a device must provide. Checks, gradients and composite ops all live above this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from singe.core.dtypes import DType
from singe.core.ops import Op, Shape

Array = NDArray[Any]
Storage = Any
"""A backend's own handle on a tensor's values. Nothing may change the values behind one."""


class Backend(Protocol):
    device: str

    def __hash__(self) -> int: ...

    def run(
        self, op: Op, inputs: Sequence[Storage], shape: Shape, dtype: DType, attrs: Any
    ) -> Storage:
        """Compute one primitive, whose result has this shape and type."""

    def from_numpy(self, array: Array) -> Storage:
        """Take over an array that nobody will change."""

    def to_numpy(self, storage: Storage) -> Array:
        """The values, perhaps sharing memory with the storage, so only to be read."""

    def check(self, failed: Storage, witness: Storage, error: Callable[[int], Exception]) -> None:
        """Raise `error(witness)` if the scalar `failed` is true, now or when the program runs."""
