"""The two container formats of `torch.save`.

Since PyTorch 1.6, a file is a zip archive with one pickle and a member for each storage. Before
that, it was five pickles followed by the storages, each prefixed with its size.
"""

from __future__ import annotations

import collections
import io
import math
import struct
import zlib
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, cast

import numpy as np

from singe.core.backend import Array
from singe.record import elements, limits
from singe.record.base import Contents
from singe.record.formats.pytorch import pickles
from singe.record.formats.pytorch.objects import PickleLeaves
from singe.record.formats.pytorch.tensors import Storage, StorageView, item_sizes
from singe.record.limits import Unreadable, damaged, quoted

if TYPE_CHECKING:
    import zipfile

_ZIP = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_LEGACY_VERSION = 1001
_BUFFER = 1 << 18


def recognises(start: bytes) -> bool:
    return start.startswith(_ZIP) or _LEGACY_MAGIC in start[:32]


def read(file: IO[bytes], size: int) -> Contents[Array]:
    start = file.read(32)
    file.seek(0)
    if not recognises(start):
        raise Unreadable("is damaged, or was not written by torch.save.")
    return _read_zip(file, size) if start.startswith(_ZIP) else _read_legacy(file, size)


class _StorageReader:
    """Makes the arrays of one storage at a time, so that a storage is freed once it is copied."""

    def __init__(self, leaves: PickleLeaves, file_size: int) -> None:
        self._leaves = leaves
        self._arrays: dict[StorageView, Array] = {}
        self._views: dict[str, list[StorageView]] = collections.defaultdict(list)
        self.storages: dict[str, Storage] = {}
        # The paths of a tied parameter have equal views, and share one array.
        for view in dict.fromkeys(leaves.views.values()):
            if self.storages.setdefault(view.storage.key, view.storage) != view.storage:
                raise damaged(f"the storage {quoted(view.storage.key)} has two types or sizes")
            self._views[view.storage.key].append(view)
        budget = limits.MemoryBudget(file_size)
        for key, storage in self.storages.items():
            viewed = sum(math.prod(view.shape) for view in self._views[key])
            budget.take(max(storage.size, viewed) * storage.dtype.itemsize)

    def read(self, file: IO[bytes], storage: Storage, *, swap: bool = False) -> None:
        memory = elements.read(file, f"storage {storage.key}", (storage.size,), storage.dtype)
        if swap:
            memory.view(f"u{memory.itemsize}").byteswap(inplace=True)
        views = self._views[storage.key]
        # A few slices must not keep a large storage alive.
        is_mostly_used = 2 * sum(math.prod(view.shape) for view in views) > storage.size
        for view in views:
            strides = tuple(step * memory.itemsize for step in view.strides)
            start = view.offset * memory.itemsize
            array: Array = np.ndarray(view.shape, memory.dtype, memory, start, strides)
            # An expanded tensor stays a view. Others are made contiguous for compiled code.
            if array.size <= storage.size and not (array.flags.c_contiguous and is_mostly_used):
                array = array.copy()
            self._arrays[view] = _negated(array) if view.negated else array

    def contents(self) -> Contents[Array]:
        arrays = {path: self._arrays[view] for path, view in self._leaves.views.items()}
        leaves = self._leaves
        return Contents(
            arrays,
            values=leaves.values,
            metadata=dict(leaves.values),
            foreign=True,
            left_out=leaves.left_out,
            unreadable=leaves.unreadable,
        )


def _negated(array: Array) -> Array:
    if array.dtype == bool:
        raise damaged("a tensor of bools is marked as negated")
    with np.errstate(all="ignore"):
        return np.asarray(-array)


def _read_legacy(file: IO[bytes], size: int) -> Contents[Array]:
    parser = pickles.Parser(file)
    _magic, version, _system = parser.parse(), parser.parse(), parser.parse()
    if version != _LEGACY_VERSION:
        raise damaged(f"it has the version {quoted(version)}")
    tensors = _StorageReader(PickleLeaves(parser), size)
    keys = parser.parse()
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise damaged("its list of storages is malformed")
    sizes = item_sizes(parser.persistent_ids)
    if sorted(keys) != sorted(sizes):
        raise Unreadable("is damaged, or has storages that belong to none of its tensors.")
    for key in keys:
        start, storage = file.tell(), tensors.storages.get(key)
        count = int.from_bytes(file.read(8), "little")
        end = start + 8 + count * sizes[key]
        if end > size or (storage is not None and count != storage.size):
            raise damaged(f"the storage {quoted(key)} is cut short, or has the wrong size")
        if storage is not None:
            tensors.read(file, storage)
        file.seek(end)
    if size != file.tell():
        raise damaged(f"it has {size:,} bytes, and its pickle describes {file.tell():,}")
    return tensors.contents()


def _read_zip(file: IO[bytes], size: int) -> Contents[Array]:
    import zipfile

    try:
        with zipfile.ZipFile(file) as archive:
            return _read_archive(archive, size)
    # RuntimeError is how zipfile refuses encryption and features that it lacks.
    except (
        zipfile.BadZipFile,
        EOFError,
        RuntimeError,
        ValueError,
        struct.error,
        zlib.error,
    ) as error:
        raise damaged(f"its zip archive cannot be read ({quoted(str(error))})") from error


def _read_archive(archive: zipfile.ZipFile, size: int) -> Contents[Array]:
    # All members lie in one folder, named after the file as it was first called.
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        raise Unreadable("is a zip archive, but is damaged or was not written by torch.save.")
    if "constants.pkl" in members:
        raise Unreadable(
            "is a TorchScript program, and singe runs no code from a file. Save its state_dict()."
        )
    open_member = _opener(archive, size, has_checksums=members["data.pkl"].CRC != 0)

    order = b"little"
    if "byteorder" in members:
        with open_member(members["byteorder"]) as member:
            order = member.read(20)
    if order not in (b"little", b"big"):
        raise damaged(f"it has the byte order {quoted(order)}")
    limits.check_packed_pickle(members["data.pkl"].file_size, size)
    with open_member(members["data.pkl"]) as member:
        # As a stream, since NumPy arrays may make it huge. zipfile checks the CRC at its end.
        stream = io.BufferedReader(cast("io.RawIOBase", member), _BUFFER)
        leaves = PickleLeaves(pickles.Parser(stream))
        while stream.read(_BUFFER):
            pass
    tensors = _StorageReader(leaves, size)
    for key, storage in tensors.storages.items():
        stored = members.get(f"data/{key}")
        if stored is None or stored.file_size != storage.size * storage.dtype.itemsize:
            raise damaged(f"the storage {quoted(key)} is missing, or has the wrong size")
        with open_member(stored) as member:
            tensors.read(member, storage, swap=order == b"big")
    return tensors.contents()


def _opener(
    archive: zipfile.ZipFile, size: int, *, has_checksums: bool
) -> Callable[[zipfile.ZipInfo], IO[bytes]]:
    import zipfile

    def open_member(member: zipfile.ZipInfo) -> IO[bytes]:
        # zipfile unpacks the other methods without a bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise damaged(f"{quoted(member.filename)} is packed in a way that PyTorch never uses")
        if not 0 <= member.header_offset < size:
            raise damaged(f"{quoted(member.filename)} lies outside the archive")
        # PyTorch can be told to write zero CRCs. zipfile skips its check if `CRC` is absent.
        if not has_checksums:
            del member.CRC
        return archive.open(member)

    return open_member
