"""The `DataLoader`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from singe.backends import devices
from singe.core import tree
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.data import batching, prefetch, randomness
from singe.data.arrays import ArrayDataset
from singe.data.dataset import Dataset, located
from singe.tensor import checks
from singe.tensor.base import Tensor


class DataLoader:
    """Batches of a dataset. They depend on the seed and the epoch, and never on `workers`.

    `batcher(items)` makes a batch from a list of items. The default stacks tuples, dicts and
    dataclasses into tensors, and keeps strings as lists. `workers` threads prepare batches ahead.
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
        drop_last: bool = False,
        device: str | None = None,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise ArgumentTypeError(
                f"DataLoader: a dataset needs __len__ and __getitem__, which "
                f"{type(dataset).__name__} lacks. For an iterable, use list(...)."
            )
        if batcher is not None and not callable(batcher):
            raise ArgumentTypeError(f"DataLoader: batcher must be a function, got {batcher!r}.")
        for role, flag in (("shuffle", shuffle), ("drop_last", drop_last)):
            if flag not in (False, True):
                raise ArgumentTypeError(f"DataLoader: {role} must be True or False, got {flag!r}.")
        self.dataset = dataset
        self.batch_size = checks.integer("DataLoader", "batch_size", batch_size, least=1)
        self.shuffle = bool(shuffle)
        self.seed = checks.integer("DataLoader", "seed", seed)
        self.batcher = batcher
        self.workers = checks.integer("DataLoader", "workers", workers, least=0)
        self.drop_last = bool(drop_last)
        self.device = None if device is None else devices.backend_of(device).device
        self._finished_epochs = 0

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        """The first epoch that iterating has not yet finished."""
        epoch, count = self._finished_epochs + 1, len(self)
        with contextlib.closing(self.epoch(epoch)) as batches:
            for number, batch in enumerate(batches, 1):
                # Before the yield: a consumer that counts the batches never asks for another.
                if number == count:
                    self._finished_epochs = max(self._finished_epochs, epoch)
                yield batch

    def epoch(self, n: int, *, start: int = 0) -> Generator[Any, None, None]:
        """The batches of epoch `n`, counted from 1. They are the same on every call.

        The first `start` batches are skipped without being loaded.
        """
        epoch = checks.integer("DataLoader.epoch", "the epoch", n, least=1)
        start = checks.integer("DataLoader.epoch", "start", start, least=0)
        if start > len(self):
            raise ArgumentError(
                f"DataLoader.epoch: start is {start}, but an epoch has {len(self)} batches."
            )
        order, size = self._order(epoch), self.batch_size

        def make(number: int) -> Any:
            return self._batch(epoch, number, order[number * size : (number + 1) * size])

        if self.workers:
            return prefetch.in_threads(make, range(start, len(self)), self.workers)
        return (make(number) for number in range(start, len(self)))

    def _settings(self) -> dict[str, Any]:
        """What decides the batches, as far as it can be written down."""
        return {
            "items": len(self.dataset),
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "drop_last": self.drop_last,
        }

    def _order(self, epoch: int) -> Array:
        count = len(self.dataset)
        if not self.shuffle:
            return np.arange(count)
        # NumPy promises the same raw bits in every version, but not the same permutation().
        bits = randomness.generator_for("order", self.seed, epoch).bit_generator
        return np.argsort(bits.random_raw(count), kind="stable")

    def _batch(self, epoch: int, number: int, positions: Array) -> Any:
        dataset = self.dataset
        if (
            self.batcher is None
            and isinstance(dataset, ArrayDataset)
            and type(dataset).__getitem__ is ArrayDataset.__getitem__
        ):
            return dataset._batch(positions, self.device)

        indices = positions.tolist()
        with randomness.isolated("data", self.seed, epoch, number):
            items = [self._item(epoch, index) for index in indices]
            if self.batcher is None:
                return batching.stack(items, indices, self.device)
            randomness.move_to("batch", self.seed, epoch, number)
            try:
                batch = self.batcher(items)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                shown = ", ".join(map(str, indices[:8])) + (", ..." if indices[8:] else "")
                raise located(error, f"the batcher, given items {shown},") from error
        if (device := self.device) is None:
            return batch
        return tree.map_leaves(batch, lambda _, x: x.to(device) if isinstance(x, Tensor) else x)

    def _item(self, epoch: int, index: int) -> Any:
        randomness.move_to("item", self.seed, epoch, index)
        try:
            return self.dataset[index]
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise located(error, f"item {index} of {type(self.dataset).__name__}") from error
