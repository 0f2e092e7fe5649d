"""Lets a function that is called after a trace read its variables as it would have during it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

_UNBOUND = object()


class Variable(NamedTuple):
    name: str
    cell: CellType
    value: Any


def variables_of(function: Any) -> dict[int, Variable]:
    """By their cells' `id`s, those in its closure, and in those of the functions among them."""
    found: dict[int, Variable] = {}
    pending = [function]
    for f in pending:
        if type(f) is functools.partial:
            pending.append(f.func)
        elif type(f) is FunctionType:
            for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
                if id(cell) not in found and (value := _value(cell)) is not _UNBOUND:
                    found[id(cell)] = Variable(name, cell, value)
                    pending.append(value)
    return found


def rebound(variables: dict[int, Variable]) -> dict[int, Any]:
    """The earlier values of those that have been assigned since."""
    return {key: v.value for key, v in variables.items() if _value(v.cell) is not v.value}


def with_values(function: Callable[..., Any], values: dict[int, Any]) -> Callable[..., Any]:
    """A copy with these values for some of its variables, which still shares the others."""
    copy: Callable[..., Any] = _copied(function, values, {})
    return copy


def _copied(f: Any, values: dict[int, Any], cells: dict[int, CellType]) -> Any:
    if not _reads_any(f, values):
        return f
    if type(f) is functools.partial:
        return functools.partial(_copied(f.func, values, cells), *f.args, **f.keywords)
    for cell in f.__closure__:
        key, value = id(cell), values.get(id(cell), _value(cell))
        if key not in cells and (key in values or _reads_any(value, values)):
            cells[key] = CellType()  # before its contents, which may refer to themselves
            cells[key].cell_contents = _copied(value, values, cells)
    closure = tuple(cells.get(id(cell), cell) for cell in f.__closure__)
    copy = FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, closure)
    copy.__kwdefaults__, copy.__dict__ = f.__kwdefaults__, f.__dict__
    return copy


def _reads_any(function: Any, values: dict[int, Any]) -> bool:
    return not values.keys().isdisjoint(variables_of(function))


def _value(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _UNBOUND
