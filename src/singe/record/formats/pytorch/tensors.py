"""How the pickle in a PyTorch file describes a tensor: as a view of a storage."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import Shape
from singe.record import limits
from singe.record.formats.pytorch import names
from singe.record.formats.pytorch.pickles import GlobalName, PersistentId, PickledDict
from singe.record.limits import damaged, quoted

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
_ITEM_SIZES = {kind: dtype.itemsize for kind, dtype in _STORAGE_TYPES.items()} | {
    **dict.fromkeys(("Untyped", "QInt8", "QUInt8", "QUInt4x2", "QUInt2x4"), 1),
    "QInt32": 4,
    "ComplexFloat": 8,
    "ComplexDouble": 16,
}


class Storage(NamedTuple):
    key: str
    dtype: DType
    size: int
    """In elements, like offsets and strides."""


class StorageView(NamedTuple):
    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    negated: bool


class UnsupportedType(Exception):
    """Raised with the name of an element type that singe lacks."""


def item_sizes(persistent_ids: Iterable[PersistentId]) -> dict[str, int]:
    """The element size in bytes of every storage, including storages that are not read."""
    sizes = {}
    for persistent_id in persistent_ids:
        match persistent_id.key:
            case ("storage", GlobalName(name), str(key), *_):
                if (kind := names.STORAGE.fullmatch(name)) and kind[1] in _ITEM_SIZES:
                    sizes[key] = _ITEM_SIZES[kind[1]]
    return sizes


def view_of(path: str, arguments: tuple[Any, ...]) -> StorageView:
    match arguments[:4]:
        case (PersistentId(key), offset, sizes, tuple(strides)):
            storage, start = _storage_of(path, key)
            shape = limits.checked_shape(path, sizes)
            if len(strides) == len(shape) and all(map(limits.is_count, (offset, *strides))):
                flags = arguments[6] if len(arguments) > 6 else None
                negated = isinstance(flags, PickledDict) and ("neg", True) in flags.items()
                return _within_storage(
                    path, StorageView(storage, start + offset, shape, strides, negated)
                )
    raise damaged(f"the tensor {quoted(path)} is not described as PyTorch does it")


def _within_storage(path: str, view: StorageView) -> StorageView:
    # The offset of an empty tensor and the stride of an axis of size 1 are unused, so zero them.
    if 0 in view.shape:
        return view._replace(offset=0, strides=(0,) * len(view.shape))
    axes = [
        (size, step if size > 1 else 0) for size, step in zip(view.shape, view.strides, strict=True)
    ]
    if view.offset + sum((size - 1) * step for size, step in axes) >= view.storage.size:
        raise damaged(f"the tensor {quoted(path)} reaches beyond its storage")
    return view._replace(strides=tuple(step for _, step in axes))


def _storage_of(path: str, key: Any) -> tuple[Storage, int]:
    """The storage that a persistent id names, ignoring its device, and an offset into it."""
    match key:
        case ("storage", GlobalName(name), str(label), _, size, *rest) if (
            kind := names.STORAGE.fullmatch(name)
        ):
            if kind[1] not in _STORAGE_TYPES:
                raise UnsupportedType(kind[1])
            part = rest[0] if rest else None  # before PyTorch 1.0, (key, offset, size)
            start = part[1] if isinstance(part, tuple) and len(part) == 3 else 0
            if limits.is_count(size) and limits.is_count(start):
                return Storage(label, _STORAGE_TYPES[kind[1]], size), start
    raise damaged(f"the storage of {quoted(path)} is not described as PyTorch does it")
