"""Which leaves of a value a record holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from singe.config import Config
from singe.core import tree
from singe.core.errors import ArgumentError
from singe.module import Constant, Module
from singe.module.tensors import Identified
from singe.tensor.base import Tensor


class RecordedLeaf(NamedTuple):
    value: Any
    module: str | None
    """The path of the outermost module that holds this, if any."""


def recorded(value: Any) -> dict[str, RecordedLeaf]:
    """The leaves by path. A module contributes only its tensors: its code supplies the rest."""
    leaves: dict[str, RecordedLeaf] = {}
    try:
        found = list(_walk(value))
    except RecursionError:
        raise ArgumentError("cannot record a value that contains itself.") from None
    for path, leaf in found:
        if path in leaves:
            raise ArgumentError(f"two entries have the path {path!r}. Rename a key of one.")
        leaves[path] = leaf
    return leaves


def _walk(value: Any) -> Iterator[tuple[str, RecordedLeaf]]:
    for path, outer in tree.walk(value, stop=(Module, Config)):
        if not isinstance(outer, Module):
            yield path, RecordedLeaf(outer, None)
            continue
        for inner_path, inner in tree.walk(outer, stop=Config, path=path):
            if is_array(inner) and not isinstance(inner, Constant):
                yield inner_path, RecordedLeaf(inner, path)


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def has_id(value: Any) -> bool:
    return isinstance(value, Identified)
