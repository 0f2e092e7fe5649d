"""Stand-ins for `int`, `float`, `range` and `print`, whose originals pin a free size.

`type(n) is int` would fail everywhere if the builtins were replaced. So these go only into the
globals of a module whose code has pinned a size, and a trace made with them is used only if it
agrees with the trace made without.
"""

from __future__ import annotations

import builtins
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from singe.graph import tracing
from singe.graph.free_sizes import FreeSize, is_free

Namespace = dict[str, Any]


def _like(real: type, convert: Callable[..., Any]) -> type:
    """A class that passes for `real`, but gives arguments with a free size to `convert`."""

    class StandIn(type):
        def __call__(cls, *args: Any, **options: Any) -> Any:
            return (convert if any(map(is_free, args)) else real)(*args, **options)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

    # NumPy takes any object with a `dtype` for that type.
    return StandIn(real.__name__, (), {"dtype": np.dtype(real)})


def _truncated(number: Any) -> Any:
    if type(number) is FreeSize:
        return number
    return floor if (floor := math.floor(number)) >= 0 else math.ceil(number)


def _print(*args: Any, **options: Any) -> None:
    """The text goes nowhere that the graph could depend on, so its sizes stay free."""
    trace = tracing.thread.trace
    if trace is None or (known := trace.assumptions) is None:
        return builtins.print(*args, **options)
    was_open, known.is_open = known.is_open, False
    try:
        return builtins.print(*args, **options)
    finally:
        known.is_open = was_open


STAND_INS = {
    "int": _like(int, _truncated),
    "float": _like(float, lambda number: number * 1.0),
    # It stays free as an index or a tensor. Iterating pins it.
    "range": _like(range, lambda *bounds: np.arange(*bounds)),
    "print": _print,
}


@contextlib.contextmanager
def standing_in(namespaces: Iterable[Namespace]) -> Iterator[None]:
    """A name that a module defines itself is left alone."""
    added = [(own, name) for own in namespaces for name in STAND_INS if name not in own]
    for own, name in added:
        own[name] = STAND_INS[name]
    try:
        yield
    finally:
        for own, name in added:
            if own.get(name) is STAND_INS[name]:
                del own[name]
