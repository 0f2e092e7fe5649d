"""What a dataset is, and how its errors are reported."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

from singe.core.errors import SingeError


class Dataset(Protocol):
    """Items by position, from 0."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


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
