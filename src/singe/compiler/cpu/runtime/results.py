"""Finding the memory for a program's results: that of donated inputs, or else the pool's."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from singe.compiler.cpu.runtime import buffers
from singe.core.backend import Array
from singe.graph.node import Graph

_UNSHARED = buffers.ONE_LIST + 2  # a list of ours, the list of inputs, and its shelf


class _Recipe(NamedTuple):
    donors: list[int]
    needs: list[tuple[buffers.FreeList, int]]
    """What else to take from each shelf."""
    order: list[int]
    """Where each output is among the donors and what was taken."""
    moving: list[int]
    """The slots of all but the donors and their heirs."""


class Results:
    """A training loop asks the same every time, so what is worked out for one call is kept."""

    def __init__(self, graph: Graph, output_aliases: Mapping[int, int]) -> None:
        """`output_aliases` has, by input, the output that may overwrite it."""
        self.output_aliases = output_aliases
        self._free_lists = [buffers.free_list(node.shape, node.dtype) for node in graph.outputs]
        for free_list, count in collections.Counter(self._free_lists).items():
            free_list.reserve(count)
        self._slots = range(len(graph.arguments) + len(graph.outputs))
        self._donated: Sequence[int] = ()
        self._willing: list[int] = []
        self._recipe = self._recipe_for([])
        self._overwritten: tuple[int, list[int]] | None = None

    def take(
        self, inputs: list[Array], donated: Sequence[int]
    ) -> tuple[list[Array], Sequence[int]]:
        """The outputs, and those slots that may not hold what they did at the last call."""
        if donated is not self._donated and donated != self._donated:
            self._donated, self._willing = donated, sorted(self.output_aliases.keys() & donated)
        donors, recipe = self._willing, self._recipe
        found = list(map(inputs.__getitem__, donors))
        counts = buffers.reference_counts(found)
        overwritten = buffers.generation, list(map(id, found))
        changed: Sequence[int] = recipe.moving
        is_usual = overwritten == self._overwritten and donors == recipe.donors
        if not is_usual or counts.count(_UNSHARED) < len(donors):
            donors = [
                number
                for number, count, key in zip(donors, counts, overwritten[1], strict=True)
                if count == _UNSHARED and key in buffers.addresses
            ]
            found, changed = [inputs[number] for number in donors], self._slots
            if donors != recipe.donors:
                recipe = self._recipe = self._recipe_for(donors)
            self._overwritten = overwritten
        for free_list, count in recipe.needs:
            found += free_list.take(count)
        return list(map(found.__getitem__, recipe.order)), changed

    def forget(self) -> None:
        """The last call's slots were not all filled in."""
        self._overwritten = None

    def _recipe_for(self, donors: list[int]) -> _Recipe:
        numbers = [self.output_aliases[donor] for donor in donors]
        first_output = len(self._slots) - len(self._free_lists)
        moving = set(self._slots).difference(donors, (first_output + n for n in numbers))
        missing = collections.defaultdict(list)
        for number in sorted(set(range(len(self._free_lists))).difference(numbers)):
            missing[self._free_lists[number]].append(number)
        numbers += (number for same in missing.values() for number in same)
        order = sorted(range(len(numbers)), key=numbers.__getitem__)
        needs = [(free_list, len(same)) for free_list, same in missing.items()]
        return _Recipe(donors, needs, order, sorted(moving))
