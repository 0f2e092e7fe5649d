"""Keys for the values that pick a program."""

import dataclasses
import struct
from typing import Any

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
