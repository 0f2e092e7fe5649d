"""`save` and `load`, which pick the format by the file's ending."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from singe.core import callsite
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.core.files import PathLike, naming
from singe.record import capture, restore, safetensors_format
from singe.record.base import Contents, Record
from singe.record.renaming import Rename

T = TypeVar("T")


class _Format(NamedTuple):
    read: Callable[[PathLike], Contents]
    write: Callable[[PathLike, Contents], None]


_FORMATS = {".safetensors": _Format(safetensors_format.read, safetensors_format.write)}
_ABSENT: Any = object()


def save(value: Any, path: PathLike, *, metadata: Mapping[str, Any] | None = None) -> None:
    """Write a model, an optimizer or any nesting of values to a `.safetensors` file.

    The file is checksummed, and replaces an older one only when it is whole. `metadata` may hold
    whatever JSON can, and comes back as `load(path).metadata`.
    """
    write = _format_of("save", path).write
    contents = capture.with_metadata(capture.capture(value, copy_arrays=False), metadata)
    with naming(path, "write"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    write(path, contents)


@overload
def load(path: PathLike) -> Record: ...
@overload
def load(path: PathLike, like: T, *, strict: bool = True, rename: Rename | None = None) -> T: ...
def load(
    path: PathLike, like: Any = _ABSENT, *, strict: bool = True, rename: Rename | None = None
) -> Any:
    """A file as a `Record`, or with `like`, as a copy of that value with the file's contents.

    The copy keeps the device, types, mode and frozen parts of `like`, and takes the file's ids if
    it has any. `rename` maps regular expressions over the file's paths to replacements, or to None
    to drop an entry and keep that of `like`. Missing, extra and misshapen entries raise;
    `strict=False` turns the first two into a warning, unless nothing matched.
    """
    if like is _ABSENT and (rename is not None or not strict):
        raise ArgumentError("load: strict= and rename= apply only together with like=.")
    record = Record._of(_format_of("load", path).read(path), os.fspath(path))
    if like is _ABSENT:
        return record
    loaded = restore.restore(record, like, strict, rename)
    if callsite._discards_result(sys._getframe(1)):
        callsite.warn("load changes nothing in place. Keep its result: model = singe.load(...)")
    return loaded


def _format_of(name: str, path: PathLike) -> _Format:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{name}: path must be a file's name, got {type(path).__name__}.")
    for ending, file_format in _FORMATS.items():
        if os.fspath(path).lower().endswith(ending):
            return file_format
    raise ArgumentError(f"{name}: {path}: the name must end in {' or '.join(_FORMATS)}.")
