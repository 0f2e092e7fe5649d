"""The keys and values that attention keeps between the steps of decoding."""

from __future__ import annotations

from typing import NamedTuple

from singe.core import dtypes
from singe.core.callsite import returns_new_value
from singe.core.dtypes import DType
from singe.core.errors import DTypeError, OutOfRangeError, ShapeError
from singe.nn.attention.dot_product import causal_mask
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.along_axis import require_none, scatter
from singe.tensor.ops.movement import resized


class KeyValueCache(NamedTuple):
    """A fixed-capacity cache of keys and values, each [batch, heads, capacity, head_dim].

    `position`, an int64 scalar, is the number of tokens written so far. It is a tensor, and no
    shape depends on it, so one compiled program serves every step.
    """

    keys: Tensor
    values: Tensor
    position: Tensor

    @classmethod
    def empty(
        cls,
        batch_size: int,
        num_heads: int,
        capacity: int,
        head_dim: int,
        *,
        dtype: DType | None = None,
        device: str | None = None,
    ) -> KeyValueCache:
        """A cache that holds nothing yet."""
        sizes = {
            "batch_size": batch_size,
            "num_heads": num_heads,
            "capacity": capacity,
            "head_dim": head_dim,
        }
        shape = [checks.size("KeyValueCache", *named, least=0) for named in sizes.items()]
        return cls(
            creation.zeros(shape, dtype=dtype, device=device),
            creation.zeros(shape, dtype=dtype, device=device),
            creation.zeros((), dtype=dtypes.int64, device=device),
        )

    @property
    def capacity(self) -> int:
        """How many tokens it has room for, counting those already written."""
        return self.keys.shape[2]

    @returns_new_value("cache = cache.append(keys, values)")
    def append(self, keys: Tensor, values: Tensor) -> KeyValueCache:
        """A copy with these keys and values appended. Each is [batch, heads, length, head_dim]."""
        checks.tensors("KeyValueCache", keys, values)
        capacity, length = self.capacity, keys.shape[2] if keys.ndim == 4 else 0
        for role, new, held in (("keys", keys, self.keys), ("values", values, self.values)):
            if new.shape != resized(held.shape, 2, length):
                raise ShapeError(
                    f"KeyValueCache: {role} of shape {new.shape} don't fit a cache of shape "
                    f"{held.shape}, which is [batch, heads, capacity, head_dim]."
                )
            if new.dtype is not held.dtype:
                raise DTypeError(
                    f"KeyValueCache: the {role} are {new.dtype} and the cache is {held.dtype}."
                )

        def overflow(position: int) -> Exception:
            return OutOfRangeError(
                f"KeyValueCache: {length} more at position {position} don't fit its capacity of "
                f"{capacity}. Make a larger cache."
            )

        require_none(
            (self.position < 0) | (self.position > capacity - length), self.position, overflow
        )
        index = creation.positions((1, 1, length, 1), keys.device) + self.position
        return KeyValueCache(
            scatter(self.keys, index, keys, 2),
            scatter(self.values, index, values, 2),
            self.position + length,
        )

    def causal_mask(self, queries: int) -> Tensor:
        """[queries, capacity], True where one of the latest `queries` tokens may see a key."""
        count = checks.size("KeyValueCache", "queries", queries, least=0)
        return causal_mask(count, self.capacity, self.position - count, self.keys.device)
