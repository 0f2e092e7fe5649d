"""`autocast`, under which products may round their operands to bfloat16."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from singe.core import dtypes
from singe.core.backend import Backend
from singe.core.callsite import warn
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ArgumentTypeError, DTypeError
from singe.core.ops import Rounding
from singe.graph import tracing
from singe.tensor.base import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_RUNS_LATER = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
_is_fast: dict[Backend, bool] = {}


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.outer: list[Rounding | None] = []


_blocks = _Blocks()


class autocast(contextlib.ContextDecorator):
    """Let matrix products and convolutions of float32 round their operands to bfloat16.

    They add up in float32, and every tensor keeps its type. Their gradients do the same, wherever
    `backward` is called. Where bfloat16 is not faster, float32 is used, with one warning.

    It is a `with` block or a decorator, and applies to this thread. Inside it,
    `autocast(singe.float32)` turns the rounding off again.
    """

    def __init__(self, dtype: DType | str) -> None:
        self._dtype = checked("autocast", dtype)

    def __call__(self, function: F) -> F:
        if any(test(function) for test in _RUNS_LATER):
            raise ArgumentTypeError(
                "autocast: a generator or a coroutine runs after its call has left the block. "
                "Put a `with` block around its products, between one yield or await and the next."
            )
        return super().__call__(function)

    def __enter__(self) -> None:
        chosen = rounding_for(self._dtype)
        _blocks.outer.append(tracing.thread.autocast)
        tracing.thread.autocast = chosen

    def __exit__(self, *_: object) -> None:
        tracing.thread.autocast = _blocks.outer.pop()


def checked(name: str, precision: object) -> DType:
    with contextlib.suppress(DTypeError):
        if (dtype := dtypes.as_dtype(precision)) in (dtypes.bfloat16, dtypes.float32):
            return dtype
    raise DTypeError(f"{name}: the precision must be bfloat16 or float32, got {precision!r}.")


def rounding_for(dtype: DType) -> Rounding | None:
    if dtype is dtypes.float32:
        return None
    choice = os.environ.get("SINGE_BFLOAT16", "").strip().lower()
    if choice not in ("", "always"):
        raise ArgumentError(f"SINGE_BFLOAT16 must be 'always' or unset, got {choice!r}.")
    return Rounding.ALWAYS if choice else Rounding.IF_FASTER


@contextlib.contextmanager
def using(rounding: Rounding | None) -> Iterator[None]:
    outer, tracing.thread.autocast = tracing.thread.autocast, rounding
    try:
        yield
    finally:
        tracing.thread.autocast = outer


def rounding_of(x: Tensor) -> Rounding | None:
    """What a product of `x` is to do now. A gradient rule gets the answer that its op got."""
    rounding, trace = tracing.thread.autocast, tracing.thread.trace
    if rounding is None or x._dtype is not dtypes.float32 or (trace and trace.is_export):
        return None
    backend = x._backend.target if isinstance(x._backend, tracing.Trace) else x._backend
    return rounding if rounding is Rounding.ALWAYS or _gains(backend) else None


def _gains(backend: Backend) -> bool:
    if backend not in _is_fast:
        _is_fast[backend] = getattr(backend, "is_fast_at_bfloat16", lambda: False)()
        if not _is_fast[backend]:
            warn(
                f"autocast: the {backend.device!r} device is no faster in bfloat16 on this "
                "machine, so float32 is used."
            )
    return _is_fast[backend]
