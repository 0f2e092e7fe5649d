"""Any mapping from path to array, such as a PyTorch `state_dict()`, as a record's contents."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from singe.core import dtypes, tree
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.record.base import Contents
from singe.tensor.base import Tensor


def contents_of(mapping: Mapping[str, Any]) -> Contents[Array]:
    """The result shares no memory that the caller could change."""
    if not isinstance(mapping, Mapping):
        raise ArgumentTypeError(
            f"from_record: expected a mapping from path to array, got {type(mapping).__name__}."
        )
    contents: Contents[Array] = Contents({}, foreign=True)
    for path, item in _entries(mapping, ""):
        if path in contents.arrays or path in contents.values or path in contents.unreadable:
            raise ArgumentError(f"from_record: two entries have the path {path!r}.")
        if item is None or isinstance(item, str):
            contents.values[path] = item
            continue
        try:
            contents.arrays[path] = _array(item)
        except (RuntimeError, TypeError, ValueError) as error:
            contents.unreadable[path] = f"{path!r}, which cannot be read as an array: {error}"
    return contents


def _entries(item: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(item, list) and item and isinstance(item[0], Mapping):
        item = dict(enumerate(item))
    if isinstance(item, Mapping):
        for key, child in item.items():
            yield from _entries(child, tree.child_path(path, key))
    else:
        yield path, item


def _array(values: Any) -> Array:
    if isinstance(values, Tensor):
        return values._read()
    dtype_name = str(getattr(values, "dtype", ""))
    if dtype_name == "torch.bfloat16":  # which PyTorch won't give to NumPy
        return np.array(values.float().numpy(force=True), dtypes.bfloat16.numpy, order="C")
    if dtype_name.startswith("torch."):
        values = values.numpy(force=True)  # it may be tracked, or on a GPU
    array = np.asarray(values)
    return array.astype(dtypes.from_numpy(array.dtype).numpy, order="C")
