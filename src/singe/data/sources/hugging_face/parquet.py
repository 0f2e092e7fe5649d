"""A dataset over the parquet files of a Hugging Face dataset."""

from __future__ import annotations

import bisect
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from singe.core import extras, signatures
from singe.core.errors import ArgumentError, ArgumentTypeError, FileError, FormatError
from singe.core.files import PathLike, at_home, naming
from singe.data.dataset import LazyDataset
from singe.data.sources.images import decoding

_REPO_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class _Block(NamedTuple):
    """Consecutive rows of one file, as Arrow holds them."""

    rows: Any
    path: Path
    first_row: int


class HuggingFace(LazyDataset):
    """A split of a dataset on the Hugging Face Hub, or in a folder of its layout. Rows are dicts.

    Images become uint8 arrays [channels, height, width], with `size` and `mode` as in
    `ImageFolder`; without a mode, grey stays grey and the rest is RGB. `columns` selects columns.
    `.classes` has the names of the labels, or None unless exactly one column has such names.
    """

    def __init__(
        self,
        repo: PathLike,
        split: str,
        *,
        config: str | None = None,
        revision: str | None = None,
        columns: Sequence[str] | None = None,
        size: decoding.Size = None,
        mode: str | None = None,
    ) -> None:
        self._size = decoding.check_options("HuggingFace", size, "RGB" if mode is None else mode)
        self._mode = mode
        wanted = None if columns is None else _checked(columns)
        arrow = extras.require(
            "pyarrow", package="pyarrow", extra="hub", needed_for="Reading parquet files"
        )
        paths = _locate(repo, split, config, revision)
        tables = [_read(arrow, path, wanted) for path in paths]
        schema = tables[0].schema
        self._blocks: list[_Block] = []
        for path, table in zip(paths, tables, strict=True):
            if sorted(table.column_names) != sorted(schema.names):
                raise FormatError(
                    f"{path} has the columns {table.column_names}, but {paths[0]} has "
                    f"{schema.names}. Choose those that they share with columns=."
                )
            first_row = 0
            for rows in table.to_batches():
                self._blocks.append(_Block(rows, path, first_row))
                first_row += len(rows)
        self._starts = [0, *itertools.accumulate(len(block.rows) for block in self._blocks)]

        features = _features(schema)
        self._image_columns = [
            field.name for field in schema if _holds_images(field.type, features.get(field.name))
        ]
        if not self._image_columns and (size is not None or mode is not None):
            raise ArgumentError(
                f"HuggingFace: size and mode are for images, and none of {schema.names} has any."
            )
        labelled = [f["names"] for f in features.values() if isinstance(f, dict) and "names" in f]
        self.classes: list[str] | None = labelled[0] if len(labelled) == 1 else None

    def __len__(self) -> int:
        return self._starts[-1]

    def _item(self, index: int) -> dict[str, Any]:
        block, offset = self._find(index)
        row: dict[str, Any] = block.rows.slice(offset, 1).to_pylist()[0]
        for column in self._image_columns:
            row[column] = self._decoded(row[column], f"{self._origin(index)}, column {column}")
        return row

    def _origin(self, index: int) -> str:
        block, offset = self._find(index)
        return f"{block.path}, row {block.first_row + offset}"

    def _find(self, index: int) -> tuple[_Block, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._blocks[number], index - self._starts[number]

    def _decoded(self, cell: Any, place: str) -> Any:
        if cell is None:
            return None
        if isinstance(cell, list):
            return [self._decoded(entry, place) for entry in cell]
        if cell["bytes"] is None:
            raise FormatError(f"{place} holds no image, only the path {cell.get('path')!r}.")
        return decoding.decode_image(cell["bytes"], place, self._size, self._mode)


def _checked(columns: Sequence[str]) -> list[str]:
    if not isinstance(columns, list | tuple) or {type(name) for name in columns} != {str}:
        raise ArgumentTypeError(f"HuggingFace: columns must be a list of names, got {columns!r}.")
    return list(dict.fromkeys(columns))


def _locate(repo: PathLike, split: str, config: str | None, revision: str | None) -> list[Path]:
    from singe.data.sources.hugging_face import hub

    if not isinstance(repo, str | os.PathLike) or not isinstance(split, str):
        raise ArgumentTypeError(f"HuggingFace: expected two names, got {repo!r} and {split!r}.")
    folder = Path(at_home(repo))
    if folder.is_dir():
        if revision is not None:
            raise ArgumentError(f"HuggingFace: {folder} is a folder, which has no revision.")
        return hub.in_folder(folder, split, config)
    if folder.is_file():
        raise FileError(f"HuggingFace: {folder} is a file. Pass its folder, and name the split.")
    if not isinstance(repo, str) or not _REPO_NAME.fullmatch(repo):
        raise FileError(f"HuggingFace: {repo} is neither a folder nor a name like 'ylecun/mnist'.")
    return hub.fetch(repo, split, config, revision)


def _read(arrow: Any, path: Path, columns: list[str] | None) -> Any:
    from pyarrow import parquet

    with naming(path, "read"), path.open("rb") as file:
        start = file.peek(64)
        if not start.startswith(b"PAR1") and (kind := signatures.identify(start)):
            raise FormatError(f"{path} is damaged or not a parquet file: it is {kind}.")
        try:
            # On this thread alone, since Arrow's own would have to call Python to read the file.
            reader = parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
            names = reader.schema_arrow.names
            unknown = [name for name in columns or () if name not in names]
            table = reader.read([] if unknown else columns, use_threads=False)
            table.validate(full=True)
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise FormatError(f"{path} is damaged or not a parquet file: {error}") from error
    if unknown:
        raise ArgumentError(f"HuggingFace: {path} has no column {unknown[0]!r}, only {names}.")
    return table


def _features(schema: Any) -> dict[str, Any]:
    """The column descriptions that the `datasets` library stores in a file's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: features[name] for name in schema.names if name in features}
    except (KeyError, TypeError, ValueError):
        return {}


def _holds_images(kind: Any, feature: Any) -> bool:
    """Whether a column holds images. Audio and video differ only in their feature description."""
    while hasattr(kind, "value_type"):  # a list
        kind = kind.value_type
    fields = {kind.field(number).name for number in range(kind.num_fields)}
    if "bytes" not in fields or not fields <= {"bytes", "path"}:
        return False
    return feature is None or '"_type": "Image"' in json.dumps(feature)
