"""Finding the memory for a program's results: that of donated inputs, or else the pool's."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from singe.compiler.cpu.abi import Claim
from singe.compiler.cpu.runtime import buffers, derived, thread_pool
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Shape

_MISSING, _WATCHED = Claim.MISSING.value, Claim.WATCHED.value


class Results:
    def __init__(
        self, outputs: Sequence[tuple[Shape, DType]], output_aliases: Mapping[int, int]
    ) -> None:
        """`output_aliases` has, by input, the output that may overwrite it."""
        self.output_aliases = output_aliases
        self._free_lists = [buffers.free_list(*output) for output in outputs]
        self._alike = collections.defaultdict[buffers.FreeList, list[int]](list)
        for number, free_list in enumerate(self._free_lists):
            self._alike[free_list].append(number)
        for free_list, numbers in self._alike.items():
            free_list.reserve(len(numbers))
        self._arrays = [free_list.arrays for free_list in self._alike]
        self._unfilled: list[Any] = [None] * len(outputs)
        self._last = self._needs(())

    def take(self, inputs: list[Array], donated: Sequence[int]) -> list[Array]:
        last, needs = self._last
        if donated is not last and donated != last:
            _, needs = self._last = self._needs(donated)
        outputs = self._unfilled[:]
        left = thread_pool.current.claim(needs, self._arrays, inputs, outputs)
        if left & _MISSING:
            pairs = zip(outputs, self._free_lists, strict=True)
            outputs = [free_list.new() if y is None else y for y, free_list in pairs]
        if left & _WATCHED:
            for array in filter(weakref.getweakrefcount, outputs):
                derived.expire(array)
        return outputs

    def _needs(self, donated: Sequence[int]) -> tuple[Sequence[int], Array]:
        """As the entry's `claim` reads them."""
        donors = {self.output_aliases[n]: n for n in self.output_aliases.keys() & donated}
        words = []
        for numbers in self._alike.values():
            words += [len(numbers), *(word for n in numbers for word in (n, donors.get(n, -1)))]
        return donated, np.array(words, np.int64)
