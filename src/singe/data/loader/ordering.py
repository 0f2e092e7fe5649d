"""Grouping the items of an epoch into batches of similar length."""

from __future__ import annotations

import numpy as np

from singe.core.backend import Array
from singe.data import randomness

_MOST_JITTER = 0.25
"""The most that an item's length is raised by for sorting, as a fraction of it."""
_NEIGHBOURHOODS = 50
"""Jitter moves an item past at most one batch of others, or one in this many if that is more."""


def sorted_by_length(order: Array, lengths: Array) -> Array:
    """Shortest first. Items of equal length stay in their order."""
    return order[np.argsort(lengths[order], kind="stable")]


def shuffled_by_length(order: Array, lengths: Array, batch_size: int, *labels: int) -> Array:
    """Regroup a random order into batches of similar length, in random order, a short one last."""
    if len(order) <= batch_size:
        return order
    order = sorted_by_length(order, lengths)
    order = order[np.argsort(_jittered(lengths[order], batch_size, labels), kind="stable")]

    whole, rest = divmod(len(order), batch_size)
    # The short batch is cut from a random place, or it would always hold the longest items.
    start = int(randomness.uniform(1, "short batch", *labels)[0] * (whole + 1)) * batch_size
    batches = np.delete(order, slice(start, start + rest)).reshape(whole, batch_size)
    batches = batches[randomness.permutation(whole, "batches", *labels)]
    return np.concatenate([batches.ravel(), order[start : start + rest]])


def _jittered(ascending: Array, batch_size: int, labels: tuple[int, ...]) -> Array:
    """Without this, items whose lengths all differ would form the same batches in every epoch.

    The bound by rank keeps batches tight where lengths are close together, and the bound by length
    keeps short items apart from long ones where there is a gap between them.
    """
    count = len(ascending)
    reach = max(batch_size, count // _NEIGHBOURHOODS)
    ahead = ascending.take(np.arange(count) + reach, mode="clip")
    slack = np.minimum(ahead - ascending, _MOST_JITTER * ascending)
    keys: Array = ascending + slack * randomness.uniform(count, "jitter", *labels)
    return keys
