"""Aligned memory, and the pool from which results come.

Fresh memory costs a page fault for every 4 KiB, which would be much of a small step. So the pool
keeps a reference to the arrays that it hands out, and hands one out again once that is the only
reference left.
"""

from __future__ import annotations

import ctypes
import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from singe.compiler.cpu.abi import ALIGNMENT
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Shape

_GENERATIONS = 3  # a step's arguments, its results, and one more that somebody is saving


def allocate(shape: Shape, dtype: np.dtype[np.generic]) -> tuple[Array, int]:
    """An uninitialised array and its address."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % ALIGNMENT
    # Through ctypes, so that a view of the array refers to it and not to `raw`.
    memory: Any = (ctypes.c_char * size).from_buffer(raw.data, offset)
    return np.ndarray(shape, dtype, memory), raw.ctypes.data + offset


def address_of(array: Array) -> int:
    """As `array.ctypes.data`, several times faster. In NumPy's C interface, the first field."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def reference_counts(arrays: Sequence[object]) -> list[int]:
    return list(map(sys.getrefcount, arrays))


ONE_LIST = reference_counts([object()])[0]
"""What `reference_counts` gives for something that only its list holds."""

addresses: dict[int, int] = {}
"""By `id`, the address of every array that a free list holds."""
generation = 0
"""Changes whenever an `id` in `addresses` may come to mean another array."""


class FreeList:
    """The pooled arrays of one shape and type. It lives while a program that uses it does."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self._shape = shape
        self._dtype = dtype.numpy
        self._arrays: list[Array] = []
        self._capacity = 0
        weakref.finalize(self, _forget, self._arrays).atexit = False

    def reserve(self, count: int) -> None:
        self._capacity = max(self._capacity, _GENERATIONS * count)

    def take(self, count: int) -> list[Array]:
        arrays = self._arrays
        counts = reference_counts(arrays)
        if count == 1 and ONE_LIST in counts:
            return [arrays[counts.index(ONE_LIST)]]
        taken = [arrays[n] for n, refs in enumerate(counts) if refs == ONE_LIST]
        if len(taken) >= count:
            return taken[:count]
        while len(taken) < count:
            array, address = allocate(self._shape, self._dtype)
            addresses[id(array)] = address
            arrays.append(array)
            taken.append(array)
        if len(arrays) > self._capacity:  # the oldest now belong to whoever keeps them
            wanted = set(map(id, taken))
            dropped = [array for array in arrays if id(array) not in wanted][
                : len(arrays) - self._capacity
            ]
            _forget(dropped)
            arrays[:] = [array for array in arrays if id(array) in addresses]
        return taken


_free_lists: weakref.WeakValueDictionary[tuple[Shape, DType], FreeList] = (
    weakref.WeakValueDictionary()
)


def free_list(shape: Shape, dtype: DType) -> FreeList:
    return _free_lists.setdefault((shape, dtype), FreeList(shape, dtype))


def _forget(arrays: Sequence[Array]) -> None:
    global generation
    generation += 1
    for array in arrays:
        del addresses[id(array)]
