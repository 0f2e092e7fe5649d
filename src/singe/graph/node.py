"""The graph of a computation: immutable nodes, with its inputs, outputs and checks."""

from __future__ import annotations

import contextlib
import enum
import gc
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from singe.core.backend import Array, Storage
from singe.core.dtypes import DType
from singe.core.ops import MatrixOp, Shape
from singe.graph.sizes import Size, Sizes

_serials = itertools.count()


class Source(enum.StrEnum):
    """The nodes whose values come from outside the graph."""

    INPUT = enum.auto()  # attrs: its name, or None
    CONSTANT = enum.auto()  # attrs: Constant


class Nested(enum.StrEnum):
    """The nodes that run a sub-graph or a Python function, and pick its results."""

    CALL = enum.auto()  # attrs: SubgraphCall. The node's own value is the first result.
    # These three have no value of their own.
    LOOP = enum.auto()  # attrs: Loop
    BRANCH = enum.auto()  # (predicate, *operands); attrs: Branch
    HOST = enum.auto()  # attrs: HostCall
    RESULT = enum.auto()  # (any of those); attrs: the position of a result


class Constant:
    """Values that are known when the graph is built. A module's tensor has its path as a name."""

    __slots__ = ("name", "values")

    def __init__(self, values: Storage, name: str = "") -> None:
        self.values = values
        self.name = name

    def __str__(self) -> str:
        return self.name


class SubgraphCall(NamedTuple):
    """A named composite op. A consumer that has nothing better for the name inlines the body."""

    name: str
    settings: tuple[Any, ...]
    """The op's arguments, with `...` in the place of each operand."""
    body: Graph
    """Its inputs are the operands, and then the values that it captured."""

    def arguments(self, operands: Sequence[Node]) -> list[Any]:
        """The settings, with the operands in their places."""
        remaining = iter(operands)
        return [next(remaining) if setting is ... else setting for setting in self.settings]


class Loop(NamedTuple):
    """The operands, and the body's inputs, are the carries, the sequences and then other values.

    The body gets one row of each sequence. It gives the next carries, and then rows to stack.
    """

    body: Graph
    carries: int
    scanned: int
    length: Size | None
    """The rows of each sequence and stack, and the most iterations. None means no limit."""
    reverse: bool = False
    stops: bool = False
    """Whether the first carry is a bool that must be true for an iteration to start."""
    is_counted: bool = False
    """Whether one more operand says how many of the first rows to visit. The rows of a stack that
    no iteration reached may hold anything."""

    def __str__(self) -> str:
        flags = (name for name in ("reverse", "stops", "is_counted") if getattr(self, name))
        return ", ".join([f"length={self.length}", f"carries={self.carries}", *flags])


class Branch(NamedTuple):
    bodies: tuple[Graph, ...]
    """For a true predicate and for a false one. The inputs of each are the other operands."""

    def __str__(self) -> str:
        return ""


HostFunction = Callable[[list[Array], list[Array]], None]
"""Reads the operands, and fills the results, which start as zeros. It keeps neither."""


class HostCall(NamedTuple):
    """A Python function on NumPy arrays, which takes any leading axes as a batch."""

    name: str
    """The op, for messages."""
    function: HostFunction
    operands: tuple[Shape, ...]
    results: tuple[tuple[Shape, DType], ...]
    native: MatrixOp | None = None
    """What the function computes, if a kernel could take its place."""
    is_callback: bool = False
    """Whether it runs the user's code, which may raise. The first operand then says for which items
    of the batch to run it, and the others broadcast to those."""

    def __str__(self) -> str:
        return self.name


class Origin(NamedTuple):
    """The part of a model that a node belongs to, for profiles and messages."""

    layer: str = ""
    activity: str = ""
    """Empty for the forward pass."""
    line: str = ""
    """The user's line. Finding it is slow, so only export does."""

    def __str__(self) -> str:
        return f"{self.line} (in {self.layer})" if self.layer else self.line


NOWHERE = Origin()


class Node:
    """One op applied to earlier nodes. Nodes compare by identity."""

    __slots__ = ("attrs", "dtype", "inputs", "op", "origin", "serial", "shape", "size")
    __match_args__ = ("op", "inputs", "attrs")

    def __init__(
        self,
        op: str,
        inputs: tuple[Node, ...],
        shape: Sizes,
        dtype: DType,
        attrs: Any = None,
        origin: Origin = NOWHERE,
    ) -> None:
        self.origin = origin
        self.op = op
        self.inputs = inputs
        # With free axes, a size may be a polynomial. Most code needs only its arithmetic.
        self.shape: Shape = shape  # type: ignore[assignment]
        self.dtype = dtype
        self.attrs = attrs
        self.size = math.prod(self.shape)
        self.serial = next(_serials)

    def with_inputs(self, inputs: Iterable[Node]) -> Node:
        return Node(self.op, tuple(inputs), self.shape, self.dtype, self.attrs, self.origin)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


class Check(NamedTuple):
    """A condition on data. If the scalar `failed` is true, raise `error(witness)`."""

    failed: Node
    witness: Node
    error: Callable[[int], Exception]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    checks: tuple[Check, ...] = ()
    constants: tuple[Node, ...] = ()

    @property
    def arguments(self) -> tuple[Node, ...]:
        """The nodes whose values an executable is given. So its code serves other constants too."""
        return self.inputs + self.constants

    def nodes(self) -> list[Node]:
        """The nodes that the outputs and checks need, in the order in which they were made."""
        checked = (node for check in self.checks for node in (check.failed, check.witness))
        return ancestors([*self.outputs, *checked])


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """While a large graph is built, the garbage collector would walk all of it again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def ancestors(roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
    """The roots and all that they depend on, operands first. The search stops at `ends`."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        for operand in () if node in ends else node.inputs:
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return sorted(seen, key=lambda node: node.serial)
