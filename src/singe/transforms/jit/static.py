"""Cache keys for the static values of a call."""

import dataclasses
import struct
import types
from typing import Any

import numpy as np

from singe.core import tree
from singe.core.frozen import FrozenDict, FrozenList
from singe.tensor.base import Tensor


class Static:
    """Makes any value hashable, and equal only to values that would give the same trace."""

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, value: Any, *, by_identity: bool = False) -> None:
        """With `by_identity`, mutable objects are compared by identity, since they may change."""
        self.value = value
        self._key = _key(value, by_identity)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def _key(value: Any, by_identity: bool) -> object:
    cls = type(value)
    if isinstance(value, float):
        return float, struct.pack("d", value)  # NaN equals itself, and -0.0 is not 0.0
    if isinstance(value, complex | np.inexact):
        return cls, np.asarray(value).tobytes()
    if isinstance(value, tuple):
        return cls, tuple([_key(item, by_identity) for item in value])
    if cls is slice:
        return cls, _key((value.start, value.stop, value.step), by_identity)
    if getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return cls, _key(fields, by_identity)
    if isinstance(value, FrozenDict | FrozenList):
        return cls, _key(tuple(value.items() if isinstance(value, dict) else value), by_identity)
    is_mutable = type(cls.__eq__) is types.FunctionType and hasattr(value, "__dict__")
    is_mutable &= not isinstance(value, tree.Opaque)  # a config
    if not isinstance(value, Tensor) and not (by_identity and is_mutable):
        try:
            hash(value)
        except TypeError:
            pass
        else:
            return cls, value  # 1 is not True
    return id(value)  # safe, since the wrapper keeps the value alive
