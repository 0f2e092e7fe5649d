"""Values that were computed from arrays, and are kept for as long as those stay as they are.

A tensor's array never changes while anybody holds it. So its contents can be lost in only two ways:
it is freed, or the pool of results hands it out again, which calls `expire`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from singe.core.backend import Array


class _Watch(weakref.ref[Array]):
    __slots__ = ()


class Derived:
    """A value for each tuple of source arrays. It must not refer to them, or they would live on."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], tuple[Any, list[_Watch]]] = {}
        # The watches refer back to the dict.
        weakref.finalize(self, self._entries.clear).atexit = False

    def get(self, sources: Sequence[Array]) -> Any:
        entry = self._entries.get(tuple(map(id, sources)))
        return entry and entry[0]

    def put(self, sources: Sequence[Array], value: Any) -> None:
        key = tuple(map(id, sources))
        # A callback written in Python could be cut short by Ctrl-C, and leave a stale entry.
        drop = functools.partial(self._entries.pop, key)
        self._entries[key] = value, [_Watch(array, drop) for array in sources]


_shared: weakref.WeakValueDictionary[Hashable, Derived] = weakref.WeakValueDictionary()


def shared(computation: Hashable) -> Derived:
    """The values of one computation. They are freed with the last program that holds the result."""
    return _shared.setdefault(computation, Derived())


def expire(array: Array) -> None:
    """Drop all that was computed from an array which is about to be overwritten."""
    for watch in weakref.getweakrefs(array):
        if type(watch) is _Watch:
            watch.__callback__(watch)
