"""The closure variables and globals that a function names, which pick its program too."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import CellType, CodeType
from typing import Any, NamedTuple

from singe.core import dtypes, tree
from singe.core.errors import DonatedError
from singe.core.ids import ParamId
from singe.tensor.base import Tensor
from singe.tensor.jit.packing import Packable
from singe.tensor.jit.static import Static

_UNBOUND = object()


class Snapshot(NamedTuple):
    key: Static
    ids: list[ParamId]
    """Those of the models among the values, which the arguments may or may not share."""


class Surroundings:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._cells: list[CellType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._bound: list[Any] = []
        cell_names: list[str] = []
        for layer in _layers(function):
            if inspect.isfunction(layer):
                reads = list(_reads(layer.__code__))
                cells = zip(layer.__code__.co_freevars, layer.__closure__ or (), strict=True)
                read_cells = {name: cell for name, cell in cells if ("LOAD_DEREF", name) in reads}
                self._cells += read_cells.values()
                cell_names += read_cells
                names = dict.fromkeys(name for kind, name in reads if kind == "LOAD_GLOBAL")
                self._globals += [(layer.__globals__, name) for name in names]
            else:
                self._bound.append(layer)
        self.names = cell_names + [name for _, name in self._globals] + ["default dtype"]
        self._last: Snapshot | None = None

    def snapshot(self) -> Snapshot:
        values = list(map(_contents, self._cells))
        for scope, name in self._globals:
            values.append(scope.get(name, _UNBOUND))
        values.append(dtypes.default_float())
        last = self._last
        if last is None or not all(map(operator.is_, values, last.key.value)):
            ids = [key for value in values + self._bound for key in _ids(value)]
            last = self._last = Snapshot(Static(tuple(values)), ids)
        return last


def _layers(function: Any) -> Iterator[Any]:
    """The Python functions behind a callable, and the objects bound to them."""
    if isinstance(function, functools.partial):
        yield from (*function.args, *function.keywords.values())
        yield from _layers(function.func)
    elif inspect.ismethod(function):
        yield function.__self__
        yield from _layers(function.__func__)
    elif inspect.isfunction(function):
        yield function
        if hasattr(function, "__wrapped__"):
            yield from _layers(function.__wrapped__)
    else:
        yield function
        for name in ("__call__", "forward"):
            if inspect.isfunction(method := getattr(type(function), name, None)):
                yield method


def _reads(code: CodeType) -> Iterator[tuple[str, str]]:
    """How the code loads each outer variable. `calls += 1` affects no result, and doesn't count."""
    steps = list(dis.get_instructions(code))
    for number, step in enumerate(steps):
        kind = "LOAD_DEREF" if step.opname.endswith("DEREF") else step.opname
        if step.opname.startswith("LOAD") and kind in ("LOAD_GLOBAL", "LOAD_DEREF"):
            following = [(s.opname, s.argval) for s in steps[number + 1 : number + 4]]
            is_counter = (
                len(following) == 3
                and following[0][0] in ("LOAD_CONST", "LOAD_SMALL_INT")
                and following[1][0] == "BINARY_OP"
                and following[2] == (kind.replace("LOAD", "STORE"), step.argval)
            )
            if not is_counter:
                yield kind, step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _reads(constant)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _ids(value: Any) -> list[ParamId]:
    if isinstance(value, Tensor):
        key = value._role()[0]
        return [] if key is None else [key]
    if isinstance(value, Packable):
        try:
            return list(value._pack().ids)
        except DonatedError:
            return []  # an error only if the function goes on to use it
    if isinstance(value, tree.Branch):
        return [leaf for _, leaf in tree.walk(value) if isinstance(leaf, ParamId)]
    return []
