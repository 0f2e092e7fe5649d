"""The `DataLoader`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from singe.backends import devices
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.data import randomness
from singe.data.dataset import Dataset, require_dataset, require_flag
from singe.data.loader import prefetch
from singe.data.loader.epoch import Epoch, ProcessShards
from singe.tensor import checks


class DataLoader:
    """Batches of a dataset. They depend on the seed and the epoch, and never on `workers`.

    `batcher(items)` makes a batch from a list of items. The default stacks tuples, dicts and
    dataclasses into tensors, and keeps strings as lists. `workers` threads prepare batches ahead,
    or as many processes if `processes` is set.
    """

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
        count = len(self.dataset)
        order = (
            randomness.permutation(count, "order", self.seed, n)
            if self.shuffle
            else np.arange(count)
        )
        epoch = Epoch(
            self.dataset, order, self.batch_size, (self.seed, n), self.batcher, self.device, split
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

    def _settings(self) -> dict[str, Any]:
        """The serialisable settings that determine the batches."""
        return {
            "items": len(self.dataset),
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "drop_last": self.drop_last,
        }
