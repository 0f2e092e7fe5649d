"""The warning that tells a user why a function keeps recompiling."""

import operator
import traceback
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.core import dtypes, tree
from singe.core.callsite import is_internal
from singe.graph import tracing
from singe.graph.free_sizes import SizeGuard
from singe.graph.sizes import variables_of
from singe.tensor.base import Tensor
from singe.transforms.jit.guards.kinds import Kind, kind_of
from singe.transforms.jit.specialization import NeedsExactSizes
from singe.transforms.jit.static import Static


class Cause(NamedTuple):
    """Why a function was compiled again, other than for its arguments."""

    read: str | None
    """The name of an external value that has changed."""
    advice: str


def cause(
    unrepeatable: str | None, changed: str | None, obstacle: str | None, guesses: Sequence[str]
) -> Cause:
    """`obstacle` says why free axes were of no help. `guesses` are the lines that guessed wrong."""
    if guesses and not unrepeatable:
        return Cause(
            f"the values of a tensor at {guesses[-1]}",
            "Choose with where and masks there, or run uncompiled, as Learner(jit=False) does.",
        )
    if obstacle:
        return Cause(unrepeatable or changed, f"In spite of free_axes, {obstacle}.")
    return Cause(
        unrepeatable or changed,
        "Keep changing numbers in tensors or pass them as floats, leave changing text out of the "
        "arguments, and name the axes whose sizes change in free_axes.",
    )


def traits(arguments: list[tuple[str, Any]], static: Collection[str]) -> dict[str, Hashable]:
    """The properties of the arguments that are part of the cache key, by description."""
    found: dict[str, Hashable] = {"the default dtype": dtypes.default_float()}
    found["autocast"] = tracing.thread.autocast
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
    name: str, count: int, before: dict[str, Hashable], now: dict[str, Hashable], why: Cause
) -> str:
    changed = [trait for trait in before | now if before.get(trait) != now.get(trait)]
    changed += [f"{why.read}, which it reads"] if why.read else []
    last = ", ".join(changed[:3]) or "a setting of a module or rule among its arguments"
    return f"jit: {name} has been compiled {count} times. What changed last: {last}. {why.advice}"


def of_guard(guard: SizeGuard) -> str:
    axes = " and ".join(map(repr, sorted(variables_of(guard.size))))
    if guard.relation is not operator.eq:
        return f"{guard.line} branches on the size of {axes}"
    return (
        f"{guard.line} needs the exact size of {axes}. It uses that as a plain int, as range does, "
        "or combines the axis with one that is not free"
    )


def of_error(error: Exception) -> str:
    if isinstance(error, NeedsExactSizes):
        return str(error)
    frames = traceback.walk_tb(error.__traceback__)
    lines = [f"{f.f_code.co_filename}:{line}" for f, line in frames if not is_internal(f)]
    return (
        f"{lines[-1] if lines else 'it'} raises {type(error).__name__} unless sizes are plain ints"
    )
