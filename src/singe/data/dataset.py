"""The dataset protocol, the base classes of singe's datasets, and naming items in messages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from singe.core.errors import ArgumentTypeError, OutOfRangeError
from singe.tensor import checks


class Dataset(Protocol):
    """Any object with `__len__` and `__getitem__`. Indices count from 0."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class BaseDataset:
    """The base class of singe's own datasets."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        # Python's default iteration would mistake an IndexError inside an item for the end.
        return (self[index] for index in range(len(self)))


class LazyDataset(BaseDataset):
    """A dataset that computes or reads each item on access."""

    def __getitem__(self, index: int) -> Any:
        return self._item(position(self, index))

    def _item(self, index: int) -> Any:
        raise NotImplementedError

    def _origin(self, index: int) -> str:
        """Where an item comes from, for messages."""
        raise NotImplementedError


def is_dataset(value: object) -> bool:
    return hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")


def require_dataset(name: str, dataset: object) -> None:
    if not is_dataset(dataset):
        raise ArgumentTypeError(
            f"{name}: a dataset needs __len__ and __getitem__, which "
            f"{type(dataset).__name__} lacks. For an iterable, use list(...)."
        )


def require_flag(name: str, role: str, flag: object) -> bool:
    if flag not in (False, True):
        raise ArgumentTypeError(f"{name}: {role} must be True or False, got {flag!r}.")
    return bool(flag)


def position(dataset: Dataset, index: int) -> int:
    """An index into the dataset, checked and counted from the front."""
    name, count = type(dataset).__name__, len(dataset)
    index = checks.integer(name, "the index", index)
    if not -count <= index < count:
        raise OutOfRangeError(f"{name}: there is no item {index} among {count}.")
    return index % count


def origin(dataset: Dataset, index: int) -> str:
    """The file that an item comes from, or else its index in the untransformed dataset."""
    return _own_origin(dataset, index) or describe(dataset, index)


def describe(dataset: Dataset, index: int, *, with_class: bool = True) -> str:
    """An item's index, and where it comes from if the dataset can say."""
    name = f"item {index} of {type(dataset).__name__}" if with_class else f"item {index}"
    source = _own_origin(dataset, index)
    return f"{name} ({source})" if source else name


def _own_origin(dataset: Any, index: int) -> str | None:
    # Someone else's subclass may number its items differently.
    is_ours = str(getattr(type(dataset).__getitem__, "__module__", "")).startswith("singe.")
    return dataset._origin(index) if is_ours and hasattr(type(dataset), "_origin") else None
