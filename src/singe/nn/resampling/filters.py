"""Resizing one axis with a cubic or antialiasing filter: a weighted sum of several elements.

The device computes the positions and weights, [new size, taps], so free sizes need no other code.
"""

import math

from singe.core import dtypes
from singe.graph.free_sizes import is_free, same
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic, selection


def cubic_weights(offset: Tensor, slope: float = -0.75) -> Tensor:
    """Keys' cubic filter, which has this slope at a distance of 1 and ends at 2."""
    d = abs(offset)
    near = ((slope + 2) * d - (slope + 3)) * d * d + 1
    far = slope * (d - 1) * (d - 2) * (d - 2)
    return logic.where(d <= 1, near, logic.where(d > 2, 0, far))


def cubic(x: Tensor, axis: int, after: int, factor: float | None, aligns_corners: bool) -> Tensor:
    """Beyond either end, the last element repeats."""
    step = _step(x, axis, after, factor, aligns_corners).astype(dtypes.float64)
    places = creation.positions((after, 1), x.device).astype(dtypes.float64)
    # Rounded once, as by PyTorch's fused multiply-add.
    sources = (places * step if aligns_corners else (places + 0.5) * step - 0.5).astype(x.dtype)
    taps = sources.floor() + (creation.positions((4,), x.device) - 1).astype(x.dtype)
    return _weighted_sum(x, axis, taps, cubic_weights(taps - sources))


def antialiased(
    x: Tensor, axis: int, after: int, factor: float | None, aligns_corners: bool, mode: str
) -> Tensor:
    """The filter is cut off at the ends of the axis, and its weights are scaled to add up to 1."""
    before, radius = x.shape[axis], 2 if mode == "bicubic" else 1
    if same(before, after):
        return x
    step = _step(x, axis, after, factor, aligns_corners)
    stretch = step.clip(1)
    # As in PyTorch, aligning the corners changes the step but not where the centres start.
    centres = (creation.positions((after, 1), x.device).astype(x.dtype) + 0.5) * step
    first = (centres - radius * stretch + 0.5).floor().clip(0)
    end = (centres + radius * stretch + 0.5).floor().clip(max=before)
    count = _most_taps(before, after, factor, aligns_corners, 2 * radius)
    taps = first + creation.positions((count,), x.device).astype(x.dtype)
    offsets = (taps - centres + 0.5) / stretch
    # The slope is Pillow's, which PyTorch follows when it antialiases.
    weights = cubic_weights(offsets, -0.5) if mode == "bicubic" else (1 - abs(offsets)).clip(0)
    inside = taps < end
    weights = logic.where(inside, weights, 0)
    weights = weights / weights.sum(1, keepdims=True)
    y = _weighted_sum(x, axis, taps, weights, inside)
    if is_free(before) or is_free(after):
        own = creation.positions((after,), x.device).clip(max=before - 1)
        keeps_size = creation.full((), before, device=x.device) == after
        return logic.where(keeps_size, selection.take_valid(x, own, axis), y)
    return y


def _step(x: Tensor, axis: int, after: int, factor: float | None, aligns_corners: bool) -> Tensor:
    """The distance in the input between neighbouring output elements."""

    def number(value: float) -> Tensor:
        return creation.full((), value, dtype=x.dtype, device=x.device)

    if aligns_corners:
        gaps = number(after - 1)
        return logic.where(gaps > 0, number(x.shape[axis] - 1) / gaps.clip(1), 0)
    return number(x.shape[axis]) / number(after) if factor is None else number(1 / factor)


def _most_taps(
    before: int, after: int, factor: float | None, aligns_corners: bool, width: int
) -> int:
    """A bound on how many elements a filter of this width covers once it is stretched."""
    if factor is not None and not aligns_corners:
        return math.ceil(width * max(1 / factor, 1)) + 1
    if is_free(before) or is_free(after):
        # Aligning the corners at most doubles the step, and a sum stands in for a maximum.
        return (2 if aligns_corners else 1) * width * before // after + width + 1
    step = (before - 1) / max(after - 1, 1) if aligns_corners else before / after
    return math.ceil(width * max(step, 1)) + 1


def _weighted_sum(
    x: Tensor, axis: int, taps: Tensor, weights: Tensor, inside: Tensor | None = None
) -> Tensor:
    shape = (*taps.shape, *[1] * (x.ndim - axis - 1))
    terms = selection.take_valid(x, taps.astype(dtypes.int64).clip(0, x.shape[axis] - 1), axis)
    if inside is not None:  # or an infinity would meet a weight of 0
        terms = logic.where(inside.reshape(shape), terms, 0)
    return (terms * weights.reshape(shape)).sum(axis + 1)
