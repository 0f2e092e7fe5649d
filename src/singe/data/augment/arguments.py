"""Checks of the arguments that several augmentations share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, ShapeError
from singe.data.augment.items import Image, Mask
from singe.tensor import checks

Numbers = tuple[float, ...]
Interval = tuple[float, float]
Fill = Numbers | dict[Any, Numbers]


def ints(name: str, role: str, value: Any, least: int, counts: tuple[int, ...]) -> tuple[int, ...]:
    found = tuple(checks.integer(name, role, one, least) for one in _entries(value))
    _require_count(name, role, value, len(found), counts)
    return found


def size(name: str, value: Any) -> tuple[int, int]:
    """A height and a width, from those or from a square's side."""
    sides = ints(name, "size", value, 1, (1, 2))
    return sides[0], sides[-1]


def numbers(
    name: str,
    role: str,
    value: Any,
    counts: tuple[int, ...],
    low: float = -math.inf,
    high: float = math.inf,
) -> Numbers:
    """Finite numbers from `low` to `high`, as many as one of `counts`."""
    found = tuple(checks.between(name, role, one, low, high) for one in _entries(value))
    _require_count(name, role, value, len(found), counts)
    if not all(map(math.isfinite, found)):
        raise ArgumentError(f"{name}: {role} must be finite, got {value!r}.")
    return found


def interval(
    name: str, role: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> Interval:
    least, most = numbers(name, role, value, (2,), low, high)
    if least > most:
        raise ArgumentError(f"{name}: {role} must be (least, most), got {value!r}.")
    return least, most


def positive_interval(name: str, role: str, value: Any) -> Interval:
    found = interval(name, role, value, 0)
    if not found[0]:
        raise ArgumentError(f"{name}: {role} must be above 0, got {value!r}.")
    return found


def around(
    name: str, role: str, value: Any, centre: float, low: float = -math.inf, high: float = math.inf
) -> Interval:
    """An interval, or one number for how far it reaches to each side of `centre`."""
    if len(numbers(name, role, value, (1, 2))) == 2:
        return interval(name, role, value, low, high)
    (reach,) = numbers(name, role, value, (1,), 0, high)
    return max(centre - reach, low), centre + reach


def choice(name: str, role: str, value: Any, known: tuple[str, ...]) -> str:
    text = getattr(value, "value", value)  # as of torchvision's InterpolationMode
    if not isinstance(text, str) or text not in known:
        raise ArgumentError(
            f"{name}: {role} must be one of {', '.join(map(repr, known))}, got {value!r}."
        )
    return text


def colour(name: str, role: str, value: Any) -> Numbers:
    """One number, or one for each channel. NaN may stand for missing pixels."""
    return tuple(
        math.nan if one != one else checks.between(name, role, one, -math.inf, math.inf)
        for one in _entries(value)
    )


def fill(name: str, value: Any) -> Fill:
    if not isinstance(value, Mapping):
        return colour(name, "fill", value)
    if not value.keys() <= {Image, Mask}:
        raise ArgumentError(
            f"{name}: the keys of fill must be augment.Image and augment.Mask, got {list(value)}."
        )
    return {kind: colour(name, "fill", one) for kind, one in value.items()}


def fill_for(name: str, fill: Fill, array: Array, is_mask: bool) -> Array:
    values = fill.get(Mask if is_mask else Image, (0.0,)) if isinstance(fill, dict) else fill
    try:
        return colour_for(name, "the mask's fill" if is_mask else "fill", values, array)
    except (ArgumentError, ShapeError) as error:
        if is_mask and not isinstance(fill, dict):
            advice = "Give each its own: fill={augment.Image: ..., augment.Mask: ...}."
            raise type(error)(f"{error} {advice}") from None
        raise


def colour_for(name: str, role: str, values: Numbers, array: Array) -> Array:
    """The colour in the array's type, and in a shape that broadcasts to it."""
    channels = array.shape[-3] if array.ndim > 2 else 1
    if len(values) not in (1, channels):
        raise ShapeError(
            f"{name}: {role} has {len(values)} values, but an array of shape {array.shape} takes "
            f"{'1' if channels == 1 else f'1 or {channels}'}."
        )
    with np.errstate(invalid="ignore"):
        typed = np.array(values).astype(array.dtype)
    if array.dtype.kind in "biu" and tuple(typed.tolist()) != values:
        shown = ", ".join(f"{value:g}" for value in values)
        raise ArgumentError(f"{name}: {role} is {shown}, which does not fit {array.dtype}.")
    return typed if len(values) == 1 else typed[:, None, None]


def _entries(value: Any) -> Iterable[Any]:
    return (value,) if isinstance(value, str) else checks.each(value)


def _require_count(name: str, role: str, value: Any, count: int, counts: tuple[int, ...]) -> None:
    if count not in counts:
        allowed = " or ".join(map(str, counts))
        raise ArgumentError(f"{name}: {role} must be {allowed} numbers, got {value!r}.")
