"""The warning that tells a user why a function keeps recompiling."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from singe.core import dtypes, tree
from singe.tensor.base import Tensor
from singe.transforms.jit.guards.kinds import Kind, kind_of
from singe.transforms.jit.static import Static


def traits(arguments: list[tuple[str, Any]], static: Collection[str]) -> dict[str, Hashable]:
    """The properties of the arguments that are part of the cache key, by description."""
    found: dict[str, Hashable] = {"the default dtype": dtypes.default_float()}
    for name, value in arguments:
        for path, leaf in tree.walk(value, path=name):
            if isinstance(leaf, Tensor | np.ndarray):
                found[f"the shape of {path}"] = leaf.shape
                found[f"the type of {path}"] = leaf.dtype
            elif kind_of(leaf) in (Kind.VALUE, Kind.CONSTANT) and (
                not isinstance(leaf, float) or name in static
            ):
                found[f"the value of {path}"] = Static(leaf)
    return found


def message(
    name: str, count: int, before: dict[str, Hashable], now: dict[str, Hashable], read: str | None
) -> str:
    """The warning's text. `read` names an external value that has changed."""
    changed = [trait for trait in before | now if before.get(trait) != now.get(trait)]
    changed += [f"{read}, which it reads"] if read else []
    cause = ", ".join(changed[:3]) or "a setting of a module or rule among its arguments"
    return (
        f"jit: {name} has been compiled {count} times. What changed last: {cause}. "
        "Keep changing numbers in tensors or pass them as floats, leave changing text out of the "
        "arguments, and pad batches to a few shapes."
    )
