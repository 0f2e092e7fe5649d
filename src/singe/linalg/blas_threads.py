"""Keeps NumPy's OpenBLAS to one thread while singe calls LAPACK.

Its factors differ in their last bits from one thread count to another, and its idle threads spin
for milliseconds on the cores that singe's workers need next.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.linalg import _umath_linalg

_NAMES = (
    "scipy_openblas_{}_num_threads64_",
    "scipy_openblas_{}_num_threads",
    "openblas_{}_num_threads",
)
"""In NumPy's wheels for 64 and 32 bits, and in other builds."""


class _Limit:
    """The setting is the whole process's, so the last caller to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._callers = 0
        self._usual = 1

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        get_count, set_count = controls()
        with self._lock:
            if not self._callers:
                self._usual = get_count()
                set_count(1)
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    set_count(self._usual)


_limit = _Limit()


def one_thread() -> contextlib.AbstractContextManager[None]:
    return _limit.held()


@functools.cache
def controls() -> tuple[Callable[[], int], Callable[[int], object]]:
    """The functions that get and set the thread count. Another BLAS is left as it is."""
    # Windows finds a function only in its own library, and not in one that depends on that.
    bundled = Path(np.__file__).parents[1].glob("numpy.libs/*openblas*.dll")
    libraries = (ctypes.PyDLL(str(path)) for path in (_umath_linalg.__file__, *bundled))
    for library, name in itertools.product(libraries, _NAMES):
        if hasattr(library, name.format("get")):
            return library[name.format("get")], library[name.format("set")]
    return lambda: 1, lambda _: None


def _start_afresh() -> None:
    """A forked child has none of the other callers, one of which may hold the lock."""
    global _limit
    _limit = _Limit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
