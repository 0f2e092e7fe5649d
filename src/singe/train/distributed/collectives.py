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
    """All-gather JSON values."""
    return [json.loads(text) for text in all_gather_bytes(group, json.dumps(value).encode())]


def all_gather_bytes(group: ProcessGroup, payload: bytes) -> list[bytes]:
    """Each rank fills its part of a vector of zeros, and these are summed."""
    lengths = np.zeros(group.size, np.int64)
    lengths[group.rank] = len(payload)
    ends = all_reduce(group, lengths).cumsum()
    words = np.zeros(ends[-1] // 8 + 1, np.int64)  # each byte has one term, so nothing carries
    own = slice(ends[group.rank] - len(payload), ends[group.rank])
    words.view(np.uint8)[own] = np.frombuffer(payload, np.uint8)
    return [part.tobytes() for part in np.split(all_reduce(group, words).view(np.uint8), ends)[:-1]]
