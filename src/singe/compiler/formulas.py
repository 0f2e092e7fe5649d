"""Symbolic sizes as a short Python script, which gives all their values at a point quickly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from singe.graph.sizes import Extreme, Polynomial, Quotient, Size, substituted, variable


class Script:
    """The variables' names must be singe's own, since they become code."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Polynomial | str, str] = {}

    def name(self, size: Size) -> Any:
        """An int as it is, or else the name that has its value once the script has run."""
        if not isinstance(size, Polynomial):
            return size
        if size not in self._names:
            self._define(size, repr(substituted(size, self._atom)))
        return self._names[size]

    def place(self, sizes: Sequence[Size], lifetimes: Sequence[Sequence[int]]) -> None:
        """Define the variables of a symbolic `ArenaPlan`."""
        names = ", ".join(map(str, map(self.name, sizes)))
        self.lines.append(f"offsets, arena = place([{names}], {tuple(map(tuple, lifetimes))})")

    def _atom(self, atom: str) -> Any:
        if atom not in self._names:
            if isinstance(atom, Quotient):
                self._define(atom, f"{self.name(atom.dividend)} // {self.name(atom.divisor)}")
            elif isinstance(atom, Extreme):
                a, b = map(self.name, atom.sizes)
                self._define(atom, f"{atom.pick.__name__}({a}, {b})")
        return variable(self._names.get(atom, atom))

    def _define(self, key: Polynomial | str, expression: str) -> None:
        self._names[key] = name = f"x{len(self._names)}"
        self.lines.append(f"{name} = {expression}")
