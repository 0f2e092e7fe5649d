"""Copying modules together with the lambdas and hooks that close over their parts.

`copy.deepcopy` shares functions, so a copy's lambda would go on reading the original module.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from singe.core import tree


def functions_in(module: Any) -> list[types.FunctionType]:
    """Those with a closure or defaults, among a module's own attributes and hooks."""
    found: dict[int, types.FunctionType] = {}
    pending = [x for name, x in vars(module).items() if name != "_modules"]
    while pending:
        value = pending.pop()
        if isinstance(value, functools.partial):
            pending += [value.func, value.args, value.keywords]
        elif type(value) is types.FunctionType:
            if id(value) not in found and (held := _held_by(value)):
                found[id(value)] = value
                pending += (x for x in held if type(x) is types.FunctionType)
        elif type(value) is not type and (parts := tree.split(value)):
            pending += parts[1]
    return list(found.values())


def _held_by(function: types.FunctionType) -> list[Any]:
    held = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that isn't bound yet
            held.append(cell.cell_contents)
    return held


@contextlib.contextmanager
def rebound(
    functions: list[types.FunctionType], modules: Iterable[Any], memo: dict[int, Any]
) -> Iterator[None]:
    """Around copying these modules with `memo`. Variables that hold anything else stay shared."""
    owned = _parts_of(modules) if functions else set()
    moved: dict[int, types.FunctionType] = {}
    for _ in functions:  # one may close over another
        new = [f for f in functions if not owned.isdisjoint(map(id, _held_by(f)))]
        if len(new) == len(moved):
            break
        moved = {id(function): function for function in new}
        owned.update(moved)
    cells: list[tuple[types.CellType, Any]] = []

    def own_cell(cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError):
            if id(cell.cell_contents) in owned:
                cells.append((types.CellType(), cell.cell_contents))
                return cells[-1][0]
        return cell

    for key, old in moved.items():
        closure = tuple(map(own_cell, old.__closure__ or ()))
        memo[key] = types.FunctionType(old.__code__, old.__globals__, closure=closure)
        functools.update_wrapper(memo[key], old).__kwdefaults__ = old.__kwdefaults__  # type: ignore[attr-defined]
    yield
    for cell, value in cells:
        cell.cell_contents = memo.get(id(value), value)
    for key, old in moved.items():
        memo[key].__defaults__ = tuple(memo.get(id(x), x) for x in old.__defaults__ or ())


def _parts_of(modules: Iterable[Any]) -> set[int]:
    parts = []
    for module in modules:
        parts += [module, *module._parameters.values(), *module._buffers.values()]
        parts += (
            x for x in vars(module).values() if isinstance(x, list | dict | set | torch.Tensor)
        )
    return {id(part) for part in parts if part is not None}


def deep_copy(module: Any, memo: dict[int, Any]) -> Any:
    functions = [function for part in module.modules() for function in functions_in(part)]
    with rebound(functions, module.modules(), memo):
        return copy.deepcopy(module, memo)
