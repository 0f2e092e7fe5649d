"""Checks of the settings that several layers share. `name` is the caller's, for error messages."""

import math
from collections.abc import Collection, Sequence

from singe.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from singe.core.ops import Shape
from singe.graph.free_sizes import pinned, within_limit
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor

Sizes = int | Sequence[int]

SPATIAL_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def number(
    name: str, role: str, value: Operand, low: float = -math.inf, high: float = math.inf
) -> Operand:
    """A float setting. Under `jit` it may be a tensor, whose value is unknown while tracing."""
    if not isinstance(value, Tensor):
        return checks.between(name, role, value, low, high)
    if value.ndim:
        raise ArgumentTypeError(f"{name}: {role} must be a number, got shape {value.shape}.")
    return value


def static(name: str, role: str, value: float) -> float:
    """A float setting that decides a shape or a formula, and so must be known while tracing."""
    if isinstance(value, Tensor):
        raise ArgumentTypeError(
            f"{name}: {role} must be a Python number, not a tensor. If it is an argument of a "
            "compiled function, name it in jit(static=...)."
        )
    return value


def is_zero(value: Operand) -> bool:
    """Whether a setting is known to be 0 while tracing, so that its work can be left out."""
    return not isinstance(value, Tensor) and value == 0


def nonzero(name: str, role: str, value: Operand) -> Operand:
    if is_zero(value):
        raise ArgumentError(f"{name}: {role} cannot be 0.")
    return number(name, role, value)


def choice(name: str, role: str, value: str, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        *others, last = map(repr, options)
        raise ArgumentError(f"{name}: {role} must be {', '.join(others)} or {last}, got {value!r}.")
    return value


def flag(name: str, role: str, value: bool) -> bool:
    """A bool. Anything else is most likely another argument in the wrong position."""
    if isinstance(value, Tensor) or value not in (False, True):
        raise ArgumentTypeError(f"{name}: {role} must be True or False, got {value!r}.")
    return bool(value)


def per_axis(name: str, role: str, value: Sizes, rank: int, least: int) -> Shape:
    """A setting given once for all spatial axes, or once for each."""
    return tuple(map(pinned, sizes_per_axis(name, role, value, rank, least)))


def sizes_per_axis(name: str, role: str, value: Sizes, rank: int, least: int) -> Shape:
    """As `per_axis`, for the sizes of a result, which may be free."""
    items = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(items) != rank:
        raise ArgumentError(f"{name}: {role} must be an int or {rank} ints, got {value!r}.")
    return tuple(checks.size(name, role, item, least) for item in items)


def are_positive(*sizes: int) -> bool:
    """For a caller that raises otherwise."""
    return all(within_limit(1, size) for size in sizes)


def batched(name: str, input: Tensor, rank: int) -> Tensor:
    """A float input with `rank` spatial axes, given a batch axis if it has none."""
    checks.floats(name, input)
    if input.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"{name}: expected [batch, channels, {SPATIAL_AXES[rank]}], with or without the "
            f"batch axis, got shape {input.shape}."
        )
    return input if input.ndim == rank + 2 else input[None]


def batched_as(input: Tensor, y: Tensor) -> Tensor:
    """The result without its batch axis, if the input had none."""
    return y if y.ndim == input.ndim else y[0]


def optional_tensor(name: str, value: Tensor | None) -> Tensor | None:
    if value is not None:
        checks.tensors(name, value)
    return value
