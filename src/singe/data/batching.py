"""The default batcher: items in, the same nesting with stacked tensors out."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from singe.core import dtypes, tree
from singe.core.backend import Array
from singe.core.errors import ArgumentTypeError, ShapeError
from singe.tensor import creation
from singe.tensor.base import Tensor

_AS_THEY_ARE = frozenset(
    np.dtype(name) for name in dtypes.DTYPES if name not in ("float64", "bfloat16")
)
_OWN_BATCHER = "Change the dataset, or give the loader a batcher=."


def stack(items: Sequence[Any], indices: Sequence[int], device: str | None, path: str = "") -> Any:
    """One batch. `indices` are the items' places in the dataset, for messages."""

    def name(position: int) -> str:
        return f"{f'field {path} of ' if path else ''}item {indices[position]}"

    for position, item in enumerate(items):
        if item is None:
            raise ArgumentTypeError(f"DataLoader: {name(position)} is None. {_OWN_BATCHER}")
    if all(map(_is_text, items)) and any(item != [] for item in items):
        return list(items)

    parts = [_split(item) for item in items]
    if not any(parts):
        arrays = [_to_array(item, name(position)) for position, item in enumerate(items)]
        for position, array in enumerate(arrays):
            if array.shape != arrays[0].shape:
                raise ShapeError(
                    f"DataLoader: {name(0)} has shape {arrays[0].shape}, but {name(position)} has "
                    f"{array.shape}. Pad them in the dataset or in a batcher=."
                )
        if isinstance(items[0], Tensor):
            return creation.adopt(np.stack(arrays), device)
        return to_tensor(np.stack(arrays), device)

    rows = [dict(zip(part[0].keys, part[1], strict=True)) if part else {} for part in parts]
    for position, row in enumerate(rows):
        if row.keys() != rows[0].keys() or (parts[position] is None) != (parts[0] is None):
            raise ShapeError(
                f"DataLoader: {name(0)} has the fields {list(rows[0])}, but {name(position)} has "
                f"{list(row)}. {_OWN_BATCHER}"
            )
    form = next(part[0] for part in parts if part)
    return form.join(
        [
            stack([row[key] for row in rows], indices, device, tree.child_path(path, key))
            for key in form.keys
        ]
    )


def to_tensor(array: Array, device: str | None) -> Tensor:
    """Like `singe.tensor`, but it takes over a fresh array instead of copying it."""
    if array.dtype in _AS_THEY_ARE and array.flags.c_contiguous:
        return creation.adopt(array, device)
    return creation.tensor(array, device=device)


def _is_text(item: Any) -> bool:
    if isinstance(item, list):
        return all(map(_is_text, item))
    return isinstance(item, str | bytes | os.PathLike)


def _split(item: Any) -> tuple[tree.Form, Sequence[Any]] | None:
    if isinstance(item, list) and _is_numbers(item):
        return None  # a row of token ids or features is one array, not that many fields
    if isinstance(item, Mapping) and not isinstance(item, dict):
        item = dict(item)
    return tree.split(item)


def _is_numbers(item: Any) -> bool:
    if isinstance(item, list):
        return all(map(_is_numbers, item))
    return isinstance(item, int | float | np.number | np.bool_)


def _to_array(item: Any, name: str) -> Array:
    if isinstance(item, Tensor):
        return item._read()
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise ShapeError(f"DataLoader: the lists in {name} have different lengths.") from error
    if array.dtype.kind in "OUSMm":
        raise ArgumentTypeError(
            f"DataLoader: {name} is a {type(item).__name__}, which cannot be stacked into a "
            f"tensor. {_OWN_BATCHER}"
        )
    return array
