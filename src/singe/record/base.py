"""`Record`: the contents of a file, independent of its format."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from singe.core.backend import Array
from singe.core.errors import ArgumentTypeError, FormatError
from singe.tensor.base import Tensor, adopt

A = TypeVar("A")
B = TypeVar("B")


@dataclasses.dataclass(frozen=True, eq=False)
class Contents(Generic[A]):
    """A flattened value. Every dict but `metadata` is keyed by path."""

    arrays: dict[str, A]
    """Read-only. All paths of a tied parameter share one array."""
    ids: dict[str, str] = dataclasses.field(default_factory=dict)
    """The ids of parameters and running state, and any leaves that are ids themselves."""
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    """Maps each later path of a tied parameter to its first path."""
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Numbers, strings and None as they are, and configs as tables."""
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    foreign: bool = False
    """Whether another program wrote this, in which case it holds no ids and no configs."""
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    """Descriptions of the objects that a file holds beside its tensors and plain values."""
    unreadable: dict[str, str] = dataclasses.field(default_factory=dict)
    """Descriptions of tensors that singe cannot represent. Asking for one is an error."""

    def map(self, change: Callable[[str, A], B]) -> Contents[B]:
        """Apply `change(path, array)` to each array. Tied paths still share one result."""
        changed = {path: change(path, array) for path, array in self.untied().items()}
        arrays = {path: changed[self.ties.get(path, path)] for path in self.arrays}
        return Contents(arrays, self.ids, self.ties, self.values, self.metadata, self.foreign)

    def untied(self) -> dict[str, A]:
        """Each array once, under its first path."""
        return {path: array for path, array in self.arrays.items() if path not in self.ties}


class Record(Mapping[str, Tensor]):
    """A mapping from path to tensor. `singe.load` and `singe.to_record` make one."""

    __slots__ = ("_contents", "_source")
    _contents: Contents[Array]
    _source: str

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        raise ArgumentTypeError("Record(...) makes no record. Use singe.to_record(value).")

    @classmethod
    def _of(cls, contents: Contents[Array], source: str = "the record") -> Record:
        self = object.__new__(cls)
        self._contents = contents
        self._source = source
        return self

    @property
    def metadata(self) -> dict[str, Any]:
        """The `metadata` that was passed to `save`, or the metadata that another program wrote."""
        return copy.deepcopy(self._contents.metadata)

    def __getitem__(self, path: str) -> Tensor:
        if path in self._contents.unreadable:
            raise FormatError(f"{self._source} holds {self._contents.unreadable[path]}.")
        return adopt(self._contents.arrays[path])

    def __contains__(self, path: object) -> bool:
        return path in self._contents.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.arrays)

    def __len__(self) -> int:
        return len(self._contents.arrays)

    def __repr__(self) -> str:
        return f"Record({len(self)} tensors)"
