"""What a backend offers if it can run a whole graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from singe.core.backend import Backend, Storage
from singe.graph.node import Graph
from singe.graph.sizes import Point


class Executable(Protocol):
    def __call__(self, inputs: list[Storage], donated: Sequence[int]) -> list[Storage]:
        """Compute the graph's outputs from the values of its `arguments`.

        An input at a position in `donated` may be overwritten if only `inputs` refers to it.
        None is overwritten if a check fails. Once any may have been, the outputs are appended to
        `inputs`, where the caller finds them even if an interrupt cuts the call short.
        """

    def explain(self) -> str:
        """A readable description of the kernels and memory."""

    def profile(self, inputs: list[Storage], donated: Sequence[int]) -> str:
        """The kernels' times as they would run with these donations. Nothing is donated."""


@runtime_checkable
class FusingBackend(Backend, Protocol):
    def fuse(self, graph: Graph) -> Callable[..., list[Storage]] | None:
        """A function from inputs to outputs that gives the same bits as `run` op by op, or None."""


@runtime_checkable
class CompilingBackend(Backend, Protocol):
    def can_compile(self) -> bool:
        """Whether `compile` works on this machine."""

    def compile(self, graph: Graph, weights: Sequence[int] = ()) -> Executable:
        """Build a program. The graph's outputs are distinct, and none is an input.

        `weights` are the positions of arguments that are likely to be the same objects in many
        calls. Nothing but the backend itself ever writes to their storage.
        """

    def compile_family(
        self, graph: Graph, weights: Sequence[int] = ()
    ) -> Callable[[Point], Executable]:
        """As `compile`, for a graph with symbolic sizes. The result is quick to call."""
