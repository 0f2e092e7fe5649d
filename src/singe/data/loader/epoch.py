"""One epoch of a loader: which items each batch has, and making that batch."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from singe.backends import devices
from singe.core.backend import Array
from singe.data import batching, randomness
from singe.data.arrays import ArrayDataset
from singe.data.dataset import Dataset, describe
from singe.data.loader.failures import located
from singe.data.loader.prefetch import ItemCallback
from singe.data.transforms import Subset

IN_BATCHER = -1
"""Passed to an `ItemCallback` in place of an index, once all of a batch's items are read."""

_INDICES_SHOWN = 8


class ProcessShards(NamedTuple):
    """The shards of each batch that a process loads: one for each of its devices."""

    rank: int
    processes: int
    devices: int

    @property
    def parts(self) -> range:
        """The indices of this process's shards, among the shards of all processes."""
        return range(self.rank * self.devices, (self.rank + 1) * self.devices)

    def spans(self, items: int) -> list[slice]:
        """The slices of a batch for this process's shards. Earlier shards get any extra items."""
        least, extra = divmod(items, self.processes * self.devices)
        starts = [part * least + min(part, extra) for part in (*self.parts, self.parts.stop)]
        return list(itertools.starmap(slice, itertools.pairwise(starts)))


@dataclasses.dataclass(frozen=True)
class Epoch:
    """The state that a worker needs. A batch depends only on this and on its number."""

    dataset: Dataset
    order: Array
    batch_size: int
    labels: tuple[int, int]
    """The loader's seed and the epoch's number."""
    batcher: Callable[[list[Any]], Any] | None
    device: str | None
    split: ProcessShards | None = None
    has_repeats: bool = False
    """Whether `order` may hold an item twice. Draws are then seeded by place, not by index."""

    def numbers(self, start: int, stop: int) -> range:
        """The numbers to pass to `batch`. They differ between processes, so random draws do too."""
        rank, processes, _ = self.split or (0, 1, 1)
        return range(start * processes + rank, stop * processes, processes)

    def batch(self, number: int, on_item: ItemCallback = lambda index: None) -> Any:
        """One batch. With a `split`, a list of this process's shards, in which None is empty."""
        if self.split is None:
            return self._make(self._span(number), (number,), on_item)
        return [
            self._make(span, (number, device), on_item) if span else None
            for device, span in enumerate(self._shards(number, self.split))
        ]

    def items_of(self, number: int) -> str:
        """A batch's indices, for messages."""
        spans = [self._span(number)] if self.split is None else self._shards(number, self.split)
        return _named(self.order[spans[0].start : spans[-1].stop])

    def _make(self, span: range, place: tuple[int, ...], on_item: ItemCallback) -> Any:
        positions = self.order[span.start : span.stop]
        if self.batcher is None and (found := _in_arrays(self.dataset, positions)):
            arrays, rows = found
            return arrays._batch(rows, self._device_of_arrays)

        indices = positions.tolist()
        with randomness.isolated("data", *self.labels, *place):
            items = [self._item(at, index, on_item) for at, index in enumerate(indices, span.start)]
            on_item(IN_BATCHER)
            if self.batcher is None:
                return batching.stack(
                    items,
                    lambda at: describe(self.dataset, indices[at], with_class=False),
                    self.device,
                )
            randomness.move_to("batch", *self.labels, *place)
            try:
                batch = self.batcher(items)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                raise located(error, f"the batcher, given {_named(positions)},") from error
        return batching.moved(batch, self.device)

    @functools.cached_property
    def _device_of_arrays(self) -> str:
        """Looking the default up takes longer than making a tensor."""
        return self.device or devices.backend_of(None).device

    def _span(self, number: int) -> range:
        """The places in `order` that a batch takes."""
        start = number * self.batch_size
        return range(start, min(start + self.batch_size, len(self.order)))

    def _shards(self, number: int, split: ProcessShards) -> list[range]:
        whole = self._span(number // split.processes)
        return [whole[part] for part in split.spans(len(whole))]

    def _item(self, at: int, index: int, on_item: ItemCallback) -> Any:
        on_item(index)
        randomness.move_to("item", *self.labels, at if self.has_repeats else index)
        try:
            return self.dataset[index]
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise located(error, describe(self.dataset, index)) from error


def _named(indices: Array) -> str:
    more = ", ..." if len(indices) > _INDICES_SHOWN else ""
    return f"items {', '.join(map(str, indices[:_INDICES_SHOWN]))}{more}"


def _in_arrays(dataset: Dataset, positions: Array) -> tuple[ArrayDataset, Array] | None:
    """The underlying `ArrayDataset` and the items' rows in it, if only subsets lie between."""
    while type(dataset) is Subset:
        positions = dataset.indices[positions]
        dataset = dataset.dataset
    if isinstance(dataset, ArrayDataset) and type(dataset).__getitem__ is ArrayDataset.__getitem__:
        return dataset, positions
    return None
