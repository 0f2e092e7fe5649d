"""Flattening a value into a record."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from singe.config import Config, json_text, plain
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ArgumentTypeError, DTypeError
from singe.core.ids import ParamId
from singe.record import leaves
from singe.record.base import Contents, Record
from singe.tensor.base import Tensor

TensorOrArray = Tensor | Array


def to_record(value: Any) -> Record:
    """A value as a `Record` in memory, with the same contents that `save` would write."""
    if isinstance(value, Record):
        return value
    return Record._of(capture(value).map(_snapshot))


def _snapshot(_: str, held: TensorOrArray) -> Array:
    if isinstance(held, Tensor):
        return held._read()
    return held.astype(dtypes.from_numpy(held.dtype).numpy, order="C")


def capture(value: Any) -> Contents[TensorOrArray]:
    """Flatten a value, without copying its tensors or fetching them from their device."""
    if isinstance(value, Record):
        for description in value._contents.unreadable.values():
            raise DTypeError(
                f"{value._source} holds {description}, so a copy would not be whole. To save the "
                "other tensors, pass dict(record)."
            )
        return value._contents.map(lambda _, array: array)
    contents: Contents[TensorOrArray] = Contents({})
    first_paths: dict[int, str] = {}
    for path, (leaf, _) in leaves.recorded(value).items():
        if leaves.has_id(leaf):
            contents.ids[path] = str(leaf._metadata()[0])
            first = first_paths.setdefault(id(leaf), path)
            if first != path:
                contents.ties[path] = first
        if isinstance(leaf, Tensor):
            contents.arrays[path] = leaf._alias()  # stays valid if the leaf is donated
        elif isinstance(leaf, np.ndarray):
            contents.arrays[path] = _checked(leaf, path)
        elif isinstance(leaf, ParamId):
            contents.ids[path] = str(leaf)
        else:
            contents.values[path] = _plain(leaf, path)
    return contents


def with_metadata(
    contents: Contents[TensorOrArray], metadata: Mapping[str, Any] | None
) -> Contents[TensorOrArray]:
    if metadata is None:
        return contents
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise ArgumentTypeError(f"save: metadata must be a dict with str keys, got {metadata!r}.")
    try:
        text = json.dumps(dict(metadata), default=_python_scalar)
        table = json.loads(text, object_pairs_hook=json_text.unique_keys)
    except (RecursionError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"save: metadata must fit JSON: {error}.") from error
    return dataclasses.replace(contents, metadata=table)


def _python_scalar(value: Any) -> Any:
    if isinstance(value, np.generic | Tensor) and value.ndim == 0:
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


def _checked(array: Array, path: str) -> Array:
    try:
        dtypes.from_numpy(array.dtype)
    except DTypeError as error:
        raise DTypeError(f"cannot record the array at {path!r}: {error}") from None
    if hasattr(array, "mask"):
        raise ArgumentTypeError(f"cannot record the masked array at {path!r}. Use its .filled().")
    return np.asarray(array)


def _plain(leaf: Any, path: str) -> Any:
    if isinstance(leaf, Config):
        return plain.from_config(leaf, tagged=True)
    if isinstance(leaf, np.generic):
        leaf = leaf.item()
    if leaf is None or type(leaf) in (bool, int, float, str):
        return leaf
    raise ArgumentTypeError(
        f"cannot record {f'{path!r}, which is ' if path else ''}a {type(leaf).__name__}. A record "
        "holds modules, optimizers, tensors, arrays, configs, numbers, strings and None."
    )
