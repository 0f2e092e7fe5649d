"""The default batcher, which stacks items field by field and keeps their nesting."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from singe.core import dtypes, tree
from singe.core.backend import Array
from singe.core.errors import ArgumentTypeError, ShapeError
from singe.tensor.base import Tensor, adopt
from singe.tensor.ops import creation

_AS_THEY_ARE = frozenset(np.dtype(name) for name in dtypes.DTYPES if name != "bfloat16")
_FOLLOWING_DEFAULT = frozenset(map(np.dtype, ("float32", "float64")))
# Token ids are often stored unsigned, and singe has only uint8.
_SIGNED_FOR_BYTES = {2: dtypes.int32, 4: dtypes.int64, 8: dtypes.int64}
_OWN_BATCHER = "Change the dataset, or give the loader a batcher=."


def stack(
    items: Sequence[Any], describe: Callable[[int], str], device: str | None, path: str = ""
) -> Any:
    """One batch. `describe` names the item at a position in it, for messages."""

    def name(position: int) -> str:
        return f"{f'field {path} of ' if path else ''}{describe(position)}"

    def stack_field(key: object, values: Sequence[Any]) -> Any:
        return stack(values, describe, device, tree.child_path(path, key))

    # Fast paths for the usual items. The checks below can cost more than a small training step.
    kinds = set(map(type, items))
    if kinds == {tuple} and len(set(map(len, items))) == 1:
        return tuple(stack_field(*field) for field in enumerate(zip(*items, strict=True)))
    if all(issubclass(kind, np.ndarray | np.number | int | float) for kind in kinds):
        return _stack_leaves(items, name, device)

    for position, item in enumerate(items):
        if item is None:
            raise ArgumentTypeError(f"DataLoader: {name(position)} is None. {_OWN_BATCHER}")
    if all(map(_is_text, items)) and any(item != [] for item in items):
        return list(items)
    parts = [_split(item) for item in items]
    if not any(parts):
        return _stack_leaves(items, name, device)

    rows = [dict(zip(part[0].keys, part[1], strict=True)) if part else {} for part in parts]
    for position, row in enumerate(rows):
        if row.keys() != rows[0].keys() or (parts[position] is None) != (parts[0] is None):
            raise ShapeError(
                f"DataLoader: {name(0)} has the fields {list(rows[0])}, but {name(position)} has "
                f"{list(row)}. {_OWN_BATCHER}"
            )
    form = next(part[0] for part in parts if part)
    return form.join([stack_field(key, [row[key] for row in rows]) for key in form.keys])


def to_array(item: Any) -> Array:
    """A leaf as an array, which must not be changed. Raises TypeError or ValueError otherwise."""
    if isinstance(item, Tensor):
        return item._read()
    if (torch := sys.modules.get("torch")) and isinstance(item, torch.Tensor):
        item = item.detach().cpu()
    array = np.asarray(item)
    if not is_numeric(array):
        raise TypeError(f"NumPy takes it for {array.dtype.name}")
    if array.dtype == np.uint64:  # beside an int64, NumPy would round both to floats
        if array.size and array.max() > np.iinfo(np.int64).max:
            raise TypeError(f"{array.max()} does not fit int64")
        return array.astype(np.int64)
    return array


def is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"


def to_tensor(array: Array, device: str | None, *, keep_type: bool = False) -> Tensor:
    """Like `singe.tensor`, but it takes over a fresh array instead of copying it.

    float32 follows the default type too, as float64 does. `keep_type` is for values that were
    tensors: their type was chosen on purpose.
    """
    default = dtypes.default_float().numpy
    if array.dtype != default and not keep_type and array.dtype in _FOLLOWING_DEFAULT:
        with np.errstate(over="ignore"):
            array = np.ascontiguousarray(array, default)
        return adopt(array, device)
    if array.dtype in _AS_THEY_ARE:
        return adopt(np.ascontiguousarray(array), device)
    signed = _SIGNED_FOR_BYTES.get(array.itemsize) if array.dtype.kind == "u" else None
    return creation.tensor(array, signed, device)


def moved(batch: Any, device: str | None) -> Any:
    """The batch with its tensors on a device. None leaves them where they are."""
    if device is None:
        return batch
    return tree.map_leaves(batch, lambda _, x: x.to(device) if isinstance(x, Tensor) else x)


def _stack_leaves(items: Sequence[Any], name: Callable[[int], str], device: str | None) -> Any:
    if all(isinstance(item, np.ndarray) and item.dtype.kind in "UST" for item in items):
        return [item.tolist() for item in items]
    arrays: list[Array] = []
    for position, item in enumerate(items):
        try:
            arrays.append(to_array(item))
        except ValueError as error:
            raise ShapeError(
                f"DataLoader: the lists in {name(position)} have different lengths."
            ) from error
        except TypeError as error:
            raise ArgumentTypeError(
                f"DataLoader: {name(position)} is a {type(item).__name__}, which cannot be "
                f"stacked into a tensor ({error}). {_OWN_BATCHER}"
            ) from error
        if arrays[-1].shape != arrays[0].shape:
            fix = "Pad them with data.pad in a batcher=."
            if arrays[0].ndim == 3:
                fix = "For images, give the dataset size= and mode=. Otherwise use a batcher=."
            raise ShapeError(
                f"DataLoader: {name(0)} has shape {arrays[0].shape}, but {name(position)} has "
                f"{arrays[-1].shape}. {fix}"
            )
    return to_tensor(np.array(arrays), device, keep_type=isinstance(items[0], Tensor))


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


def _is_numbers(item: list[Any]) -> bool:
    kinds = set(map(type, item))
    if kinds == {list}:
        return all(map(_is_numbers, item))
    return all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds)
