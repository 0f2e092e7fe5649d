"""Flattening the parsed pickle of a PyTorch file into tensors and plain values by path.

Any other object is left out and described, so that it never prevents reading the tensors.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from singe.config import nesting
from singe.core import tree
from singe.record import elements, limits
from singe.record.formats.pytorch import names, pickles
from singe.record.formats.pytorch.pickles import (
    GlobalName,
    PersistentId,
    PickledCall,
    PickledDict,
    Skipped,
)
from singe.record.formats.pytorch.tensors import StorageView, UnsupportedType, view_of
from singe.record.limits import Unreadable, quoted

_NUMPY_TYPE = re.compile(r"b1|[iu][1248]|f[248]")
# A pickle may refer to a part many times over, and so describe far more entries than it has bytes.
_FREE_ENTRIES = 100_000
_ENTRIES_PER_INSTRUCTION = 10
_SHORT = 1000  # characters of a string, or bits of an int
_LONGEST_KEY = 16  # items of a tuple


class _EntryBudget:
    def __init__(self, instructions: int) -> None:
        self._most = min(
            _FREE_ENTRIES + _ENTRIES_PER_INSTRUCTION * instructions, limits.HEADER_ITEMS
        )
        self._entries = self._characters = 0

    def spend(self, characters: int) -> None:
        self._entries += 1
        self._characters += characters
        if self._entries > self._most or self._characters > limits.HEADER_BYTES:
            raise _OverBudget(
                f"repeats its parts beyond the limit of {self._most:,} entries, or of "
                f"{limits.HEADER_BYTES >> 20} MiB of paths and text."
            )


class _OverBudget(Unreadable):
    pass


class PickleLeaves:
    """The leaves of a parser's next pickle, by path."""

    def __init__(self, parser: pickles.Parser) -> None:
        root = parser.parse()
        self.views: dict[str, StorageView] = {}
        self.values: dict[str, Any] = {}
        self.unreadable: dict[str, str] = {}
        self.left_out: dict[str, str] = {}
        self._holders = _holders_of_storages(root)
        self._ancestors: set[int] = set()
        self._repeated: set[str] = set()
        self._hidden_by = ""  # the first class that is left out with tensors in it
        # Parts without tensors have their own budget, so they cannot crowd out the tensors.
        self._budget = _EntryBudget(parser.instructions)
        self._plain_budget = _EntryBudget(parser.instructions)
        self._visit(root, "", 0)
        for path in self._repeated:
            self.values.pop(path, None)
        for path in self.values.keys() & (self.views.keys() | self.unreadable.keys()):
            del self.values[path]
            self.left_out[path] = f"a value with the same path as the tensor {quoted(path)}"
        if self._hidden_by and not self.views and not self.unreadable:
            raise _needs(self._hidden_by)

    def _visit(self, item: Any, path: str, depth: int) -> None:
        self._budget.spend(len(path) + (len(item) if _is_short_text(item) else 0))
        if id(item) in self._ancestors:
            self._leave_out(path, f"a value that contains itself, and so {nesting.TOO_DEEP},")
        elif depth > nesting.LIMIT:
            self._leave_out(path, f"a value that {nesting.TOO_DEEP}")
        elif _is_short(item):
            self._add_value(path, item)
        else:
            self._ancestors.add(id(item))
            try:
                if id(item) in self._holders or self._budget is self._plain_budget:
                    self._interpret(item, path, depth)
                else:
                    self._interpret_plain(item, path, depth)
            finally:
                self._ancestors.remove(id(item))

    def _interpret_plain(self, item: Any, path: str, depth: int) -> None:
        """A part without tensors is left out whole if it is too large."""
        tables: list[dict[str, Any]] = [self.views, self.values, self.unreadable, self.left_out]
        sizes = list(map(len, tables))
        budget, self._budget = self._budget, self._plain_budget
        try:
            self._interpret(item, path, depth)
        except _OverBudget:
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            self._leave_out(path, "a value that is too large or repeats its parts too often")
        finally:
            self._budget = budget

    def _interpret(self, item: Any, path: str, depth: int) -> None:
        match item:
            case int() | str():
                self._budget.spend(len(item) if isinstance(item, str) else item.bit_length() // 3)
                self._add_value(path, item)
            case PickledDict():
                self._visit_all(item.items(), path, depth)
            case list() | tuple():
                self._visit_all(enumerate(item), path, depth)
            case GlobalName(name) if names.ELEMENT_TYPE.fullmatch(name):
                self._add_value(path, name.removeprefix("torch."))
            case GlobalName(name):
                self._leave_out_object(path, name, item)
            case PickledCall():
                self._interpret_call(item, path, depth)
            case Skipped(description):
                self._leave_out(path, description)
            case _:
                self._leave_out(path, quoted(item))

    def _interpret_call(self, call: PickledCall, path: str, depth: int) -> None:
        name, entries = call.name, call.entries or PickledDict()
        match call.arguments:
            case initial if name in names.DICTS and len(initial) < 2:
                for pairs in initial:
                    self._visit_all(_pairs(pairs), path, depth)
                self._visit_all(entries.items(), path, depth)
            # An instance of any subclass of dict is read for the sake of its tensors.
            case _ if name == names.DEFAULT_DICT or id(entries) in self._holders:
                self._visit_all(entries.items(), path, depth)
            case (inner, *_) if name in names.WRAPPERS:
                self._visit(inner, path, depth + 1)
            case (GlobalName(maker), _, tuple(arguments), _) if (
                name == names.TENSOR_WITH_ATTRIBUTES
            ):
                self._add_tensor(path, maker, arguments)
            case arguments if names.SPECIAL_TENSOR.fullmatch(name):
                self._add_tensor(path, name, arguments)
            case (str(kind),) if name == "torch.device":
                self._visit(kind, path, depth + 1)
            case (str(kind), int(index)) if name == "torch.device":
                self._visit(f"{kind[:_SHORT]}:{index}", path, depth + 1)
            case (dtype, data) if name in names.NUMPY_SCALARS:
                if (number := _numpy_number(dtype, data)) is None:
                    self._leave_out(path, "a NumPy scalar that is no real number")
                else:
                    self._add_value(path, number)
            case _:
                is_array = names.NUMPY_ARRAY.fullmatch(name)
                self._leave_out_object(path, "numpy.ndarray" if is_array else name, call)

    def _visit_all(self, children: Iterable[tuple[Any, Any]], path: str, depth: int) -> None:
        for position, (key, child) in enumerate(children):
            text = _key_text(key)
            place = tree.child_path(path, f"#{position}" if text is None else text)
            if text is None and id(child) not in self._holders:
                self._budget.spend(len(place))
                self._leave_out(place, "an entry whose key cannot be in a path")
            else:
                self._visit(child, place, depth + 1)

    def _add_value(self, path: str, value: Any) -> None:
        if path in self.values:
            self._repeated.add(path)
            self.left_out[path] = f"two entries with the path {quoted(path)}"
        self.values[path] = value

    def _add_tensor(self, path: str, maker: str, arguments: tuple[Any, ...]) -> None:
        if path in self.views or path in self.unreadable:
            self.views.pop(path, None)
            self.unreadable[path] = f"two tensors with the path {quoted(path)}"
            return
        match arguments:
            case _ if maker in names.TENSORS:
                try:
                    self.views[path] = view_of(path, arguments)
                except UnsupportedType as kind:
                    self.unreadable[path] = elements.describe_unsupported(path, str(kind))
            # PyTorch uses this function only for the types that were added after bfloat16.
            case (_, _, _, _, _, _, GlobalName(dtype), *_) if maker == names.TENSOR_WITH_TYPE:
                self.unreadable[path] = elements.describe_unsupported(path, dtype)
            case _:
                self.unreadable[path] = (
                    f"{quoted(path)}, a sparse, quantized or other special tensor ({quoted(maker)})"
                )

    def _leave_out(self, path: str, description: str) -> None:
        self.left_out[path] = f"{description} at {quoted(path)}"

    def _leave_out_object(self, path: str, name: str, item: GlobalName | PickledCall) -> None:
        if not path:
            raise _needs(name)
        if id(item) in self._holders:
            self._hidden_by = self._hidden_by or name
            self._leave_out(path, f"{quoted(name)} and the tensors in it")
        else:
            self._leave_out(path, quoted(name))


def _holders_of_storages(root: Any) -> set[int]:
    """The ids of the objects that contain a storage, not counting routes through a cycle."""
    holders: set[int] = set()
    seen, finished_holders = {id(root)}, set()
    trail = [(root, _parts(root))]
    while trail:
        item, parts = trail[-1]
        for part in parts:
            if isinstance(part, PersistentId) or id(part) in finished_holders:
                holders.add(id(item))
            elif (
                isinstance(part, PickledCall | PickledDict | list | tuple) and id(part) not in seen
            ):
                seen.add(id(part))
                trail.append((part, _parts(part)))
                break
        else:
            trail.pop()
            if id(item) in holders:
                finished_holders.add(id(item))
                holders.update(id(parent) for parent, _ in trail[-1:])
    return holders


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, PickledCall):
        return iter((item.arguments, item.entries, item.items, item.state))
    if isinstance(item, PickledDict):
        return iter(item.keys_and_values[1::2])
    return iter(item if isinstance(item, list | tuple) else ())


def _key_text(key: Any) -> str | None:
    """A dict's key as a part of a path, if it has a natural spelling."""
    match key:
        case str(text) | GlobalName(text) | PickledCall(names.BYTES, (str(text), *_)):
            return text
    parts = key if isinstance(key, tuple) and len(key) <= _LONGEST_KEY else [key]
    return str(key) if all(map(_is_short, parts)) else None


def _is_short(item: Any) -> bool:
    """Whether this is None, a float, a small int or a short string."""
    if isinstance(item, int):
        return item.bit_length() <= _SHORT
    return item is None or isinstance(item, float) or _is_short_text(item)


def _is_short_text(item: Any) -> bool:
    return isinstance(item, str) and len(item) <= _SHORT


def _pairs(initial: Any) -> Iterator[tuple[Any, Any]]:
    """The pairs in a dict's constructor argument. Python 2 pickled an `OrderedDict` as a list."""
    if isinstance(initial, PickledDict):
        yield from initial.items()
        return
    for pair in initial if isinstance(initial, list) else [None]:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise limits.damaged("a dict in its pickle is malformed")
        yield pair[0], pair[1]


def _numpy_number(dtype: Any, data: Any) -> Any:
    if isinstance(data, PickledCall) and data.name == names.BYTES and data.arguments:
        data = data.arguments[0]
    match dtype, data:
        case PickledCall(
            "numpy.dtype", (str(code), *_), state=(_, "<" | ">" | "|" as order, *_)
        ), str():
            if _NUMPY_TYPE.fullmatch(code) and len(data) == int(code[1]) and max(data) <= "\xff":
                return np.frombuffer(data.encode("latin-1"), order + code).item()
    return None


def _needs(name: str) -> Unreadable:
    return Unreadable(
        f"needs {quoted(name)}, and singe runs no code from a file. It reads tensors, numbers and "
        "strings in dicts and lists. If you trust the file, load it in PyTorch and write it again "
        "with torch.save(model.state_dict(), path)."
    )
