"""What a dataset is, and how its errors are reported."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

from singe.core.errors import ArgumentTypeError, OutOfRangeError, SingeError
from singe.tensor import checks


class Dataset(Protocol):
    """Items by position, from 0."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def require_dataset(name: str, dataset: object) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ArgumentTypeError(
            f"{name}: a dataset needs __len__ and __getitem__, which "
            f"{type(dataset).__name__} lacks. For an iterable, use list(...)."
        )


def position(dataset: Dataset, index: int) -> int:
    """An index into the dataset, checked and counted from the front."""
    name, count = type(dataset).__name__, len(dataset)
    index = checks.integer(name, "the index", index)
    if not -count <= index < count:
        raise OutOfRangeError(f"{name}: there is no item {index} among {count}.")
    return index % count


def origin(dataset: Dataset, index: int) -> str | None:
    """Where an item comes from, for messages, if the dataset can say more than its index."""
    describe = getattr(type(dataset), "_origin", None)
    ours = getattr(describe, "__module__", "").startswith("singe.")
    return describe(dataset, index) if describe and ours else None


class DatasetError(SingeError):
    """A dataset or a batcher raised. The original error is the cause."""

    def __init__(self, message: str) -> None:
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])


def located(error: BaseException, place: str) -> DatasetError:
    """An error that names `place`, and that handlers of the original's class still catch."""
    message = f"{place} raised {type(error).__name__}: {error}"
    # As a StopIteration or a SystemExit, it could end an epoch or the program quietly.
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        with contextlib.suppress(TypeError):  # a class that is final, or has its own __new__
            both: DatasetError = type("DatasetError", (DatasetError, type(error)), {})(message)
            vars(both).update(vars(error))
            return both
    return DatasetError(message)
