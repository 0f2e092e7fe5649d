"""Sampling images and volumes at coordinates, which run from -1 to 1 along each axis."""

import functools
import math
import operator
from collections.abc import Sequence

from singe.core import dtypes
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.nn import arguments
from singe.nn.resampling.filters import cubic_weights
from singe.tensor import checks, dispatch
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, conversion, creation, logic, movement, rounding

_FAR = 4
"""A position this far outside an axis has all its taps outside."""


@explain_keywords
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample [batch, channels, *sizes] at [batch, *new sizes, 2 or 3] -> [batch, channels, *new].

    The grid's last axis is (x, y) or (x, y, z): width comes first. -1 and 1 are the input's outer
    edges, or with `align_corners` the centres of its outer elements. `mode` is "bilinear",
    "nearest" or, for images, "bicubic". `padding_mode` is "zeros", "border" or "reflection".
    """
    name = "grid_sample"
    arguments.choice(name, "mode", mode, ("bilinear", "nearest", "bicubic"))
    arguments.choice(name, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    aligns_corners = _aligns_corners(name, align_corners)
    _check_operands(name, input, grid, mode)
    batch, channels, *sizes = input.shape
    rank, points = len(sizes), math.prod(grid.shape[1:-1])
    # Each spatial axis gets an axis of taps: [batch, channels, *taps, points].
    coordinates = conversion.widen(grid).reshape((batch, 1, *[1] * rank, points, rank))
    indices, masks, weights = [], [], []
    for n, size in enumerate(sizes):
        axis = _SampledAxis(size, padding_mode, aligns_corners)
        taps, weight = axis.taps(coordinates[..., rank - 1 - n], mode, 2 + n)
        indices.append(taps.astype(dtypes.int64).clip(0, size - 1) * math.prod(sizes[n + 1 :]))
        masks.append((taps >= 0) & (taps < size))
        weights.append(weight)

    index = functools.reduce(operator.add, indices)
    x = conversion.widen(input).reshape((batch, channels, math.prod(sizes)))
    terms = along_axis.gather(x, index.reshape((batch, 1, math.prod(index.shape[2:]))), 2)
    terms = terms.reshape((batch, channels, *index.shape[2:]))
    if padding_mode == "zeros":
        terms = logic.where(functools.reduce(operator.and_, masks), terms, 0)
    y = (terms * functools.reduce(operator.mul, weights)).sum(range(2, 2 + rank))
    return y.reshape((batch, channels, *grid.shape[1:-1])).astype(input.dtype)


class _SampledAxis:
    """Finds the elements that a coordinate reads along one axis. Element i is at position i."""

    def __init__(self, size: int, padding_mode: str, aligns_corners: bool) -> None:
        self._size, self._padding_mode = size, padding_mode
        self._span = size - 1 if aligns_corners else size
        """The distance between the coordinates -1 and 1."""
        self._start = 0 if aligns_corners else -0.5
        """The position of the coordinate -1."""

    def taps(self, coordinates: Tensor, mode: str, axis: int) -> tuple[Tensor, Tensor]:
        """The whole positions that are read and their weights, one after another along `axis`."""
        positions = (coordinates + 1) * self._span / 2 + self._start
        if self._padding_mode == "zeros":  # so that an infinity gives weights that are finite
            positions = positions.clip(-_FAR, self._size + _FAR)
        if mode == "bicubic":  # which pads each tap, and not the position
            below = positions.detach().floor()
            shape = movement.resized((1,) * positions.ndim, axis, 4)
            steps = (creation.positions(shape, below.device) - 1).astype(below.dtype)
            return self._padded(below + steps), cubic_weights(positions - below - steps)
        positions = self._padded(positions)
        if mode == "nearest":  # The weight is 1, and gives the grid its gradient of 0.
            nearest = rounding.round(positions)
            return nearest.detach(), logic.where(logic.isnan(nearest), 0, nearest) * 0 + 1
        below = positions.detach().floor()
        fraction = positions - below
        taps = movement.concat([below, below + 1], axis=axis)
        return taps, movement.concat([1 - fraction, fraction], axis=axis)

    def _padded(self, positions: Tensor) -> Tensor:
        """The positions moved into the axis, unless it is padded with zeros."""
        if self._padding_mode == "zeros":
            return positions
        if self._padding_mode == "reflection":
            span = creation.full((), self._span, dtype=positions.dtype, device=positions.device)
            phase = abs(positions - self._start) % (2 * span.clip(1))
            positions = logic.where(phase < span, phase, 2 * span - phase) + self._start
        # Unlike clip, this gives 0 for NaN and no gradient at a bound, as PyTorch does.
        last = self._size - 1
        return logic.where(positions > 0, logic.where(positions < last, positions, last), 0)


def _aligns_corners(name: str, align_corners: bool | None) -> bool:
    return align_corners is not None and arguments.flag(name, "align_corners", align_corners)


def _check_operands(name: str, input: Tensor, grid: Tensor, mode: str) -> None:
    checks.floats(name, input, grid)
    dispatch.locate(name, (input, grid))
    if input.dtype is not grid.dtype:
        raise DTypeError(
            f"{name}: the input is {input.dtype} and the grid {grid.dtype}. "
            "Convert one with .astype(...)."
        )
    rank = input.ndim - 2
    if rank not in (2, 3) or not arguments.are_positive(*input.shape[2:]):
        raise ShapeError(
            f"{name}: expected [batch, channels] and 2 or 3 spatial axes that are not empty, "
            f"got shape {input.shape}."
        )
    if grid.ndim != input.ndim or grid.shape[0] != input.shape[0] or grid.shape[-1] != rank:
        raise ShapeError(
            f"{name}: an input of shape {input.shape} needs a grid of shape "
            f"[{input.shape[0]}, {arguments.SPATIAL_AXES[rank]}, {rank}], got {grid.shape}."
        )
    if mode == "bicubic" and rank == 3:
        raise ArgumentError(f"{name}: mode 'bicubic' takes images, not volumes.")


@explain_keywords
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that maps each output coordinate through a matrix.

    `theta` is [batch, 2, 3] for images or [batch, 3, 4] for volumes. `size` is the shape that the
    sampled result is to have, [batch, channels, *sizes].
    """
    name = "affine_grid"
    checks.floats(name, theta)
    aligns_corners = _aligns_corners(name, align_corners)
    shape = checks.sizes(name, size)
    rank = len(shape) - 2
    if rank not in (2, 3):
        raise ShapeError(f"{name}: size must be [batch, channels] and 2 or 3 sizes, got {shape}.")
    if theta.shape != (expected := (shape[0], rank, rank + 1)):
        raise ShapeError(
            f"{name}: size {shape} needs theta of shape {expected}, got {theta.shape}."
        )
    matrices = conversion.widen(theta).reshape((shape[0], *[1] * rank, rank, rank + 1))
    grid = matrices[..., rank]
    for n, count in enumerate(shape[2:]):
        places = creation.positions(movement.resized((1,) * (rank + 1), n, count), theta.device)
        span = count - 1 if aligns_corners else count
        divisor = creation.full((), span, dtype=grid.dtype, device=theta.device).clip(1)
        coordinates = (2 * places + 1 - count).astype(grid.dtype) / divisor
        grid = grid + matrices[..., rank - 1 - n] * coordinates
    return grid.astype(theta.dtype)
