"""What the pickle in a PyTorch file means: tensors as views of storages, and plain values."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from singe.config import nesting
from singe.core import dtypes, tree
from singe.core.dtypes import DType
from singe.core.ops import Shape
from singe.record import elements, limits, pickles
from singe.record import pytorch_names as names
from singe.record.limits import Unreadable, damaged, quoted
from singe.record.pickles import Call, Name, Reference

_STORAGE_TYPES = {
    "Bool": dtypes.bool_,
    "Byte": dtypes.uint8,
    "Char": dtypes.int8,
    "Short": dtypes.int16,
    "Int": dtypes.int32,
    "Long": dtypes.int64,
    "Half": dtypes.float16,
    "BFloat16": dtypes.bfloat16,
    "Float": dtypes.float32,
    "Double": dtypes.float64,
}
_NUMPY_TYPE = re.compile(r"b1|[iu][1248]|f[248]")
# A pickle may refer to a part many times over, and so describe far more entries than it has bytes.
_FREE_ENTRIES = 100_000
_ENTRIES_PER_INSTRUCTION = 10


class Storage(NamedTuple):
    key: str
    dtype: DType
    size: int
    """In elements, like offsets and strides."""


class View(NamedTuple):
    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    negated: bool


class Flattened:
    """The leaves of a parser's next pickle, by path."""

    def __init__(self, parser: pickles.Parser) -> None:
        root = parser.parse()
        self.views: dict[str, View] = {}
        self.values: dict[str, Any] = {}
        self.left_out = names.LeftOut()
        self._entries_left = _FREE_ENTRIES + _ENTRIES_PER_INSTRUCTION * parser.instructions
        self._entries = 0
        self._characters = 0
        self._visit(root, "", 0)
        self.left_out.refuse_other_calls(parser.calls)

    def _visit(self, item: Any, path: str, depth: int) -> None:
        self._count(path, item, depth)
        match item:
            case None | int() | float() | str():
                self._add(self.values, path, item)
            case dict():
                self._visit_all(item.items(), path, depth)
            case list() | tuple():
                self._visit_all(enumerate(item), path, depth)
            case Name(name) if names.ELEMENT_TYPE.fullmatch(name):
                self._add(self.values, path, name.removeprefix("torch."))
            case Call(name, arguments, entries=entries) if (
                name in names.DICTS and len(arguments) < 2
            ):
                for initial in arguments:
                    self._visit_all(_pairs(path, initial), path, depth)
                self._visit_all((entries or {}).items(), path, depth)
            case Call(names.DEFAULT_DICT, entries=entries):
                self._visit_all((entries or {}).items(), path, depth)
            case Call(name, (inner, *_)) if name in names.WRAPPERS:
                self._visit(inner, path, depth + 1)
            case Call(name, (Name(maker), _, tuple(arguments), _)) if (
                name == names.TENSOR_WITH_ATTRIBUTES
            ):
                self._visit(Call(maker, arguments), path, depth + 1)
            case Call(name, arguments) if name in names.TENSORS:
                self._add(self.views, path, _view(path, arguments))
            case Call(name, (_, _, _, _, _, _, Name(dtype), *_)) if name == names.TENSOR_WITH_TYPE:
                raise elements.lacking(path, dtype)  # it serves only the types added after bfloat16
            case Call("torch.device", (str(kind),)):
                self._visit(kind, path, depth + 1)
            case Call("torch.device", (str(kind), int(index))):
                self._visit(f"{kind}:{index}", path, depth + 1)
            case Call(name, (dtype, data)) if name in names.NUMPY_SCALARS:
                self._add(self.values, path, _numpy_scalar(path, dtype, data))
            case Name() | Call():
                self.left_out.add(path, item)
            case _:
                raise _unusable(path, item)

    def _visit_all(self, children: Iterable[tuple[object, Any]], path: str, depth: int) -> None:
        for key, child in children:
            self._visit(child, tree.child_path(path, key), depth + 1)

    def _count(self, path: str, item: Any, depth: int) -> None:
        if depth > nesting.LIMIT:
            raise limits.too_deep()
        self._entries += 1
        self._characters += len(path) + (len(item) if isinstance(item, str) else 0)
        limits.check_header(self._characters, self._entries)
        if self._entries > self._entries_left:
            raise Unreadable(
                f"repeats its parts beyond the limit of {self._entries_left:,} entries."
            )

    def _add(self, leaves: dict[str, Any], path: str, leaf: Any) -> None:
        if path in self.views or path in self.values:
            raise Unreadable(f"has two entries with the path {quoted(path)}.")
        leaves[path] = leaf


def _unusable(path: str, item: Any) -> Unreadable:
    return Unreadable(f"holds {quoted(item)} at {quoted(path)}, which singe cannot read.")


def _pairs(path: str, initial: Any) -> Iterable[tuple[str, Any]]:
    """What a dict was built from. Python 2 pickled an `OrderedDict` as a list of pairs."""
    if isinstance(initial, dict):
        yield from initial.items()
        return
    for pair in initial if isinstance(initial, list) else [None]:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise _unusable(path, initial)
        yield pickles.key_text(pair[0]), pair[1]


def _numpy_scalar(path: str, dtype: Any, data: Any) -> Any:
    if isinstance(data, Call) and data.name == names.BYTES and data.arguments:
        data = data.arguments[0]
    match dtype, data:
        case Call("numpy.dtype", (str(code), *_), state=(_, "<" | ">" | "|" as order, *_)), str():
            if _NUMPY_TYPE.fullmatch(code) and len(data) == int(code[1]) and max(data) <= "\xff":
                return np.frombuffer(data.encode("latin-1"), order + code).item()
    raise _unusable(path, dtype)


def _view(path: str, arguments: tuple[Any, ...]) -> View:
    match arguments[:4]:
        case (Reference(key), offset, sizes, tuple(strides)):
            storage, start = _storage_of(path, key)
            shape = limits.checked_shape(path, sizes)
            if len(strides) == len(shape) and all(map(limits.is_count, (offset, *strides))):
                flags = arguments[6] if len(arguments) > 6 else None
                negated = isinstance(flags, dict) and flags.get("neg") is True
                return _within_storage(path, View(storage, start + offset, shape, strides, negated))
    raise damaged(f"the tensor {quoted(path)} is not described as PyTorch does it")


def _within_storage(path: str, view: View) -> View:
    # Nothing is read through the offset of an empty tensor, or the stride of an axis of one.
    if 0 in view.shape:
        return view._replace(offset=0, strides=(0,) * len(view.shape))
    axes = [
        (size, step if size > 1 else 0) for size, step in zip(view.shape, view.strides, strict=True)
    ]
    if view.offset + sum((size - 1) * step for size, step in axes) >= view.storage.size:
        raise damaged(f"the tensor {quoted(path)} reaches beyond its storage")
    return view._replace(strides=tuple(step for _, step in axes))


def _storage_of(path: str, key: Any) -> tuple[Storage, int]:
    """A storage, wherever it lay, and the offset of the part of it that is meant."""
    match key:
        case ("storage", Name(name), str(label), _, size, *rest) if kind := names.STORAGE.fullmatch(
            name
        ):
            if kind[1] not in _STORAGE_TYPES:
                raise elements.lacking(path, kind[1])
            part = rest[0] if rest else None  # before PyTorch 1.0, (key, offset, size)
            start = part[1] if isinstance(part, tuple) and len(part) == 3 else 0
            if limits.is_count(size) and limits.is_count(start):
                return Storage(label, _STORAGE_TYPES[kind[1]], size), start
    raise damaged(f"the storage of {quoted(path)} is not described as PyTorch does it")
