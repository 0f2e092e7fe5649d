"""`save` and `load`, and the same with bytes in place of a file."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from singe.core import callsite
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.core.files import PathLike, at_home, make_parents, naming, replacing
from singe.record import capture, outgoing, restore
from singe.record.base import Contents, Record
from singe.record.formats import detection, safetensors
from singe.record.renaming import Rename, Renaming

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview

_ABSENT: Any = object()
_IN_MEMORY = "the data"


def save(
    value: Any,
    path: PathLike,
    *,
    float_dtype: DType | None = None,
    int_dtype: DType | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a model or any nesting of values as `.safetensors`, `.json` or `.json.gz`.

    The file is checksummed, and replaces an older one only when it is complete. `float_dtype` and
    `int_dtype` are the types in which to store tensors of their kind; a value that doesn't fit
    raises. `metadata` may hold whatever JSON can, and comes back as `load(path).metadata`.
    """
    name = _name_of("save", path)
    writer = detection.writer_for(name)
    contents = _outgoing(value, float_dtype, int_dtype, metadata)
    make_parents(name)
    with replacing(name) as file:
        detection.write(writer, file, name, contents)


def dumps(
    value: Any,
    *,
    float_dtype: DType | None = None,
    int_dtype: DType | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> bytes:
    """The bytes that `save` would write to a `.safetensors` file."""
    contents = _outgoing(value, float_dtype, int_dtype, metadata)
    file = io.BytesIO()
    detection.write(safetensors.write, file, _IN_MEMORY, contents)
    return file.getvalue()


@overload
def load(path: PathLike) -> Record: ...
@overload
def load(path: PathLike, like: T, *, strict: bool = True, rename: Rename | None = None) -> T: ...
def load(
    path: PathLike, like: Any = _ABSENT, *, strict: bool = True, rename: Rename | None = None
) -> Any:
    """A file as a `Record`, or with `like`, as a copy of that value with the file's contents.

    Besides what `save` writes, this reads any safetensors file and PyTorch's state dicts, and runs
    no code from them.

    The copy keeps the device, types, mode and frozen parts of `like`, and takes the file's ids if
    it has any. `rename` maps regular expressions over the file's paths to replacements, or to None
    to drop an entry, so that `like` keeps its own value. Missing, extra and misshapen entries
    raise; `strict=False` turns the first two into a warning, unless nothing matched.
    """
    name = _name_of("load", path)

    def read() -> Contents[Array]:
        with naming(name, "read"), Path(name).open("rb") as file:
            return detection.read(file, name)

    return _loaded("load", read, name, like, strict, rename)


@overload
def loads(data: Bytes) -> Record: ...
@overload
def loads(data: Bytes, like: T, *, strict: bool = True, rename: Rename | None = None) -> T: ...
def loads(
    data: Bytes, like: Any = _ABSENT, *, strict: bool = True, rename: Rename | None = None
) -> Any:
    """As `load`, from the bytes of a file of any format."""
    if not isinstance(data, Bytes):
        raise ArgumentTypeError(
            f"loads: expected bytes, got {type(data).__name__}. For a file, use singe.load."
        )

    def read() -> Contents[Array]:
        return detection.read(io.BytesIO(bytes(data)), _IN_MEMORY)

    return _loaded("loads", read, _IN_MEMORY, like, strict, rename)


def _outgoing(
    value: Any,
    float_dtype: DType | None,
    int_dtype: DType | None,
    metadata: Mapping[str, Any] | None,
) -> Contents[outgoing.OutgoingTensor]:
    contents = capture.with_metadata(capture.capture(value), metadata)
    return outgoing.prepare(contents, float_dtype, int_dtype)


def _loaded(
    call: str,
    read: Callable[[], Contents[Array]],
    name: str,
    like: Any,
    strict: bool,
    rename: Rename | None,
) -> Any:
    if like is _ABSENT:
        if rename is not None or not strict:
            raise ArgumentError(f"{call}: strict= and rename= apply only together with like=.")
        contents = read()
        detection.report_unreadable(name, contents)
        return Record._of(contents, name)
    renaming = Renaming(rename)
    loaded = restore.restore(read(), name, like, strict, renaming)
    if callsite._discards_result(sys._getframe(2)):
        callsite.warn(
            f"{call} changes nothing in place. Keep its result: model = singe.{call}(...)"
        )
    return loaded


def _name_of(call: str, path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(
            f"{call}: path must be a file's name, got {type(path).__name__}. For bytes, there are "
            "singe.dumps and singe.loads."
        )
    name = os.fsdecode(path)
    if "\0" in name:
        raise ArgumentError(f"{call}: {name!r} is no file's name. For bytes, there is singe.loads.")
    return at_home(name)
