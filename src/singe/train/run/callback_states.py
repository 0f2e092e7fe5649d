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
        self._unsaved: dict[str, nesting.Packed] = {}
        """Those that callbacks had at the start of a `fit` whose checkpoint lacked them."""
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

    @contextlib.contextmanager
    def given(self, states: States, model: Module, device: str, restart: bool) -> Iterator[None]:
        """Load the states for a `fit`. One that could not be saved raises now, not after an epoch.

        If a `fit` fails before it saves a state, the next repeats its batches. So the callback goes
        back to the state that it had before them.
        """
        self._load(states if restart else {**self._unsaved, **states}, model, device)
        yield
        self._unsaved.clear()

    def _load(self, states: States, model: Module, device: str) -> None:
        for key, callback in self._callbacks.items():
            present = []
            with contextlib.suppress(Exception):  # it may have no state before its first hook
                present.append(callback.state())
            if key in states:
                with _naming(callback, "load_state"):
                    home = getattr(callback.load_state, "__module__", "")
                    state = nesting.unpack(states[key], device, [*present, model], home)
                    callback.load_state(state)
            elif present:
                with _naming(callback, "state"):
                    self._unsaved[key] = nesting.pack(present[0], device)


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
