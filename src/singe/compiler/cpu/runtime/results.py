"""Finding the memory for a program's results: that of donated inputs, or else the pool's."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from singe.compiler.cpu.runtime import buffers
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Shape

_UNSHARED = buffers.ONE_LIST + 2  # a list of ours, the list of inputs, and its free list


class _Assignment(NamedTuple):
    donors: list[int]
    needs: list[tuple[buffers.FreeList, int]]
    """How many more arrays to take from each free list."""
    order: list[int]
    """Where each output is among the donors and what was taken."""
    moving: list[int]
    """The slots whose address may change: all but donated inputs and their aliases."""


class Results:
    """Picks each result's memory. The choice is cached, since a training loop repeats its call."""

    def __init__(
        self, inputs: int, outputs: Sequence[tuple[Shape, DType]], output_aliases: Mapping[int, int]
    ) -> None:
        """`output_aliases` has, by input, the output that may overwrite it."""
        self.output_aliases = output_aliases
        self._free_lists = [buffers.free_list(*output) for output in outputs]
        for free_list, count in collections.Counter(self._free_lists).items():
            free_list.reserve(count)
        self._slots = range(inputs + len(outputs))
        self._donated: Sequence[int] = ()
        self._reusable: list[int] = []
        self._assignment = self._assignment_for([])
        self._overwritten: tuple[int, list[int]] | None = None

    def take(
        self, inputs: list[Array], donated: Sequence[int]
    ) -> tuple[list[Array], Sequence[int]]:
        """The outputs, and those slots that may not hold what they did at the last call."""
        if donated is not self._donated and donated != self._donated:
            self._donated, self._reusable = donated, sorted(self.output_aliases.keys() & donated)
        donors, assignment = self._reusable, self._assignment
        found = list(map(inputs.__getitem__, donors))
        counts = buffers.reference_counts(found)
        overwritten = buffers.generation, list(map(id, found))
        changed: Sequence[int] = assignment.moving
        is_usual = overwritten == self._overwritten and donors == assignment.donors
        if not is_usual or counts.count(_UNSHARED) < len(donors):
            donors = [
                number
                for number, count, key in zip(donors, counts, overwritten[1], strict=True)
                if count == _UNSHARED and key in buffers.addresses
            ]
            found, changed = [inputs[number] for number in donors], self._slots
            if donors != assignment.donors:
                assignment = self._assignment = self._assignment_for(donors)
            self._overwritten = overwritten
        for free_list, count in assignment.needs:
            found += free_list.take(count)
        return list(map(found.__getitem__, assignment.order)), changed

    def forget(self) -> None:
        """Drop the cached choice, after a call that failed before it had filled in every slot."""
        self._overwritten = None

    def _assignment_for(self, donors: list[int]) -> _Assignment:
        numbers = [self.output_aliases[donor] for donor in donors]
        first_output = len(self._slots) - len(self._free_lists)
        moving = set(self._slots).difference(donors, (first_output + n for n in numbers))
        missing = collections.defaultdict(list)
        for number in sorted(set(range(len(self._free_lists))).difference(numbers)):
            missing[self._free_lists[number]].append(number)
        numbers += (number for same in missing.values() for number in same)
        order = sorted(range(len(numbers)), key=numbers.__getitem__)
        needs = [(free_list, len(same)) for free_list, same in missing.items()]
        return _Assignment(donors, needs, order, sorted(moving))
