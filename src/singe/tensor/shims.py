"""Stand-ins for `len`, `math.sqrt` and a few functions of libraries, which keep a free size free.

Python turns what `__len__` returns into a plain int, and native functions do the same with their
arguments, so only replacing the functions can help. A stand-in calls the original unless this
thread is tracing free axes and an argument has one, so other threads get the usual results.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from singe.core import dtypes, tree
from singe.core.errors import SingeError
from singe.graph import tracing
from singe.graph.free_sizes import SQRT, FreeSize, is_free, pinned, square_root
from singe.tensor.base import Tensor
from singe.tensor.free_arrays import FreeArray
from singe.tensor.ops import creation, manipulation

_len, _prod = len, np.prod
_SHIMS: list[tuple[Any, str, Any, Any]] = []
"""Each one's module, name, original and stand-in."""
_ORIGINALS: dict[int, Any] = {}
"""By the `id` of the stand-in."""
_lock = threading.Lock()
_users = 0


@contextlib.contextmanager
def keeping_sizes_free() -> Iterator[None]:
    """Put the stand-ins in place. What someone else has replaced is left alone."""
    global _users
    with _lock:
        _users += 1
        if (einops := sys.modules.get("einops.einops")) is not None:
            _shim_einops(einops)
        for module, name, real, shim in _SHIMS:
            if getattr(module, name) is real:
                setattr(module, name, shim)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            for module, name, real, shim in () if _users else _SHIMS:
                if getattr(module, name) is shim:
                    setattr(module, name, real)


def original(value: Any) -> Any:
    """The function for which this one stands in, or else the value itself."""
    return _ORIGINALS.get(id(value), value)


def _shim(module: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    def register(shim: Callable[..., Any]) -> None:
        real = getattr(module, name)
        _SHIMS.append((module, name, real, functools.wraps(real)(shim)))
        _ORIGINALS[id(shim)] = real

    return register


@_shim(builtins, "len")
def _length(value: Any, /) -> Any:
    kind = type(value)
    if kind is Tensor or kind is FreeArray:
        shape = value.shape
        if shape and type(shape[0]) is FreeSize:
            return shape[0]
    elif getattr(kind, "_stands_in_for_a_tensor", False) and value.shape:
        return value.shape[0]
    return _len(value)


@_shim(math, "sqrt")
def _sqrt(number: Any, /) -> Any:
    return square_root(number) if is_free(number) else SQRT(number)


@_shim(np, "prod")
def _product(a: Any, *args: Any, **options: Any) -> Any:
    if type(a) in (tuple, list) and FreeSize in map(type, a) and not args and not options:
        return math.prod(a)
    return _prod(a, *args, **options)


def _array_shim(name: str) -> Callable[[Callable[..., Tensor]], None]:
    """The decorated function makes the tensor. If it rejects the arguments, NumPy gets them."""
    real = getattr(np, name)

    def register(traced: Callable[..., Tensor]) -> None:
        @_shim(np, name)
        def shim(*args: Any, **options: Any) -> Any:
            if (trace := tracing.thread.trace) is None or trace.assumptions is None:
                return real(*args, **options)
            if not any(is_free(x) for _, x in tree.walk((args, options))):
                return real(*args, **options)
            # A copy, since the caller may change a list or an array before the result is computed.
            given = tree.map_leaves((args, options), lambda _, x: _copied(x))

            def compute() -> Any:
                plain = tree.map_leaves(given, lambda _, x: pinned(x))
                return real(*plain[0], **plain[1])

            try:
                return FreeArray(traced(*args, **options), compute)
            except (SingeError, TypeError):
                return compute()

    return register


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _dtype(dtype: Any) -> dtypes.DType:
    found = dtypes.from_numpy(np.dtype(dtype))
    if found.numpy != np.dtype(dtype):
        raise TypeError(f"singe has no {dtype}.")
    return found


@_array_shim("arange")
def _arange(*bounds: Any, dtype: Any = None) -> Tensor:
    is_whole = all(isinstance(bound, int) for bound in bounds)
    if not is_whole and dtype is not None:
        raise TypeError("NumPy would round the bounds first.")
    default = np.int64 if is_whole else np.float64
    return creation.arange(*bounds, dtype=_dtype(default if dtype is None else dtype))


@_array_shim("zeros")
def _zeros(shape: Any, dtype: Any = None) -> Tensor:
    return creation.zeros(shape, dtype=_dtype(dtype))


@_array_shim("ones")
def _ones(shape: Any, dtype: Any = None) -> Tensor:
    return creation.ones(shape, dtype=_dtype(dtype))


@_array_shim("full")
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    number = creation.as_number("full", fill_value)
    return creation.full(
        shape, number, dtype=_dtype(fill_value.__class__ if dtype is None else dtype)
    )


@_array_shim("tile")
def _tile(A: Any, reps: Any) -> Tensor:
    array = np.asarray(A)
    return manipulation.tile(creation.tensor(array, _dtype(array.dtype)), reps)


@functools.cache
def _shim_einops(einops: Any) -> None:
    """einops caches its plans by shape, and hashing a free size would pin it."""
    cached: Any = getattr(einops, "_reconstruct_from_shape", None)
    if not hasattr(cached, "__wrapped__"):
        return  # a version with other internals still works, at a program for each size

    @_shim(einops, "_reconstruct_from_shape")
    def plan(*args: Any) -> Any:
        has_free_size = any(is_free(x) for _, x in tree.walk(args))
        return (cached.__wrapped__ if has_free_size else cached)(*args)
