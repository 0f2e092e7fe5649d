"""A learner's `free_axes`, which name the parts of a batch by key or position."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from singe.core import tree
from singe.transforms.jit.free_axes import Axes, FreeAxes, next_leaves


class FreeBatch(FreeAxes):
    """The batch is a program's first argument."""

    caller = "Learner"

    def __init__(self, spec: dict[str, Axes], *, needs_all: bool) -> None:
        """Validation may do without some parts of a training batch."""
        super().__init__(spec)
        self._needs_all = needs_all

    def leaves(
        self, tokens: Sequence[Any], count: int, keywords: Sequence[str]
    ) -> Iterator[tuple[int, list[str]]]:
        return next_leaves(enumerate(tokens), [""] if type(tokens[0]) is tree.Form else ["0"])

    def is_required(self, key: str, paths: Sequence[str]) -> bool:
        return self._needs_all
