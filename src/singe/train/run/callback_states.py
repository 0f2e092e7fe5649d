"""Takes the state of callbacks for a checkpoint, and gives it back."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from singe.module import Module
from singe.train.run import nesting

States = Mapping[str, nesting.Packed]


class CallbackStates:
    """The callbacks that have both `state` and `load_state`.

    Each is known by its class and its number among those of that class, so that others can be
    added, removed or reordered when a run continues.
    """

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._callbacks: dict[str, Any] = {}
        counts = collections.Counter[str]()
        for callback in filter(has_state, callbacks):
            counts[name := type(callback).__name__] += 1
            self._callbacks[f"{name}.{counts[name]}"] = callback

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def take(self, device: str) -> States:
        states = {}
        for key, callback in self._callbacks.items():
            with _naming(callback, "state"):
                states[key] = nesting.pack(callback.state(), device)
        return states

    def give(self, states: States, model: Module, device: str) -> None:
        """Load the states. One that could not be saved raises now, and not after an epoch."""
        for key, callback in self._callbacks.items():
            present = None
            with contextlib.suppress(Exception):  # it may have no state before its first hook
                present = callback.state()
            if key not in states:
                with _naming(callback, "state"):
                    nesting.pack(present, device)
                continue
            with _naming(callback, "load_state"):
                home = getattr(callback.load_state, "__module__", "")
                callback.load_state(nesting.unpack(states[key], device, [present, model], home))


def has_state(callback: object) -> bool:
    methods = (getattr(callback, name, None) for name in ("load_state", "state"))
    return all(callable(x) and not isinstance(x, Module | type) for x in methods)


@contextlib.contextmanager
def _naming(callback: object, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"In the state of a callback, for {type(callback).__name__}.{method}.")
        raise
