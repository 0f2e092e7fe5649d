"""Restating a graph's free sizes so that the passes can prove the most about them."""

from __future__ import annotations

from typing import NamedTuple

from singe.graph.control_flow import all_nodes
from singe.graph.node import Graph
from singe.graph.rewrite import resized
from singe.graph.sizes import (
    Point,
    Polynomial,
    Size,
    is_static,
    substituted,
    value_at,
    variable,
    variables_of,
)

_MOST_TRIED = 4096


class Variables(NamedTuple):
    shifts: dict[str, int]
    """For each of the caller's variables, how far its least value lies above 1."""

    def values(self, point: Point) -> tuple[int, ...]:
        return tuple([point[name] - shift for name, shift in self.shifts.items()])

    @property
    def names(self) -> list[str]:
        return [f"n{number}" for number in range(len(self.shifts))]


def normalized(graph: Graph) -> tuple[Graph, Variables]:
    """The graph in new variables, each of which starts at 1. No axis of a node is below 1."""
    shifts: dict[str, int] = {}

    def note(size: Polynomial) -> Polynomial:
        shifts.update(dict.fromkeys(variables_of(size), 0))
        return size

    resized(graph, note)
    axes = {n for node in all_nodes(graph) for n in node.shape if not is_static(n)}
    for size in axes:
        name, *others = variables_of(size)
        if not others:
            possible = (n for n in range(1, _MOST_TRIED) if _is_possible(size, {name: n}))
            shifts[name] = max(shifts[name], next(possible, _MOST_TRIED) - 1)
    found = Variables(shifts)
    new = {old: variable(name) + shifts[old] for old, name in zip(shifts, found.names, strict=True)}
    return resized(graph, lambda size: substituted(size, new.get)), found


def _is_possible(size: Size, point: Point) -> bool:
    try:
        return bool(value_at(point, size) >= 1)
    except ZeroDivisionError:
        return False
