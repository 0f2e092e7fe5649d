"""Several modules of one structure as a single one, for `vmap` and `scan`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.module import Module
from singe.module.tensors import Identified
from singe.tensor.base import Tensor
from singe.tensor.ops import stacking
from singe.transforms.bodies import items
from singe.transforms.bodies.leaves import Leaves, Mismatch, rebuilt

M = TypeVar("M", bound=Module)


def stack_modules(modules: Iterable[M]) -> M:
    """One module whose tensors are those of all the modules, along a new first axis.

    `vmap` over it runs an ensemble, and `scan` over it a deep stack that compiles once. It trains
    and saves like any other module. Its parameters are new ones, with ids of their own.
    """
    if not isinstance(modules, Iterable):
        raise ArgumentTypeError(f"stack_modules: expected modules, got {type(modules).__name__}.")
    parts = [Leaves(_module("stack_modules", module), "") for module in modules]
    if not parts:
        raise ArgumentError("stack_modules: there are no modules.")
    first, rows = parts[0], []
    for number, part in enumerate(parts):
        mismatch = Mismatch(
            "stack_modules", "in module 0", f"in module {number}", "They must be built alike."
        )
        rows.append([part.tensors[place] for place in first.places_in(part, mismatch)])
        for place, (x, y) in enumerate(zip(first.tensors, rows[-1], strict=True)):
            mismatch.require_alike(first.label(place), x, y)
            if isinstance(x, Identified) and x._metadata()[1] != y._metadata()[1]:
                settings = (f"is {z._metadata()[1]}" for z in (x, y))
                raise ArgumentError(mismatch.text(first.label(place), *settings))
    stacks = map(stacking.stack, zip(*rows, strict=True))
    stack: M = first.rebuild(list(map(_new_like, first.tensors, stacks)))
    return stack


def unstack_modules(stack: M) -> list[M]:
    """The modules that `stack_modules` joined, with its present values and ids of their own."""
    leaves = Leaves(_module("unstack_modules", stack), "")
    if not leaves.tensors:
        raise ArgumentError("unstack_modules: the module holds no tensor, and so has no length.")
    items.common_size("unstack_modules", leaves, dict.fromkeys(range(len(leaves.tensors)), 0))
    rows = zip(*map(stacking.unstack, leaves.tensors), strict=True)
    return [leaves.rebuild(list(map(_new_like, leaves.tensors, row))) for row in rows]


def _module(name: str, value: M) -> M:
    if not isinstance(value, Module):
        raise ArgumentTypeError(f"{name}: expected a module, got {type(value).__name__}.")
    return value


def _new_like(old: Tensor, values: Tensor) -> Tensor:
    new = rebuilt(old, values)
    return new._renamed() if isinstance(new, Identified) and not new._holds_history else new
