"""Keys for the values that pick a program."""

import dataclasses
import struct
from collections import UserList, deque
from collections.abc import Iterable, Mapping, ValuesView
from types import SimpleNamespace
from typing import Any

import numpy as np

from singe.core import tree
from singe.core.errors import ArgumentTypeError
from singe.core.frozen import FrozenDict, FrozenList
from singe.tensor.base import Tensor


class Static:
    """Wraps any value to make it hashable, and equal only to values that trace alike."""

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = _key(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def reject_hidden_tensors(tokens: Iterable[object]) -> None:
    """Raise for a container that `jit` can't see into, whose tensors would go stale."""
    for value in (token.value for token in tokens if isinstance(token, Static)):
        held = vars(value) if isinstance(value, SimpleNamespace) else value
        held = held.values() if isinstance(held, Mapping) else held
        if isinstance(held, ValuesView | deque | UserList) and any(
            isinstance(leaf, Tensor | np.ndarray) for _, leaf in tree.walk(list(held))
        ):
            raise ArgumentTypeError(
                f"jit: an argument holds tensors in a {type(value).__name__}, where they would be "
                "taken for constants. Use a dict, a list, a tuple or a dataclass."
            )


def _key(value: Any) -> object:
    if isinstance(value, float):
        return float, struct.pack("d", value)  # NaN equals itself, and -0.0 is not 0.0
    if isinstance(value, tuple):
        return type(value), tuple(map(_key, value))
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value), _key(fields)
    if isinstance(value, FrozenDict | FrozenList):
        return type(value), _key(tuple(value.items() if isinstance(value, dict) else value))
    if not isinstance(value, Tensor):
        try:
            hash(value)
        except TypeError:
            pass
        else:
            return type(value), value  # 1 is not True
    return id(value)  # safe, since the wrapper keeps the value alive
