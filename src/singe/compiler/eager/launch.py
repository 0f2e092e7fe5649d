"""A kernel with its sizes and strides, ready to run on the machine's threads."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.compiler.cpu.runtime import linking, thread_pool
from singe.compiler.cpu.runtime.workspace import Workspace
from singe.compiler.cpu.target import Target
from singe.compiler.eager import layout, pool
from singe.core.backend import Array

Plan = Callable[..., Array | None]
"""Computes one op from arrays of the layouts that it was made for. Its caller holds the lock.

It returns None to leave these particular values to NumPy.
"""


class Kernel(NamedTuple):
    """`generate(target, *variant)` gives its code. A variant never holds a size or a stride."""

    generate: Callable[..., Any]
    target: Target
    variant: tuple[Hashable, ...] = ()


class Launch:
    def __init__(
        self,
        kernel: Kernel,
        spans: Sequence[layout.Span],
        settings: Sequence[int] = (),
        scratch: int = 0,
    ) -> None:
        tasks = math.prod(span.blocks for span in spans)
        self._words = np.array(layout.words(spans, settings), np.int64)
        code = _library(kernel).addresses["kernel"]
        self._row = np.array([code, tasks, self._words.ctypes.data], np.int64)
        self._row_address = self._row.ctypes.data
        self._pack = struct.Struct(f"{len(spans[0].axes[0].strides)}Q").pack
        self._scratch = Workspace(scratch)
        self._in_parallel = tasks > 1

    def __call__(self, *addresses: int) -> None:
        """The caller keeps the operands alive, and holds the machine's lock."""
        slots = self._pack(*addresses)
        thread_pool.current.run(self._row_address, 1, slots, self._scratch, self._in_parallel)


def allocate(result: layout.Layout) -> tuple[Array, int]:
    return pool.results.take(result.shape, result.dtype.numpy, result.strides)


def address(array: Array) -> int:
    return array.ctypes.data


@functools.cache
def _library(kernel: Kernel) -> linking.Library:
    generate, target, variant = kernel
    name = f"{generate.__module__} {variant}"
    return linking.library(name, target, lambda: generate(target, *variant))
