"""Which format a file has, by its ending and its first bytes."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Callable
from typing import IO, NamedTuple

from singe.core import callsite, signatures
from singe.core.backend import Array
from singe.core.errors import ArgumentError, FileError, FormatError
from singe.record.base import Contents
from singe.record.formats import safetensors
from singe.record.formats.json import document
from singe.record.formats.pytorch import archive
from singe.record.limits import Unreadable
from singe.record.outgoing import OutgoingTensor

Writer = Callable[[IO[bytes], Contents[OutgoingTensor]], None]


class _FileFormat(NamedTuple):
    title: str
    endings: tuple[str, ...]
    recognises: Callable[[bytes], bool]
    read: Callable[[IO[bytes], int], Contents[Array]]


# Safetensors first: the length at its start may look like the start of another format.
_READERS = (
    _FileFormat("safetensors", (".safetensors",), safetensors.recognises, safetensors.read),
    _FileFormat("PyTorch or zip", (".pt", ".pth", ".bin"), archive.recognises, archive.read),
    _FileFormat("JSON or gzip", (".json", ".json.gz"), document.recognises, document.read),
)
_WRITERS: dict[str, Writer] = {
    ".safetensors": safetensors.write,
    ".json": document.write,
    ".json.gz": document.write_gzipped,
}
_SHOWN = 5
_TAR = re.compile(rb"(?s).{257}ustar")


def writer_for(name: str) -> Writer:
    for ending, writer in _WRITERS.items():
        if name.lower().endswith(ending):
            return writer
    raise ArgumentError(f"save: {name}: the name must end in {' or '.join(_WRITERS)}.")


def write(writer: Writer, file: IO[bytes], name: str, contents: Contents[OutgoingTensor]) -> None:
    try:
        writer(file, contents)
    except Unreadable as fault:
        raise ArgumentError(
            f"save: {name} could not be loaded again, as it {fault} Keep long lists of numbers in "
            "tensors, and large tensors in a .safetensors file."
        ) from None


def read(file: IO[bytes], name: str) -> Contents[Array]:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    start = file.read(512)
    file.seek(0)
    try:
        contents = _reader_for(name, start).read(file, size)
    except Unreadable as fault:
        raise FormatError(f"{name} {fault}") from fault.__cause__
    except MemoryError as error:
        raise FileError(f"cannot read {name}: its tensors do not fit in memory.") from error
    if contents.left_out:
        _report(name, contents.left_out, has_tensors=bool(contents.arrays or contents.unreadable))
    return contents


def report_unreadable(name: str, contents: Contents[Array]) -> None:
    """Warn about unreadable tensors, when a whole file is loaded without `like`."""
    if contents.unreadable:
        _report(name, contents.unreadable, has_tensors=bool(contents.arrays))


def _report(name: str, omitted: dict[str, str], *, has_tensors: bool) -> None:
    listed = ", ".join(itertools.islice(omitted.values(), _SHOWN))
    if len(omitted) > _SHOWN:
        listed += f" and {len(omitted) - _SHOWN} more"
    if not has_tensors:
        raise FormatError(f"{name} holds no tensor that singe can read, only {listed}.")
    callsite.warn(f"{name}: its tensors, numbers and strings were read, but not {listed}.")


def _reader_for(name: str, start: bytes) -> _FileFormat:
    named = next((reader for reader in _READERS if name.lower().endswith(reader.endings)), None)
    found = next((reader for reader in _READERS if reader.recognises(start)), None)
    if found and named and found is not named:
        raise Unreadable(
            f"is damaged or misnamed: it starts like a {found.title} file, whose name ends in "
            f"{' or '.join(found.endings)}."
        )
    if found:
        return found
    if not start:
        raise Unreadable("is empty.")
    if _TAR.match(start):
        raise Unreadable("is a tar archive. If PyTorch 0.1 wrote it, save it with a later one.")
    if kind := signatures.identify(start):
        raise Unreadable(f"is not a record: it is {kind}.")
    if named is None:
        raise Unreadable("is not a record in safetensors or JSON, nor a file from torch.save.")
    return named
