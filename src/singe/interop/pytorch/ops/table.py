"""The table of operators.

A name is that of an ATen operator, such as "sum", or of one overload, such as "sum.dim_IntList".
The pure form also serves the in-place and `out=` forms. What has no entry is decomposed.

An entry's function gets singe tensors and types, and plain or free numbers. Lists arrive as tuples,
and trailing arguments at their defaults are left out. Where the schema has a keyword `dtype`, it
is given the result's. PyTorch has checked the arguments, and each result is cast to its type there.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from singe.interop.pytorch import metadata

F = TypeVar("F", bound=Callable[..., Any])
Inference = Callable[[Any, Any, Any], metadata.Inferred]


class Role(enum.Enum):
    COMPUTE = "returns tensors or numbers"
    POINTWISE = "takes the result's type as a further first argument"
    VIEW = "returns a `View` of its first argument, or a list of them"


class Entry(NamedTuple):
    function: Callable[..., Any]
    role: Role
    infers: Inference | None
    """None where the meta device cannot say. The results are then taken as they are."""


ENTRIES: dict[str, Entry] = {}
REWRITES: dict[str, Callable[..., Any]] = {}


def op(
    *names: str, role: Role = Role.COMPUTE, infers: Inference | None = metadata.infer
) -> Callable[[F], F]:
    def register(function: F) -> F:
        _add(ENTRIES, names, Entry(function, role, infers))
        return function

    return register


def rewrite(*names: str) -> Callable[[F], F]:
    """For a function on proxies, in PyTorch's own ops. It goes first, and may be NotImplemented."""

    def register(function: F) -> F:
        _add(REWRITES, names, function)
        return function

    return register


def _add(table: dict[str, Any], names: tuple[str, ...], value: Any) -> None:
    for name in names:
        assert name not in table, name
        table[name] = value


@functools.cache
def entry_for(operator: Any) -> Entry | None:
    return _found(ENTRIES, operator)  # type: ignore[no-any-return]


@functools.cache
def rewrite_for(operator: Any) -> Callable[..., Any] | None:
    return _found(REWRITES, operator)  # type: ignore[no-any-return]


def _found(table: dict[str, Any], operator: Any) -> Any:
    name = operator._opname if operator.namespace == "aten" else str(operator.overloadpacket)
    is_out = any(argument.is_out for argument in operator._schema.arguments)
    return table.get(f"{name}.{operator._overloadname}", None if is_out else table.get(name))


aten = torch.ops.aten
