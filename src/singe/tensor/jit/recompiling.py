"""Telling a user what makes a function compile again and again."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from singe.core import tree
from singe.tensor.base import Tensor
from singe.tensor.jit.static import Static
from singe.tensor.jit.surroundings import Surroundings


def traits(
    arguments: list[tuple[str, Any]], static: Collection[str], surroundings: Surroundings
) -> dict[str, Hashable]:
    """The things that pick a program, by a description of each."""
    found: dict[str, Hashable] = {}
    for name, value in arguments:
        for path, leaf in tree.walk(value, path=name):
            if isinstance(leaf, Tensor | np.ndarray):
                found[f"the shape of {path}"] = leaf.shape
                found[f"the type of {path}"] = leaf.dtype
            elif not isinstance(leaf, float) or name in static:
                found[f"the value of {path}"] = Static(leaf)
    for name, value in zip(surroundings.names, surroundings.snapshot().key.value, strict=True):
        found[f"the outer variable {name}"] = Static(value)
    return found


def message(name: str, count: int, before: dict[str, Hashable], now: dict[str, Hashable]) -> str:
    changed = [trait for trait in before | now if before.get(trait) != now.get(trait)]
    cause = ", ".join(changed[:3]) or "a setting of a module or rule among its arguments"
    return (
        f"jit: {name} has been compiled {count} times. What changed last: {cause}. "
        "Pass changing numbers as tensors or floats, leave changing text out of the arguments, "
        "and pad batches to a few shapes."
    )
