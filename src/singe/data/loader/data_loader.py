"""The `DataLoader`."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from singe.backends import devices
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.data import randomness, selection
from singe.data.dataset import Dataset, require_dataset, require_flag
from singe.data.loader import ordering, prefetch
from singe.data.loader.epoch import Epoch, ProcessShards
from singe.tensor import checks


class DataLoader:
    """Batches of a dataset. They depend on the seed and the epoch, and never on `workers`.

    `batcher(items)` makes a batch from a list of items. The default stacks tuples, dicts and
    dataclasses into tensors, and keeps strings as lists. `workers` threads prepare batches ahead,
    or as many processes if `processes` is set.

    `weights` and `lengths` have a number for each item. With `weights`, each epoch is a new draw of
    as many items as the dataset has, with replacement, whatever `shuffle` says. With `lengths`,
    each batch holds items of similar length.
    """

    # On the class, for loaders that were pickled without them.
    _weights: Array | None = None
    _lengths: Array | None = None

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        seed: int = 0,
        batcher: Callable[[list[Any]], Any] | None = None,
        workers: int = 0,
        processes: bool = False,
        drop_last: bool = False,
        device: str | None = None,
        weights: Any = None,
        lengths: Any = None,
    ) -> None:
        require_dataset("DataLoader", dataset)
        if batcher is not None and not callable(batcher):
            raise ArgumentTypeError(f"DataLoader: batcher must be a function, got {batcher!r}.")
        self.dataset = dataset
        self.batch_size = checks.integer("DataLoader", "batch_size", batch_size, least=1)
        self.shuffle = require_flag("DataLoader", "shuffle", shuffle)
        self.seed = checks.integer("DataLoader", "seed", seed)
        self.batcher = batcher
        self.workers = checks.integer("DataLoader", "workers", workers, least=0)
        self.processes = require_flag("DataLoader", "processes", processes)
        self.drop_last = require_flag("DataLoader", "drop_last", drop_last)
        self.device = None if device is None else devices.backend_of(device).device
        if weights is not None:
            self._weights = _chances(weights, len(dataset))
        if lengths is not None:
            self._lengths = selection.one_for_each("DataLoader", "lengths", lengths, len(dataset))
        self._finished_epochs = 0

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the next epoch. An epoch that was left early is repeated."""
        epoch, count = self._finished_epochs + 1, len(self)
        with contextlib.closing(self.epoch(epoch)) as batches:
            for number, batch in enumerate(batches, 1):
                # Mark it before the yield: a consumer that counts batches never resumes us.
                if number == count:
                    self._finished_epochs = max(self._finished_epochs, epoch)
                yield batch

    def epoch(self, n: int, *, start: int = 0) -> Generator[Any, None, None]:
        """The batches of epoch `n`, counted from 1. They are the same on every call.

        The first `start` batches are skipped without being loaded.
        """
        n = checks.integer("DataLoader.epoch", "the epoch", n, least=1)
        start = checks.integer("DataLoader.epoch", "start", start, least=0)
        if start > len(self):
            raise ArgumentError(
                f"DataLoader.epoch: start is {start}, but an epoch has {len(self)} batches."
            )
        return self._load(n, start, None)

    def _load(self, n: int, start: int, split: ProcessShards | None) -> Generator[Any, None, None]:
        """With a `split`, each batch is a list of this process's shards."""
        epoch = Epoch(
            self.dataset,
            self._order(n),
            self.batch_size,
            (self.seed, n),
            self.batcher,
            self.device,
            split,
            has_repeats=self._weights is not None,
        )
        numbers = epoch.numbers(start, len(self))
        workers = min(self.workers, len(numbers))
        if not workers:
            return (epoch.batch(number) for number in numbers)
        if self.processes:
            from singe.data.loader import processes

            return processes.in_order(epoch, numbers, workers)
        return prefetch.in_order(
            [prefetch.ThreadWorker(epoch.batch) for _ in range(workers)], numbers
        )

    def _order(self, n: int) -> Array:
        """The indices of the items in the batches of epoch `n`, one batch after another."""
        count = len(self.dataset)
        for role, numbers in self._given().items():  # a list may have grown since
            selection.require_one_each("DataLoader", role, numbers, count)
        if self._weights is not None and count:
            order = randomness.weighted(self._weights, count, "weights", self.seed, n)
        elif self.shuffle:
            order = randomness.permutation(count, "order", self.seed, n)
        else:
            order = np.arange(count)
        # Before any sorting, or drop_last would leave out the longest items in every epoch.
        order = order[: len(self) * self.batch_size]
        if self._lengths is None:
            return order
        if self.shuffle or self._weights is not None:
            return ordering.shuffled_by_length(order, self._lengths, self.batch_size, self.seed, n)
        return ordering.sorted_by_length(order, self._lengths)

    def _given(self) -> dict[str, Array]:
        both = {"weights": self._weights, "lengths": self._lengths}
        return {role: numbers for role, numbers in both.items() if numbers is not None}

    def _settings(self) -> dict[str, Any]:
        """The serialisable settings that determine the batches."""
        return {
            "items": len(self.dataset),
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "drop_last": self.drop_last,
            **{role: _checksum(numbers) for role, numbers in self._given().items()},
        }


def _chances(weights: Any, count: int) -> Array:
    array = selection.one_for_each("DataLoader", "weights", weights, count)
    if count and not array.any():
        raise ArgumentError("DataLoader: the weights are all 0, so no item can be drawn.")
    # Rounded, so that weights whose last bits differ on another machine still resume a run.
    chances: Array = (array / array.max(initial=0)).astype(np.float32)
    return chances


def _checksum(numbers: Array) -> str:
    return f"checksum {hashlib.blake2b(numbers.astype('<f8').data, digest_size=8).hexdigest()}"
