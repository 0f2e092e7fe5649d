"""Making one tensor of sequences that differ in length."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from singe.core.dtypes import Kind, kind_of
from singe.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from singe.data import batching
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation


def pad(items: Iterable[Any], value: bool | int | float, multiple_of: int = 1) -> Tensor:
    """Stack sequences, with `value` after the short ones: [length, ...] -> [items, longest, ...].

    The longest length is rounded up to `multiple_of`, so that a compiled step sees few shapes.
    """
    multiple_of = checks.integer("data.pad", "multiple_of", multiple_of, least=1)
    value = creation.as_number("data.pad", value)
    if not isinstance(items, Iterable) or isinstance(items, Mapping):
        raise ArgumentTypeError(f"data.pad: expected a list of sequences, got {items!r:.80}.")
    if not (items := list(items)):
        raise ArgumentError("data.pad: there are no sequences to pad.")
    arrays = [_sequence(item, number) for number, item in enumerate(items)]

    # Ignore empty lists here: they have no element type and no inner shape.
    filled = {n: a for n, a in enumerate(arrays) if len(a) or hasattr(items[n], "dtype")}
    first, model = next(iter(filled.items()), (0, np.array([value])))
    for number, array in filled.items():
        if array.shape[1:] != model.shape[1:]:
            raise ShapeError(
                f"data.pad: only the first axis is padded, but sequence {first} has shape "
                f"{model.shape} and sequence {number} has {array.shape}."
            )
    longest = max(map(len, arrays))
    dtype = np.result_type(model.dtype, *{array.dtype for array in filled.values()})
    rows = np.empty((len(arrays), longest + -longest % multiple_of, *model.shape[1:]), dtype)
    _require_fit(value, dtype)
    with np.errstate(over="ignore"):
        rows.fill(value)
    for number, array in filled.items():
        rows[number, : len(array)] = array
    return batching.to_tensor(rows, None, keep_type=isinstance(items[first], Tensor))


def _sequence(item: Any, number: int) -> Any:
    try:
        array = batching.to_array(item)
    except (ValueError, TypeError):
        array = None
    if array is None or not array.ndim:
        raise ArgumentTypeError(
            f"data.pad: item {number} is not a sequence of numbers: {item!r:.80}. Pad one field "
            "at a time, as in data.pad([ids for ids, _ in items], 0)."
        )
    return array


def _require_fit(value: bool | int | float, dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biu":
        return
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= value <= high or (kind_of(value) is Kind.FLOAT and value != int(value)):
        raise ArgumentError(
            f"data.pad: the value {value} does not fit the sequences' type, {dtype}. "
            "Convert them first."
        )
