"""What a device must provide. Checks, gradients and composite ops all live above this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from singe.core.dtypes import DType
from singe.core.graph import Graph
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


class Executable(Protocol):
    def __call__(self, inputs: list[Storage], donated: Sequence[int]) -> list[Storage]:
        """Compute the graph's outputs.

        An input at a position in `donated` may be overwritten if only `inputs` refers to it.
        None is overwritten if a check fails. Once any may have been, the outputs are appended to
        `inputs`, where the caller finds them even if an interrupt cuts the call short.
        """

    def explain(self) -> str:
        """Describe the kernels and memory, for people."""

    def profile(self, inputs: list[Storage], donated: Sequence[int]) -> str:
        """Time the kernels, for people, as they would run with these donations. None is made."""


@runtime_checkable
class FusingBackend(Backend, Protocol):
    def fuse(self, graph: Graph) -> Callable[..., list[Storage]] | None:
        """From inputs to outputs, with the bits that `run` gives op by op. None if it can't."""


@runtime_checkable
class CompilingBackend(Backend, Protocol):
    def can_compile(self) -> bool:
        """Whether `compile` works on this machine."""

    def compile(self, graph: Graph) -> Executable:
        """Build a program. The graph's outputs are distinct, and none is an input."""
