"""A dataset over arrays in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from singe.data import batching
from singe.tensor import checks, creation
from singe.tensor.base import Tensor


class ArrayDataset:
    """Item `i` is the tuple of row `i` of each array. NumPy arrays are not copied."""

    def __init__(self, *arrays: Any) -> None:
        if not arrays:
            raise ArgumentError("ArrayDataset: give at least one array.")
        self._arrays = tuple(_column(array, position) for position, array in enumerate(arrays))
        # A tensor's type was chosen on purpose, so float64 stays; an array's becomes float32.
        self._is_tensor = tuple(isinstance(array, Tensor) for array in arrays)
        lengths = [len(array) for array in self._arrays]
        if len(set(lengths)) > 1:
            raise ShapeError(f"ArrayDataset: the arrays have different lengths, {lengths}.")

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        index = checks.integer("ArrayDataset", "the index", index)
        if not -len(self) <= index < len(self):
            raise OutOfRangeError(f"ArrayDataset: there is no item {index} among {len(self)}.")
        # Copies, so that augmenting an item in place leaves the dataset as it was.
        rows = (array[index].copy() if array.ndim > 1 else array[index] for array in self._arrays)
        return tuple(
            creation.adopt(np.asarray(row)) if is_tensor else row
            for row, is_tensor in zip(rows, self._is_tensor, strict=True)
        )

    def _batch(self, indices: Array, device: str | None) -> tuple[Any, ...]:
        """What the default batcher would make of these items, in one indexing step an array."""
        batch: list[Any] = []
        for array, is_tensor in zip(self._arrays, self._is_tensor, strict=True):
            rows = array[indices]
            if rows.dtype.kind in "OUS":
                batch.append(rows.tolist())
            else:
                batch.append((creation.adopt if is_tensor else batching.to_tensor)(rows, device))
        return tuple(batch)


def _column(values: Any, position: int) -> Array:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ShapeError(f"ArrayDataset: the rows of array {position} differ in length.") from error
    if array.ndim == 0:
        raise ShapeError(
            f"ArrayDataset: array {position} is one {type(values).__name__}, not rows."
        )
    if array.dtype.kind == "O" and not all(isinstance(row, str) for row in array):
        raise DTypeError(f"ArrayDataset: array {position} must hold only numbers or only strings.")
    return array
