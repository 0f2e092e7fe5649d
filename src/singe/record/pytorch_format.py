"""Reading what `torch.save` writes, without PyTorch.

Since PyTorch 1.6 that is a zip archive of one pickle and a member for each storage. Before, it
was five pickles and then the storages, each after its size.
"""

from __future__ import annotations

import collections
import io
import math
import struct
import zlib
from collections.abc import Callable
from typing import IO, TYPE_CHECKING

import numpy as np

from singe.core.backend import Array
from singe.record import elements, limits, pickles, pytorch_names
from singe.record.base import Contents
from singe.record.limits import Unreadable, damaged, quoted
from singe.record.pytorch_objects import Flattened, Storage, View

if TYPE_CHECKING:
    import zipfile

_ZIP = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_LEGACY_VERSION = 1001


def recognises(start: bytes) -> bool:
    return start.startswith(_ZIP) or _LEGACY_MAGIC in start[:32]


def read(file: IO[bytes], size: int) -> Contents[Array]:
    start = file.read(32)
    file.seek(0)
    if not recognises(start):
        raise Unreadable("is damaged, or was not written by torch.save.")
    return _read_zip(file, size) if start.startswith(_ZIP) else _read_legacy(file, size)


class _Tensors:
    """Makes the arrays of one storage at a time, so that a storage is freed once it is copied."""

    def __init__(self, leaves: Flattened, file_size: int) -> None:
        self._leaves = leaves
        self._arrays: dict[View, Array] = {}
        self._views: dict[str, list[View]] = collections.defaultdict(list)
        self.storages: dict[str, Storage] = {}
        # The paths of a tied parameter have equal views, and share one array.
        for view in dict.fromkeys(leaves.views.values()):
            if self.storages.setdefault(view.storage.key, view.storage) != view.storage:
                raise damaged(f"the storage {quoted(view.storage.key)} has two types or sizes")
            self._views[view.storage.key].append(view)
        allowance = limits.Allowance(file_size)
        for key, storage in self.storages.items():
            viewed = sum(math.prod(view.shape) for view in self._views[key])
            allowance.take(max(storage.size, viewed) * storage.dtype.itemsize)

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
            # An expanded tensor stays a view. Others are made dense, as compiled code wants them.
            if array.size <= storage.size and not (array.flags.c_contiguous and is_mostly_used):
                array = array.copy()
            self._arrays[view] = _negated(array) if view.negated else array

    def contents(self) -> Contents[Array]:
        arrays = {path: self._arrays[view] for path, view in self._leaves.views.items()}
        values, left_out = self._leaves.values, self._leaves.left_out.kinds
        return Contents(arrays, {}, {}, values, dict(values), foreign=True, left_out=left_out)


def _negated(array: Array) -> Array:
    if array.dtype == bool:
        raise damaged("a tensor of bools is marked as negated")
    with np.errstate(all="ignore"):
        return np.asarray(-array)


def _read_legacy(file: IO[bytes], size: int) -> Contents[Array]:
    parser = pickles.Parser(file, pytorch_names.check)
    _magic, version, _system = parser.parse(), parser.parse(), parser.parse()
    if version != _LEGACY_VERSION:
        raise damaged(f"it has the version {quoted(version)}")
    tensors = _Tensors(Flattened(parser), size)
    keys = parser.parse()
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise damaged("its list of storages is malformed")
    if sorted(keys) != sorted(tensors.storages):
        raise Unreadable("is damaged, or has storages that belong to none of its tensors.")
    storages = [tensors.storages[key] for key in keys]
    expected = file.tell() + sum(8 + storage.size * storage.dtype.itemsize for storage in storages)
    if size != expected:
        raise damaged(f"it has {size:,} bytes, and its pickle describes {expected:,}")
    for storage in storages:
        if int.from_bytes(file.read(8), "little") != storage.size:
            raise damaged(f"the storage {quoted(storage.key)} has the wrong size")
        tensors.read(file, storage)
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

    def whole(name: str) -> bytes:
        limits.check_header(members[name].file_size)
        limits.check_packed_pickle(members[name].file_size, size)
        with open_member(members[name]) as member:
            return member.read(members[name].file_size)

    order = whole("byteorder") if "byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise damaged(f"it has the byte order {quoted(order[:20])}")
    parser = pickles.Parser(io.BytesIO(whole("data.pkl")), pytorch_names.check)
    tensors = _Tensors(Flattened(parser), size)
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
        if (
            not has_checksums
        ):  # PyTorch can be told to write zeros; zipfile checks none that is absent
            del member.CRC
        return archive.open(member)

    return open_member
