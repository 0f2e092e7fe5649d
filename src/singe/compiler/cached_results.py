"""What a program computes from weights alone, kept from call to call while they stay the same."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from singe.compiler import program_image
from singe.compiler.cpu.runtime import buffers, derived
from singe.core.backend import Array

_PATIENCE = 2
"""After this many calls in a row with new weights, keeping their copies counts as a waste."""
_CALLS_BETWEEN_LOOKS = 8


class _Part(NamedTuple):
    sources: list[int]
    sizes: list[int]
    table: program_image.Table
    results: derived.Derived


class CachedResults:
    """The results of a program's run-once part. Programs share those of equal parts."""

    def __init__(self, linked: program_image.Linked) -> None:
        image, libraries = linked
        self._parts = [
            _Part(sources, sizes, program_image.Table(own, libraries), derived.shared(repr(own)))
            for sources, sizes, own in image.once
        ]
        self._sources = sorted({place for part in self._parts for place in part.sources})
        self._bytes = sum(size for part in self._parts for size in part.sizes)
        self._of_all = derived.Derived()
        self._seen = derived.Derived()
        self._wasted = 0

    def of(self, inputs: list[Array]) -> list[Array] | None:
        """None while the weights change at every call."""
        sources = [inputs[place] for place in self._sources]
        found: list[Array] | None = self._of_all.get(sources)
        if found is not None:
            self._wasted = 0
            return found
        if self._wasted >= _PATIENCE and not self._seen.get(sources):
            if (self._wasted - _PATIENCE) % _CALLS_BETWEEN_LOOKS == 0:
                self._seen.put(sources, True)
            self._wasted += 1
            return None
        found, computed = [], 0
        for part in self._parts:
            own = [inputs[place] for place in part.sources]
            if (results := part.results.get(own)) is None:
                results = [buffers.allocate((size,), np.dtype(np.uint8)) for size in part.sizes]
                part.table.run_whole(list(map(dense, own)), results)
                part.results.put(own, results)
                computed += sum(part.sizes)
            found += results
        self._of_all.put(sources, found)
        self._wasted = self._wasted + 1 if 2 * computed > self._bytes else 0
        return found


class DenseInputs:
    """Makes the inputs that kernels read row-major. The copy of a weight is kept."""

    def __init__(self, used: Collection[int], weights: Sequence[int]) -> None:
        self._used, self._weights = set(used), set(weights)
        self._copies = derived.shared("dense")

    def of(self, inputs: list[Array]) -> list[Array]:
        return list(itertools.starmap(self._one, enumerate(inputs)))

    def _one(self, place: int, values: Array) -> Array:
        if place not in self._used or _is_dense(values):
            return np.asarray(values)
        if place not in self._weights:
            return dense(values)
        copy: Array | None = self._copies.get([values])
        if copy is None:
            self._copies.put([values], copy := dense(values))
        return copy


def dense(values: Array) -> Array:
    return np.asarray(values) if _is_dense(values) else np.array(values, order="C")


def _is_dense(values: Array) -> bool:
    flags = values.flags
    return flags.c_contiguous and flags.aligned
