"""Maps code objects to external functions, since a frame exposes only its code."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from singe.transforms.jit.guards.kinds import INSTALLED, CodeKind, is_ours, kind_of_code
from singe.transforms.jit.guards.operands import attempt


class _Scope(threading.local):
    skips_installed = False


_scope = _Scope()


@contextlib.contextmanager
def skipping_installed_code() -> Iterator[None]:
    """For an imported model, whose calls set state inside PyTorch that must not be guarded."""
    outer, _scope.skips_installed = _scope.skips_installed, True
    try:
        yield
    finally:
        _scope.skips_installed = outer


class FunctionTable:
    """The tables are keyed by `id(code)`, since different functions may have equal code."""

    def __init__(self) -> None:
        self.code_kinds: dict[int, CodeKind] = {}
        self.by_code = collections.defaultdict[int, list[FunctionType]](list)
        self.closures = collections.defaultdict[int, list[dict[str, CellType]]](list)
        """The external cells that each code object may use. Inner functions share them."""
        self._kept: list[CodeType] = []

    def code_kind(self, code: CodeType, namespace: dict[str, Any]) -> CodeKind:
        if id(code) not in self.code_kinds:
            self.code_kinds[id(code)] = kind_of_code(code, namespace)
            self._kept.append(code)
        kind = self.code_kinds[id(code)]
        if kind is CodeKind.USER and _scope.skips_installed:
            return CodeKind.OPAQUE if code.co_filename.startswith(INSTALLED) else kind
        return kind

    def is_opaque(self, value: object) -> bool:
        """Whether it is a function whose code is not followed."""
        return (
            type(value) is FunctionType
            and self.code_kind(value.__code__, value.__globals__) is CodeKind.OPAQUE
        )

    def add(self, function: FunctionType) -> list[tuple[Any, str]]:
        """Register a function. Returns the external objects that it holds, with their names."""
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if self.is_opaque(function):
            # A decorator from singe or NumPy may wrap a user's function.
            held = [attempt(cell, getattr, "cell_contents") for cell in cells.values()]
            return [(x, x.__name__) for x in held if type(x) is FunctionType]
        self.by_code[id(code)].append(function)
        for inner in nested_code(code) if cells else ():
            self.closures[id(inner)].append(cells)
        return [(cell, name) for name, cell in cells.items()]

    def follow(self, function: Any) -> None:
        """Follow a function of singe's own, which would otherwise be opaque."""
        if self.is_opaque(function):
            self._kept.append(function.__code__)
            self.code_kinds.update(
                dict.fromkeys(map(id, nested_code(function.__code__)), CodeKind.LIBRARY)
            )

    def follow_methods(self, cls: type) -> None:
        """Follow the methods of one of singe's few mutable classes, such as a metric."""
        for base in filter(is_ours, cls.__mro__):
            for member in vars(base).values():
                function = member.fget if isinstance(member, property) else member
                while type(function) is FunctionType:
                    self.follow(function)
                    function = getattr(function, "__wrapped__", None)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_code(constant)
