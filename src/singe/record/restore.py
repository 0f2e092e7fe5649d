"""Filling a value with a record's contents."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from singe.config import Config, schema
from singe.core import callsite, tree
from singe.core.backend import Array
from singe.core.errors import ArgumentTypeError, DTypeError, FormatError, SingeError
from singe.core.ids import ParamId
from singe.module import Module, Param
from singe.record import elements, leaves, mappings
from singe.record.base import Contents, Record
from singe.record.leaves import RecordedLeaf
from singe.record.renaming import Rename, Renaming
from singe.tensor.base import Tensor, adopt

T = TypeVar("T")

_PLAIN = "a number, a string or None"


class UnreadableEntryError(FormatError, DTypeError):
    """A record does not fit, and has an entry of a type that singe cannot hold.

    Programs written for singe 0.1 expect a `DTypeError` from `from_record`, and a `FormatError`
    from `load`.
    """


class _EntryMismatch(Exception):
    """The reason why an entry of the record cannot replace a leaf."""


@callsite.returns_new_value("model = singe.from_record(record, like=model)")
def from_record(
    record: Mapping[str, Any], like: T, *, strict: bool = True, rename: Rename | None = None
) -> T:
    """`like` with the contents of a `Record`, or of any mapping from path to array.

    The arguments are those of `load`.
    """
    if isinstance(record, Record):
        contents = dataclasses.replace(record._contents, arrays=dict(record._contents.arrays))
        return restore(contents, record._source, like, strict, Renaming(rename))
    return restore(mappings.contents_of(record), "the record", like, strict, Renaming(rename))


def restore(contents: Contents[Array], name: str, like: T, strict: bool, renaming: Renaming) -> T:
    """Fill `like`. This empties `contents.arrays`, so each array is freed once it is converted."""
    if isinstance(like, type | Record):
        found = "a Record" if isinstance(like, Record) else f"the class {like.__name__}"
        raise ArgumentTypeError(f"like= takes a value to fill, such as a new model, not {found}.")
    wanted = leaves.recorded(like)
    # When loading a module, ignore the numbers that PyTorch users save beside a state dict.
    values = {} if contents.foreign and isinstance(like, Module) else contents.values
    stored = [*contents.arrays, *contents.unreadable, *values, *contents.ids]
    sources, dropped = renaming.apply(dict.fromkeys(stored))

    restorer = _Restorer(contents, sources)
    restorer.fill(wanted)
    missing = [
        path
        for path, leaf in wanted.items()
        if path not in restorer.filled
        and path not in sources
        and path not in dropped
        and not renaming.drops(path)
        and _is_required(contents, leaf.value)
    ]
    extra = [path for path in sources if path not in wanted]
    problems = [
        f"{kind}: {', '.join(map(_shown, paths))}"
        for kind, paths in (("missing", missing), ("extra", extra))
        if paths
    ]
    if restorer.mismatches or (problems and (strict or not restorer.filled)):
        if not restorer.filled and not restorer.mismatches:
            problems.append(f"No path matches. {_advice(missing, extra)}")
        lines = "".join(f"\n  {line}" for line in restorer.mismatches + problems)
        has_unreadable = not contents.unreadable.keys().isdisjoint(sources.values())
        error = UnreadableEntryError if has_unreadable else FormatError
        raise error(f"{name} does not fit this {type(like).__name__}:{lines}")
    if problems:
        callsite.warn(f"{name} was loaded in part; {'; '.join(problems)}")
    return tree.map_leaves(like, restorer.filled.get, stop=Config)


def _is_required(contents: Contents[Array], leaf: Any) -> bool:
    """Whether it is an error for the record to lack this leaf.

    Other programs write no ids or configs, and often only arrays.
    """
    if not contents.foreign or leaves.is_array(leaf):
        return True
    return bool(contents.values) and leaf is not None and _kind_of(leaf) == _PLAIN


def _shown(path: str) -> str:
    return (path or "(the whole value)") if path.isprintable() else repr(path)


def _advice(missing: list[str], extra: list[str]) -> str:
    """Suggest a `rename`. Usually the record's paths have a prefix, such as `module.`."""
    printable = [path for path in extra if path.isprintable()]
    for ending in missing[:1]:
        for path in printable:
            if path.endswith(f".{ending}"):
                prefix = path.removesuffix(ending)
                # A checkpoint has an optimizer beside the model, which would still be extra.
                others = (_diverging_prefix(other, prefix) for other in printable)
                rules = [f'r"^{start}": None' for start in dict.fromkeys(filter(None, others))]
                rules.append(f'r"^{re.escape(prefix)}": ""')
                return f"Try rename={{{', '.join(rules)}}}."
    return "rename= can change those of the record."


def _diverging_prefix(path: str, prefix: str) -> str:
    """A regex for `path` up to its first part that differs from `prefix`, or "" if none does."""
    parts = [] if path.startswith(prefix) else path.split(".")
    for count in range(1, len(parts) + 1):
        start = ".".join(parts[:count])
        if not prefix.startswith(f"{start}."):
            return re.escape(start) + (r"\." if count < len(parts) else "$")
    return ""


class _Restorer:
    """Makes the new leaf for every path that the record supplies."""

    def __init__(self, contents: Contents[Array], sources: dict[str, str]) -> None:
        self._contents = contents
        self._sources = sources
        self._taken_ids: set[tuple[str | None, str]] = set()
        self.filled: dict[str, Any] = {}
        self.mismatches: list[str] = []

    def fill(self, wanted: dict[str, RecordedLeaf]) -> None:
        groups: dict[object, list[str]] = collections.defaultdict(list)
        for path, leaf in wanted.items():
            groups[id(leaf.value) if leaves.has_id(leaf.value) else path].append(path)
        for paths in groups.values():
            if self._agree(paths):
                self._fill_tie(paths, wanted[paths[0]])
                continue
            # One model may stand in for several, as in like={"last": model, "best": model}.
            by_module = collections.defaultdict(list)
            for path in paths:
                by_module[wanted[path].module].append(path)
            for tie in by_module.values():
                if self._agree(tie):
                    self._fill_tie(tie, wanted[tie[0]])
                else:
                    self.mismatches.append(
                        f"{' and '.join(tie)}: tied here, but stored differently"
                    )

    def _agree(self, paths: list[str]) -> bool:
        """Whether the record has at most one parameter for all these paths."""
        stored = [self._sources[path] for path in paths if path in self._sources]
        if len(stored) < 2:
            return True
        first, *others = (self._contents.arrays.get(source) for source in stored)
        return len({self._contents.ids.get(source) for source in stored}) == 1 and all(
            first is not None and other is not None and elements.same_bits(other, first)
            for other in others
        )

    def _fill_tie(self, paths: list[str], leaf: RecordedLeaf) -> None:
        """Put one new leaf at all these paths. The record needs to have only one of them."""
        path = next((path for path in paths if path in self._sources), None)
        if path is None:
            return
        try:
            self.filled |= dict.fromkeys(paths, self._new_leaf(self._sources[path], leaf))
        except _EntryMismatch as mismatch:
            self.mismatches.append(f"{_shown(path)}: {mismatch}")
        for path in self._sources.keys() & paths:
            self._contents.arrays.pop(self._sources[path], None)

    def _new_leaf(self, source: str, leaf: RecordedLeaf) -> Any:
        contents, old = self._contents, leaf.value
        if source in contents.unreadable:
            raise _EntryMismatch(f"found {contents.unreadable[source]}")
        if source in contents.arrays:
            found = "an array"
        elif source in contents.values:
            found = _kind_of(contents.values[source])
        else:
            found = "an id"
        if contents.foreign and (found, _kind_of(old)) == ("an array", _PLAIN):
            return _number(contents.arrays[source])
        if found != _kind_of(old):
            raise _EntryMismatch(f"expected {_kind_of(old)}, found {found}")

        if isinstance(old, Tensor):
            array = _converted(contents.arrays[source], old.shape, old.dtype.numpy)
            key, settings = old._metadata()
            if leaves.has_id(old):
                key = self._id_for(source, leaf) or key
            kind = Param if old._holds_history else type(old)
            return kind._from_metadata(adopt(array, old.device), key, settings)
        if isinstance(old, np.ndarray):
            return _converted(contents.arrays[source], old.shape, old.dtype).copy()
        if isinstance(old, ParamId):
            return ParamId(contents.ids[source])
        if isinstance(old, Config):
            try:
                return schema.from_table(type(old), contents.values[source], type(old).__name__)
            except (SingeError, TypeError, ValueError) as error:
                raise _EntryMismatch(error) from error
        return contents.values[source]

    def _id_for(self, source: str, leaf: RecordedLeaf) -> ParamId | None:
        stored = self._contents.ids.get(source)
        if stored is None:
            return None
        # A stored tie, loaded into separate parameters, must not leave them with one id.
        origin = self._contents.ties.get(source, source)
        if (leaf.module, origin) in self._taken_ids:
            return ParamId.fresh()
        self._taken_ids.add((leaf.module, origin))
        return ParamId(stored)


def _kind_of(value: Any) -> str:
    if leaves.is_array(value):
        return "an array"
    if isinstance(value, ParamId):
        return "an id"
    if isinstance(value, Config | dict):
        return "a config"
    if value is None or isinstance(value, int | float | str | np.generic):
        return _PLAIN
    return f"a {type(value).__name__}"


def _number(array: Array) -> Any:
    if array.ndim:
        raise _EntryMismatch(f"expected {_PLAIN}, found an array")
    return array.item()


def _converted(array: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if array.shape != shape:
        raise _EntryMismatch(f"expected shape {shape}, found {array.shape}")
    try:
        return array if array.dtype == dtype else elements.converted(array, dtype)
    except elements.DoesNotFit as value:
        raise _EntryMismatch(f"its {array.dtype} value {value} does not fit {dtype}") from None
