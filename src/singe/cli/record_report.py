"""The output of `singe inspect` for a record."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich import filesize

from singe import record
from singe.cli.messages import counted, print_line, section, shortened
from singe.core.backend import Array

_HEADINGS = ("path", "type", "shape", "min", "mean", "max", "")


def show(path: Path) -> None:
    contents = record.load(path)._contents
    elements = sum(array.size for array in contents.untied().values())
    print_line(
        f"{path}: {counted(len(contents.arrays), 'tensor')}, {counted(elements, 'element')}, "
        f"{filesize.decimal(path.stat().st_size)}"
    )
    rows = [
        (name or "(the value)", *_described(array, contents.ties.get(name)))
        for name, array in contents.arrays.items()
    ]
    section("Tensors", [_HEADINGS, *rows] if rows else [], right=(3, 4, 5))
    section("Values", entries(contents.values))
    section("Metadata", entries(contents.metadata))


def entries(table: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (key, shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))
        for key, value in table.items()
    ]


def _described(array: Array, tied_to: str | None) -> tuple[str, ...]:
    """A tensor's row. Statistics cover only finite elements, so one NaN does not hide them."""
    finite = np.isfinite(array)
    others = array.size - np.count_nonzero(finite)
    values = array[finite] if others else array
    figures = ["", "", ""]
    if values.size:
        with np.errstate(all="ignore"):
            found = values.min(), values.mean(dtype=np.float64), values.max()
        figures = [f"{float(figure):.4g}" for figure in found]
    notes = [f"{others:,} not finite"] if others else []
    notes += [] if tied_to is None else [f"tied to {tied_to}"]
    return array.dtype.name, str(array.shape), *figures, ", ".join(notes)
