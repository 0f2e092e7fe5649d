"""Aligned memory, and the pool from which results come.

Fresh memory costs a page fault for every 4 KiB, which would be much of a small step. So the pool
keeps a reference to the arrays that it hands out, and hands one out again once that is the only
reference left.
"""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from singe.compiler.cpu.abi import ALIGNMENT
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Shape

T = TypeVar("T")

_GENERATIONS = 3  # a step's arguments, its results, and one more that somebody is saving


lock = threading.RLock()
"""Held while Python changes a pool."""


def locked(function: Callable[..., T], *args: Any) -> T:
    """Call it under `lock`. In Python 3.14, Ctrl-C at the start of a `with` leaves a lock held."""
    try:
        lock.acquire()
        return function(*args)
    finally:
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:  # it was interrupted while it waited
            pass


def allocate(shape: Shape, dtype: np.dtype[np.generic]) -> Array:
    """An uninitialised array."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    # Through ctypes, so that a view of the array refers to it and not to `raw`.
    memory: Any = (ctypes.c_char * size).from_buffer(raw.data, -address_of(raw) % ALIGNMENT)
    return np.ndarray(shape, dtype, memory)


def address_of(array: Array) -> int:
    """As `array.ctypes.data`, several times faster. In NumPy's C interface, the first field."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class FreeList:
    """The pooled arrays of one shape and type. It lives while a program that uses it does."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.arrays: list[Array] = []
        self._shape = shape
        self._dtype = dtype.numpy
        self._capacity = 0

    def reserve(self, count: int) -> None:
        self._capacity = max(self._capacity, _GENERATIONS * count)

    def new(self) -> Array:
        """For when all are in use. The oldest may then be left to whoever keeps it."""
        array = allocate(self._shape, self._dtype)
        locked(self._add, array)
        return array

    def _add(self, array: Array) -> None:
        self.arrays.append(array)
        del self.arrays[: -self._capacity]


_free_lists: weakref.WeakValueDictionary[tuple[Shape, DType], FreeList] = (
    weakref.WeakValueDictionary()
)


def free_list(shape: Shape, dtype: DType) -> FreeList:
    return _free_lists.setdefault((shape, dtype), FreeList(shape, dtype))
