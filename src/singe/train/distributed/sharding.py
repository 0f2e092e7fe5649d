"""Splits a collated batch into shards, and joins the outputs of shards."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from singe.core import tree
from singe.core.errors import ArgumentTypeError, ShapeError
from singe.data.loader.epoch import ProcessShards
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, movement
from singe.train.step import batches
from singe.transforms.jit.flatten import Flattenable

_ADVICE = "Use a data.DataLoader, whose batcher is given each shard's items."


def cut(batch: Any, split: ProcessShards) -> list[Any]:
    """This process's shards of a whole batch. An empty shard is None."""
    lengths = {path: len(x) for path, x in _arrays(batch, "batch") if x.ndim}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{path} has {length}" for path, length in lengths.items())
        raise ShapeError(
            f"Learner: a batch is split along the first axis of its tensors, but {found} rows. "
            f"{_ADVICE}"
        )
    if not lengths and not isinstance(batch, list):
        raise ArgumentTypeError(f"Learner: the batch holds no tensor to split it by. {_ADVICE}")
    rows = next(iter(lengths.values())) if lengths else len(batch)
    if not rows:  # the step must still see it, as it would on one device
        return [batch if part == 0 else None for part in split.parts]
    return [_rows(batch, rows, at) if at.stop > at.start else None for at in split.spans(rows)]


def fingerprint(batch: Any) -> list[int]:
    tensors = (creation.tensor(x, device="numpy") for _, x in _arrays(batch, "batch"))
    return [zlib.crc32(x._read().tobytes()) for x in tensors]


def joined(
    values: Sequence[Any],
    device: str,
    otherwise: Callable[[str, Sequence[Any]], Any] = lambda _, values: values[0],
    path: str = "",
) -> Any:
    """Concatenate the shards' tensors and lists. `otherwise` gets any other values, by path."""
    first = values[0]
    for kind in (Tensor, np.ndarray):
        if all(isinstance(x, kind) and x.ndim and x.shape[1:] == first.shape[1:] for x in values):
            if kind is np.ndarray:
                return np.concatenate(values)
            return movement.concat([x.to(device) for x in values])
    if all(is_column(x) for x in values):
        return type(first)(itertools.chain(*values))
    parts = [part for x in values if not isinstance(x, Flattenable) and (part := tree.split(x))]
    if len(parts) < len(values) or any(form != parts[0][0] for form, _ in parts):
        return otherwise(path, values)
    form, columns = parts[0][0], zip(*(children for _, children in parts), strict=True)
    pairs = zip(form.keys, columns, strict=True)
    return form.join([joined(x, device, otherwise, tree.child_path(path, k)) for k, x in pairs])


def is_column(value: Any) -> bool:
    """Whether it has an entry for each item. PyTorch's loaders put strings in a tuple."""
    if type(value) is tuple:
        return all(isinstance(x, str) for x in value)
    return isinstance(value, list) and not batches.holds_arrays(value)


def without_rows(value: Any) -> Any:
    """`value` with zero rows, as an empty shard would have it."""
    if isinstance(value, Tensor):
        return value[:0] if value.ndim else value
    if isinstance(value, list) and not batches.holds_arrays(value):
        return []
    parts = None if isinstance(value, Flattenable) else tree.split(value)
    return value if parts is None else parts[0].join([without_rows(x) for x in parts[1]])


def _arrays(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if batches.is_array(value):
        yield path, value
    elif parts := _opened(value):
        for key, child in zip(parts[0].keys, parts[1], strict=True):
            yield from _arrays(child, tree.child_path(path, key))


def _rows(value: Any, rows: int, span: slice) -> Any:
    if getattr(value, "ndim", 0):  # an array, perhaps of text
        return value[span] if len(value) == rows else value
    if type(value) in (list, tuple) and len(value) == rows and not batches.holds_arrays(value):
        return value[span]
    parts = _opened(value)
    return value if parts is None else parts[0].join([_rows(x, rows, span) for x in parts[1]])


def _opened(value: Any) -> tuple[tree.Form, Any] | None:
    return None if isinstance(value, Flattenable) else batches.split(value)
