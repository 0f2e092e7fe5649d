"""Random numbers for datasets, seeded by epoch and item, so worker timing has no effect."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from singe.core.backend import Array
from singe.tensor.random import stream


class _ThreadState(threading.local):
    labels: tuple[int | str, ...] | None = None
    generator: np.random.Generator | None = None


_thread = _ThreadState()


def rng() -> np.random.Generator:
    """A NumPy generator for use inside a dataset's `__getitem__` or a batcher.

    It is fixed by the loader's seed, the epoch and the item's index (or the batch's number), so
    the draws are the same with any number of workers. An item that a loader's `weights` draw twice
    gets other numbers each time. Outside a loader it is unseeded.
    """
    if _thread.labels is None:
        return np.random.default_rng()
    if _thread.generator is None:
        _thread.generator = generator_for(*_thread.labels)
    return _thread.generator


def generator_for(*labels: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(stream.derived(*labels).seed % 2**64))


def permutation(count: int, *labels: int | str) -> Array:
    # The low bits of a key are its index, so no keys tie and any sort gives the same order.
    low = np.uint64(2 ** count.bit_length() - 1)
    keys = _bits(count, labels) & ~low | np.arange(count, dtype=np.uint64)
    order: Array = np.sort(keys) & low
    return order.astype(np.int64)


def uniform(count: int, *labels: int | str) -> Array:
    """Uniform numbers in the open interval from 0 to 1."""
    return ((_bits(count, labels) >> 12) + 0.5) / 2**52


def weighted(chances: Array, count: int, *labels: int | str) -> Array:
    """`count` indices into `chances`, with replacement. One whose chance is 0 is never drawn."""
    edges = np.cumsum(chances, dtype=np.float64)
    chosen: Array = np.searchsorted(edges, uniform(count, *labels) * edges[-1])
    return chosen


def _bits(count: int, labels: tuple[int | str, ...]) -> Array:
    """Raw random bits. NumPy keeps these stable across versions, but not its distributions."""
    return generator_for(*labels).bit_generator.random_raw(count)


def move_to(*labels: int | str) -> None:
    """Reseed `rng` from these labels. The generator is built lazily, since few datasets use it."""
    _thread.labels, _thread.generator = labels, None


@contextlib.contextmanager
def isolated(*labels: int | str) -> Iterator[None]:
    """Seed `singe.random` from the labels, and restore this thread's random state afterwards."""
    saved = _thread.labels, _thread.generator, stream._thread.state
    stream.set_state(stream.derived(*labels))
    try:
        yield
    finally:
        _thread.labels, _thread.generator, stream._thread.state = saved
