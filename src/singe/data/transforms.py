"""Datasets that wrap other datasets. Items are read only on access."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.data.dataset import Dataset, LazyDataset, is_dataset, origin, require_dataset
from singe.tensor import checks
from singe.tensor.base import Tensor


def map(dataset: Dataset, function: Callable[[Any], Any]) -> Mapped:
    """Item `i` is `function(dataset[i])`, computed anew each time. It may use `data.rng()`."""
    if callable(dataset) and is_dataset(function):
        raise ArgumentTypeError("data.map: the dataset comes first: data.map(dataset, function).")
    require_dataset("data.map", dataset)
    if not callable(function):
        raise ArgumentTypeError(f"data.map: expected a function, got {type(function).__name__}.")
    return Mapped(dataset, function)


def concat(*datasets: Dataset) -> Concatenated:
    """The items of each dataset in turn. Call it as `concat(a, b)` or `concat([a, b])`."""
    if len(datasets) == 1 and _lists_datasets(datasets[0]):
        datasets = tuple(datasets[0])  # type: ignore[arg-type]
    if not datasets:
        raise ArgumentError("data.concat: give at least one dataset.")
    for dataset in datasets:
        require_dataset("data.concat", dataset)
    return Concatenated(datasets)


def window(dataset: Dataset, size: int, *, stride: int = 1) -> Windows:
    """Item `i` is the list of `size` items from `i * stride` on. No window is cut short.

    The windows of an array, a tensor or a string are slices of it.
    """
    require_dataset("data.window", dataset)
    size = checks.integer("data.window", "size", size, least=1)
    stride = checks.integer("data.window", "stride", stride, least=1)
    return Windows(dataset, size, stride)


def _lists_datasets(value: object) -> bool:
    """Whether this is a list of datasets. Tuples, dicts and strings in it count as items."""
    return isinstance(value, list | tuple) and all(
        is_dataset(entry) and not isinstance(entry, tuple | Mapping | str | bytes)
        for entry in value
    )


class Mapped(LazyDataset):
    def __init__(self, dataset: Dataset, function: Callable[[Any], Any]) -> None:
        self.dataset, self._function = dataset, function

    def __len__(self) -> int:
        return len(self.dataset)

    def _item(self, index: int) -> Any:
        return self._function(self.dataset[index])

    def _origin(self, index: int) -> str:
        return origin(self.dataset, index)


class Subset(LazyDataset):
    def __init__(self, dataset: Dataset, indices: Array) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def _item(self, index: int) -> Any:
        # A Python int, since some datasets refuse NumPy's.
        return self.dataset[self.indices.item(index)]

    def _origin(self, index: int) -> str:
        return origin(self.dataset, self.indices.item(index))


class Concatenated(LazyDataset):
    def __init__(self, datasets: tuple[Dataset, ...]) -> None:
        self._datasets = datasets
        self._starts = [0, *itertools.accumulate(len(dataset) for dataset in datasets)]

    def __len__(self) -> int:
        return self._starts[-1]

    def _item(self, index: int) -> Any:
        dataset, index = self._find(index)
        return dataset[index]

    def _origin(self, index: int) -> str:
        return origin(*self._find(index))

    def _find(self, index: int) -> tuple[Dataset, int]:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._datasets[part], index - self._starts[part]


class Windows(LazyDataset):
    def __init__(self, dataset: Dataset, size: int, stride: int) -> None:
        self.dataset, self._size, self._stride = dataset, size, stride

    def __len__(self) -> int:
        return max(0, (len(self.dataset) - self._size) // self._stride + 1)

    def _item(self, index: int) -> Any:
        start = index * self._stride
        stop = start + self._size
        if isinstance(self.dataset, np.ndarray):
            # A copy, so that changing a window in place leaves its neighbours as they were.
            return np.array(self.dataset[start:stop])
        if isinstance(self.dataset, Tensor | str):
            return self.dataset[start:stop]
        return [self.dataset[inner] for inner in range(start, stop)]

    def _origin(self, index: int) -> str:
        return f"from {origin(self.dataset, index * self._stride)} on"
