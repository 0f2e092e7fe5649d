"""Reads batches from a `DataLoader` or from any iterable with a length."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from singe.core import dtypes, tree
from singe.core.backend import Array
from singe.core.callsite import warn
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.data import ArrayDataset, DataLoader
from singe.data.dataset import BaseDataset
from singe.data.loader.epoch import ProcessShards
from singe.data.transforms import Subset
from singe.module import Module
from singe.tensor import precision
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.transforms.jit.flatten import Flattenable

Loader = DataLoader | Iterable[Any]

_NOT_LOADERS = (str, bytes, os.PathLike, Mapping, Set, Tensor, np.ndarray, BaseDataset)
_ONLY_TENSORS = frozenset([Tensor])
_SAMPLED = 32


class Batches:
    def __init__(self, role: str, loader: Loader) -> None:
        self.role = role
        self._loader = loader
        self._count = _checked_length(role, loader)
        self._warns_of_float32 = False

    def warn_if_rounded_for(self, model: Module) -> None:
        """Warn at the next batch if the loader rounds float64 items for a float64 model."""
        if not isinstance(self._loader, DataLoader) or dtypes.default_float() is dtypes.float64:
            return
        dataset = self._loader.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        may_round = type(dataset) is not ArrayDataset or dataset._rounds()
        self._warns_of_float32 = may_round and _holds(model.parameters(), dtypes.float64)

    def __len__(self) -> int:
        return self._count

    def settings(self) -> dict[str, Any]:
        """The settings that determine the batches, as JSON values."""
        if isinstance(self._loader, DataLoader):
            return self._loader._settings()
        size = getattr(self._loader, "batch_size", None)
        return {"batches": self._count, "batch_size": size if isinstance(size, int) else None}

    def items(self, number: int) -> int | None:
        """The number of items that a custom batcher receives for batch `number`, from 1.

        None if the count should be read from the batch's tensors: with the default batcher, or when
        each item is already a batch.
        """
        loader = self._loader
        if not isinstance(loader, DataLoader) or loader.batcher is None or loader.batch_size == 1:
            return None
        return min(loader.batch_size, len(loader.dataset) - (number - 1) * loader.batch_size)

    def epoch(self, number: int, start: int = 0) -> Generator[Any, None, None]:
        """The batches of an epoch, without the first `start`."""
        if isinstance(self._loader, DataLoader):
            batches = self._loader.epoch(number, start=start)
        else:
            batches = (batch for batch in itertools.islice(self._loader, start, None))
        yield from self._counted(batches, number, start)

    def shards(
        self, number: int, start: int, own: ProcessShards
    ) -> Generator[Any, None, None] | None:
        """Like `epoch`, but yields lists of shards. None if the loader cannot load shards."""
        loader = self._loader
        if not isinstance(loader, DataLoader) or type(loader).epoch is not DataLoader.epoch:
            return None
        return self._counted(loader._load(number, start, own), number, start)

    @property
    def is_weighted(self) -> bool:
        return isinstance(self._loader, DataLoader) and self._loader._weights is not None

    def order_by_length(self, number: int) -> Array | None:
        """The indices of an epoch's items as they come, if the loader groups them by length."""
        loader = self._loader
        if not isinstance(loader, DataLoader) or loader._lengths is None:
            return None
        return loader._order(number)

    def sample(self) -> tuple[Any, ...]:
        """A sample for comparing datasets across processes, taken without running user code."""
        assert isinstance(self._loader, DataLoader)
        dataset = self._loader.dataset
        positions = np.linspace(0, len(dataset) - 1, _SAMPLED).astype(np.int64)
        while type(dataset) is Subset:
            positions, dataset = dataset.indices[positions], dataset.dataset
        if type(dataset) is ArrayDataset:
            return positions, dataset._batch(positions, "numpy")
        return (positions,)

    def _counted(
        self, batches: Generator[Any, None, None], number: int, start: int
    ) -> Generator[Any, None, None]:
        done = start
        with contextlib.closing(batches):
            for done, batch in enumerate(batches, start + 1):
                if done > self._count:
                    break
                if self._warns_of_float32:
                    self._warns_of_float32 = False
                    _warn_of_float32(self.role, batch)
                yield batch
        if done != self._count:
            raise ArgumentError(
                f"Learner: {self.role} had the length {self._count}, but gave "
                f"{'more' if done > self._count else 'fewer'} batches in epoch {number}."
            )


def with_tensors(batch: Any, device: str, move: bool) -> Any:
    """Convert foreign arrays in the batch to tensors on `device`. `move` also moves tensors.

    Arrays that conversion would round are left for `jit` or `call_uncompiled` to convert.
    """
    if not move and is_only_tensors(batch):
        return batch
    if isinstance(batch, Tensor):
        return batch.to(device) if move else batch
    if is_array(batch):
        array = creation.to_array(batch)
        return array if precision.is_rounded(array) else creation.tensor(array, device=device)
    if not holds_arrays(batch):
        return batch
    parts = split(batch)
    assert parts is not None
    return parts[0].join([with_tensors(child, device, move) for child in parts[1]])


def call_uncompiled(function: Callable[..., Any], batch: Any, device: str, *state: Any) -> Any:
    """Call a step on the result of `with_tensors`, with the same precision rules as `jit`."""
    if is_only_tensors(batch):
        return function(batch, *state)

    def convert(_: str, leaf: Any) -> Any:
        return (
            precision.array_argument(creation.tensor(leaf, device=device))
            if precision.is_rounded(leaf)
            else leaf
        )

    with precision.uncompiled_call(batch, Flattenable):
        if any(precision.is_rounded(leaf) for _, leaf in tree.walk(batch, Flattenable)):
            batch = tree.map_leaves(batch, convert, Flattenable)
        return function(batch, *state)


def length(batch: Any, items: int | None) -> int:
    """The default `count` of a batch. `items` comes from `Batches.items`."""
    lengths = [
        leaf.shape[0] for _, leaf in tree.walk(batch) if isinstance(leaf, Tensor) and leaf.ndim
    ]
    # A batcher may keep ragged items in a list, or put their concatenated tokens first.
    if items is not None and (
        not lengths or items in lengths or (isinstance(batch, list) and len(batch) == items)
    ):
        return items
    if lengths:
        return lengths[0]
    if isinstance(batch, list):
        return len(batch)
    raise ArgumentTypeError(
        "Learner: the batch holds no tensor to take its length from. Give Output a count=."
    )


def first_length(batch: Any) -> int | None:
    """That of the batch's first tensor or array with an axis."""
    leaves = (leaf for _, leaf in tree.walk(batch))
    return next((leaf.shape[0] for leaf in leaves if is_array(leaf) and leaf.ndim), None)


def is_only_tensors(batch: Any) -> bool:
    """A fast check for the common case: a flat tuple or dict of tensors."""
    if type(batch) is tuple:
        return _ONLY_TENSORS.issuperset(map(type, batch))
    return type(batch) is dict and _ONLY_TENSORS.issuperset(map(type, batch.values()))


def holds_arrays(value: Any) -> bool:
    if isinstance(value, str):
        return False
    if is_array(value):
        return True
    parts = split(value)
    return parts is not None and any(map(holds_arrays, parts[1]))


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUSMm"
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.generic)


def split(value: Any) -> tuple[tree.Form, Any] | None:
    # A tokenizer's result is a mapping, but not a dict.
    is_other_mapping = isinstance(value, Mapping) and not isinstance(value, dict)
    return tree.split(dict(value) if is_other_mapping else value)


def _holds(value: Any, dtype: dtypes.DType) -> bool:
    return any(isinstance(x, Tensor) and x.dtype is dtype for _, x in tree.walk(value))


def _warn_of_float32(role: str, batch: Any) -> None:
    if _holds(batch, dtypes.float32):
        warn(
            f"Learner: the model is float64, but {role} gives float32 batches, in which any "
            "float64 items are rounded. Call singe.set_default_dtype(singe.float64) first."
        )


def _checked_length(role: str, loader: Any) -> int:
    def refusal(problem: str) -> Exception:
        return ArgumentTypeError(
            f"Learner: {role} must be a data.DataLoader, or batches with a length that can be "
            f"iterated again for each epoch, but this {type(loader).__name__} {problem}"
        )

    if isinstance(loader, Iterator):
        raise refusal("can be iterated only once. Use list(...).")
    if isinstance(loader, _NOT_LOADERS) or is_array(loader) or not isinstance(loader, Iterable):
        raise refusal("holds no batches. Use data.DataLoader(dataset, batch_size).")
    try:
        count = len(loader)  # type: ignore[arg-type]
    except TypeError as error:
        raise refusal("has no length.") from error
    if not count:
        cause = ""
        if isinstance(loader, DataLoader):
            cause = (
                f": it has {len(loader.dataset)} items, batch_size={loader.batch_size} and "
                f"drop_last={loader.drop_last}"
            )
        raise ArgumentError(f"Learner: {role} gives no batch{cause}.")
    return count
