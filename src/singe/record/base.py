"""`Record`: what a file holds, whatever its format."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from singe.core.backend import Array
from singe.core.errors import ArgumentTypeError
from singe.tensor import creation
from singe.tensor.base import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """A value taken apart. Everything but `metadata` is keyed by path."""

    arrays: dict[str, Array]
    """Never to be changed. The paths of a tie share one array."""
    ids: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of parameters and running state, and of leaves that are ids themselves."""
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    """From each later path of a tied parameter to its first."""
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Numbers, strings and None as they are, and configs as tables."""
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    foreign: bool = False
    """Whether this came from elsewhere, and so can hold nothing but arrays."""


class Record(Mapping[str, Tensor]):
    """A mapping from path to tensor. `singe.load` and `singe.to_record` make one."""

    __slots__ = ("_contents", "_source")
    _contents: Contents
    _source: str

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        raise ArgumentTypeError("Record(...) makes no record. Use singe.to_record(value).")

    @classmethod
    def _of(cls, contents: Contents, source: str = "the record") -> Record:
        self = object.__new__(cls)
        self._contents = contents
        self._source = source
        return self

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given to `save` as `metadata`, or a foreign file's own."""
        return copy.deepcopy(self._contents.metadata)

    def __getitem__(self, path: str) -> Tensor:
        return creation.adopt(self._contents.arrays[path])

    def __contains__(self, path: object) -> bool:
        return path in self._contents.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.arrays)

    def __len__(self) -> int:
        return len(self._contents.arrays)

    def __repr__(self) -> str:
        return f"Record({len(self)} tensors)"
