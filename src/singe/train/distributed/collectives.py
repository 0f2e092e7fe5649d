"""Collective operations on small values in host memory."""

from __future__ import annotations

import json
from typing import Any, TypeVar, cast

import numpy as np

from singe.core.backend import Array
from singe.tensor.base import adopt
from singe.train.distributed.group import ProcessGroup

T = TypeVar("T")


def all_reduce(group: ProcessGroup, numbers: Array) -> Array:
    if group.size == 1:
        return numbers
    return group.all_reduce(adopt(numbers, "cpu"))._read()


def broadcast(group: ProcessGroup, value: T) -> T:
    """Broadcast rank 0's value, which must be JSON-serializable."""
    if group.size == 1:
        return value
    payload = group.broadcast(None if group.rank else json.dumps(value).encode())
    return cast("T", json.loads(payload))


def all_gather(group: ProcessGroup, value: Any) -> list[Any]:
    """All-gather JSON values. Each rank fills its slice of a zero vector, and these are summed."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    lengths = np.zeros(group.size)
    lengths[group.rank] = len(text)
    ends = all_reduce(group, lengths).astype(np.int64).cumsum()
    codes = np.zeros(ends[-1], np.float32)
    codes[ends[group.rank] - len(text) : ends[group.rank]] = text
    texts = np.split(all_reduce(group, codes).astype(np.uint8), ends[:-1])
    return [json.loads(one.tobytes()) for one in texts]
