"""One epoch of a loader: which items each batch has, and making that batch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from singe.backends import devices
from singe.core.backend import Array
from singe.data import batching, randomness
from singe.data.arrays import ArrayDataset
from singe.data.dataset import Dataset, describe
from singe.data.failures import located
from singe.data.prefetch import Watch
from singe.data.transforms import Subset

IN_BATCHER = -1
"""What a `Watch` is told when the items have all been read."""

_INDICES_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Epoch:
    """All that a worker needs. A batch depends on this and its number, and on nothing else."""

    dataset: Dataset
    order: Array
    batch_size: int
    labels: tuple[int, int]
    """The loader's seed and the epoch's number."""
    batcher: Callable[[list[Any]], Any] | None
    device: str | None

    def batch(self, number: int, watch: Watch = lambda index: None) -> Any:
        positions = self._positions(number)
        if self.batcher is None and (found := _in_arrays(self.dataset, positions)):
            arrays, rows = found
            return arrays._batch(rows, self._device_of_arrays)

        indices = positions.tolist()
        with randomness.isolated("data", *self.labels, number):
            items = [self._item(index, watch) for index in indices]
            watch(IN_BATCHER)
            if self.batcher is None:
                return batching.stack(
                    items,
                    lambda at: describe(self.dataset, indices[at], with_class=False),
                    self.device,
                )
            randomness.move_to("batch", *self.labels, number)
            try:
                batch = self.batcher(items)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                raise located(error, f"the batcher, given {self.items_of(number)},") from error
        return batching.moved(batch, self.device)

    def items_of(self, number: int) -> str:
        """A batch's indices, for messages."""
        indices = self._positions(number)
        more = ", ..." if len(indices) > _INDICES_SHOWN else ""
        return f"items {', '.join(map(str, indices[:_INDICES_SHOWN]))}{more}"

    @functools.cached_property
    def _device_of_arrays(self) -> str:
        """Looking the default up takes longer than making a tensor."""
        return self.device or devices.backend_of(None).device

    def _positions(self, number: int) -> Array:
        return self.order[number * self.batch_size : (number + 1) * self.batch_size]

    def _item(self, index: int, watch: Watch) -> Any:
        watch(index)
        randomness.move_to("item", *self.labels, index)
        try:
            return self.dataset[index]
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise located(error, describe(self.dataset, index)) from error


def _in_arrays(dataset: Dataset, positions: Array) -> tuple[ArrayDataset, Array] | None:
    """The arrays and the rows of them that these items are, if nothing changes them on the way."""
    while type(dataset) is Subset:
        positions = dataset.indices[positions]
        dataset = dataset.dataset
    if isinstance(dataset, ArrayDataset) and type(dataset).__getitem__ is ArrayDataset.__getitem__:
        return dataset, positions
    return None
