"""What the caller of an exported model sees of it."""

from __future__ import annotations

import itertools
import math
import re
from typing import NamedTuple

from singe.core.dtypes import DType
from singe.core.ops import Shape


class NamedArray(NamedTuple):
    name: str
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Interface(NamedTuple):
    inputs: list[NamedArray]
    outputs: list[NamedArray]
    failures: list[str]
    """What each check's code means, from 1."""

    @property
    def ports(self) -> list[NamedArray]:
        return self.inputs + self.outputs

    def identifiers(self) -> list[str]:
        """For each port, a name of small ASCII letters, digits and single underscores.

        The prefix keeps it from being a keyword, or a macro of the user's program.
        """
        found: list[str] = []
        for place, port in enumerate(self.ports):
            side = "in" if place < len(self.inputs) else "out"
            words = re.findall("[a-z0-9]+", port.name[:60].lower())
            plain = "_".join(
                words if words[:1] == [f"{side}put"] else [side, *(words or ["array"])]
            )
            choices = itertools.chain([plain], (f"{plain}_{n}" for n in itertools.count(2)))
            found.append(next(choice for choice in choices if choice not in found))
        return found

    def summary(self) -> list[str]:
        """A line for each port, for comments."""
        names = self.identifiers()
        return [
            f"{name:<{max(map(len, names))}}  {port.dtype.name} {list(port.shape)}"
            for name, port in zip(names, self.ports, strict=True)
        ]
