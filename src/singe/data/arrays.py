"""A dataset over arrays in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.data import batching
from singe.data.dataset import BaseDataset, position
from singe.tensor import precision
from singe.tensor.base import Tensor, adopt


class ArrayDataset(BaseDataset):
    """Item `i` is the tuple of row `i` of each array. NumPy arrays are not copied."""

    def __init__(self, *arrays: Any) -> None:
        if not arrays:
            raise ArgumentError("ArrayDataset: give at least one array.")
        self._arrays = tuple(_column(array, number) for number, array in enumerate(arrays))
        # A tensor keeps its type. An array of floats is converted to the default float type.
        self._is_tensor = tuple(isinstance(array, Tensor) for array in arrays)
        lengths = [len(array) for array in self._arrays]
        if len(set(lengths)) > 1:
            raise ShapeError(f"ArrayDataset: the arrays have different lengths, {lengths}.")

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        index = position(self, index)
        # Copies, so that augmenting an item in place leaves the dataset as it was.
        rows = (array[index].copy() if array.ndim > 1 else array[index] for array in self._arrays)
        return tuple(
            adopt(np.asarray(row)) if is_tensor else row
            for row, is_tensor in zip(rows, self._is_tensor, strict=True)
        )

    def _rounds(self) -> bool:
        """Whether a batch holds some array in a narrower type than its own."""
        columns = zip(self._arrays, self._is_tensor, strict=True)
        return any(precision.is_rounded(array) and not is_tensor for array, is_tensor in columns)

    def _batch(self, indices: Array, device: str | None) -> tuple[Any, ...]:
        """The default batcher's result for these items, with one indexing step for each array."""
        batch: list[Any] = []
        for array, is_tensor in zip(self._arrays, self._is_tensor, strict=True):
            rows = array.take(indices, 0) if array.flags.c_contiguous else array[indices]
            if batching.is_numeric(rows):
                batch.append(batching.to_tensor(rows, device, keep_type=is_tensor))
            else:
                batch.append(rows.tolist())
        return tuple(batch)


def _column(values: Any, number: int) -> Array:
    # NumPy would turn numbers beside strings into strings, and pad each string to the longest.
    has_text = isinstance(values, list | tuple) and any(isinstance(row, str) for row in values)
    try:
        array = np.asarray(values, object if has_text else None)
    except ValueError as error:
        raise ShapeError(f"ArrayDataset: the rows of array {number} differ in length.") from error
    if array.ndim == 0:
        raise ShapeError(f"ArrayDataset: array {number} is one {type(values).__name__}, not rows.")
    if array.dtype.kind == "O" and array.ndim == 1 and all(isinstance(row, str) for row in array):
        return array
    if not batching.is_numeric(array) and array.dtype.kind not in "UST":
        raise DTypeError(f"ArrayDataset: array {number} must hold only numbers or only strings.")
    return array
