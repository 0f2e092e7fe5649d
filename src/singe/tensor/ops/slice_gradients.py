"""Sums the gradients of many slices of one tensor, such as `x[:, t]` in a loop.

Padding each one to the full shape would take time quadratic in the number of slices.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from singe.core.ops import Shape, StridedSlice
from singe.graph.free_sizes import is_free, same
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, movement


class SliceGradient(NamedTuple):
    """A gradient that is zero outside a strided slice."""

    values: Tensor
    region: StridedSlice


def total(slices: Sequence[SliceGradient], whole: Shape) -> Tensor:
    """Sum the gradients. Disjoint slices along one axis are joined by a single concat."""
    terms, slabs = [], dict[int, list[SliceGradient]]()
    for part in slices:
        cut = [axis for axis, size in enumerate(whole) if not same(part.values.shape[axis], size)]
        # The order of free positions, and the gaps between them, may change from call to call.
        bounds = (n[axis] for axis in cut for n in (whole, part.values.shape, part.region.starts))
        if len(cut) == 1 and set(part.region.steps) == {1} and not any(map(is_free, bounds)):
            slabs.setdefault(cut[0], []).append(part)
        else:
            terms.append(movement.place(*part, whole))
    for axis, waiting in slabs.items():
        waiting.sort(key=lambda part: part.region.starts[axis])
        while waiting:
            joined, waiting = _join(waiting, axis, whole)
            terms.append(joined)
    return functools.reduce(operator.add, terms)


def _join(
    slabs: list[SliceGradient], axis: int, whole: Shape
) -> tuple[Tensor, list[SliceGradient]]:
    """Concatenate the sorted slabs that don't overlap. Also returns the remaining ones."""
    like, parts, overlapping, end = slabs[0].values, [], [], 0

    def gap(stop: int) -> list[Tensor]:
        shape = movement.resized(whole, axis, stop - end)
        return [creation.zeros(shape, dtype=like.dtype, device=like.device)] if stop > end else []

    for slab in slabs:
        start = slab.region.starts[axis]
        if start < end:
            overlapping.append(slab)
        else:
            parts += [*gap(start), slab.values]
            end = start + slab.values.shape[axis]
    return movement.concat(parts + gap(whole[axis]), axis=axis), overlapping
