"""A traced computation: immutable nodes, and the graph that names its inputs and outputs."""

from __future__ import annotations

import contextlib
import enum
import gc
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from singe.core.dtypes import DType
from singe.core.ops import Shape

_serials = itertools.count()


class Source(enum.StrEnum):
    """Where a node that no primitive computes gets its values."""

    INPUT = enum.auto()


class Origin(NamedTuple):
    """The part of a model for which something is computed. It changes no result."""

    layer: str = ""
    activity: str = ""
    """Empty for the forward pass."""


NOWHERE = Origin()


class Node:
    """One op applied to earlier nodes. Nodes compare by identity and are never changed."""

    __slots__ = ("attrs", "dtype", "inputs", "op", "origin", "serial", "shape", "size")

    def __init__(
        self,
        op: str,
        inputs: tuple[Node, ...],
        shape: Shape,
        dtype: DType,
        attrs: Any = None,
        origin: Origin = NOWHERE,
    ) -> None:
        self.origin = origin
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        self.attrs = attrs
        self.size = math.prod(shape)
        self.serial = next(_serials)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


class Check(NamedTuple):
    """A condition on data. If the scalar `failed` is true, raise `error(witness)`."""

    failed: Node
    witness: Node
    error: Callable[[int], Exception]


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    checks: tuple[Check, ...] = ()

    def nodes(self) -> list[Node]:
        """The nodes that the outputs and checks need, in the order in which they were made."""
        checked = (node for check in self.checks for node in (check.failed, check.witness))
        return ancestors([*self.outputs, *checked])

    def __str__(self) -> str:
        names = {node: f"in{index}" for index, node in enumerate(self.inputs)}
        lines = [f"{name}: {node.dtype}{list(node.shape)}" for node, name in names.items()]
        for node in self.nodes():
            if node not in names:
                name = names[node] = f"v{len(names) - len(self.inputs)}"
                words = [names[operand] for operand in node.inputs]
                words += [] if node.attrs is None else [_spelled(node.attrs)]
                call = f"{node.op}({', '.join(words)})"
                lines.append(f"{name}: {node.dtype}{list(node.shape)} = {call}")
        lines += [f"check {names[check.failed]}" for check in self.checks]
        lines.append(f"return {', '.join(names[node] for node in self.outputs)}")
        return "\n".join(lines)


def _spelled(attrs: Any) -> str:
    if not isinstance(attrs, tuple) or type(attrs).__str__ is not tuple.__str__:
        return str(attrs)
    if names := getattr(attrs, "_fields", None):
        defaults = getattr(attrs, "_field_defaults", {})
        pairs = (pair for pair in zip(names, attrs, strict=True) if pair not in defaults.items())
        return ", ".join(f"{name}={_spelled(value)}" for name, value in pairs)
    return f"({', '.join(map(_spelled, attrs))})"


@contextlib.contextmanager
def collecting_later() -> Iterator[None]:
    """While a large graph is built, the garbage collector would walk all of it again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they depend on, operands first."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for operand in pending.pop().inputs:
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return sorted(seen, key=lambda node: node.serial)
