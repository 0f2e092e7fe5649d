"""Pooling to a given size. Each takes an input with or without its batch axis.

Of m windows over n elements, window i runs from floor(i * n / m) up to ceil((i + 1) * n / m).
A size of None keeps the input's.
"""

import functools
import operator
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.graph.free_sizes import is_free, same
from singe.module import Module
from singe.nn import arguments
from singe.nn.pooling.maxima import Maxima, maxima
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, creation, logic, movement, selection

OutputSize = int | Sequence[int | None]


@explain_keywords
def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Means: [batch, channels, length] -> [batch, channels, output_size]."""
    return _average("adaptive_avg_pool1d", 1, input, output_size)


@explain_keywords
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Means: [batch, channels, height, width] -> [batch, channels, *output_size]."""
    return _average("adaptive_avg_pool2d", 2, input, output_size)


@explain_keywords
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Means: [batch, channels, depth, height, width] -> [batch, channels, *output_size]."""
    return _average("adaptive_avg_pool3d", 3, input, output_size)


@explain_keywords
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """Maxima: [batch, channels, length] -> [batch, channels, output_size]."""
    return _max("adaptive_max_pool1d", 1, input, output_size, return_indices)


@explain_keywords
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """Maxima: [batch, channels, height, width] -> [batch, channels, *output_size]."""
    return _max("adaptive_max_pool2d", 2, input, output_size, return_indices)


@explain_keywords
def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """Maxima: [batch, channels, depth, height, width] -> [batch, channels, *output_size]."""
    return _max("adaptive_max_pool3d", 3, input, output_size, return_indices)


def _average(name: str, rank: int, input: Tensor, output_size: OutputSize) -> Tensor:
    x = conversion.widen(arguments.batched(name, input, rank))
    windows, inside = _windows(name, x, output_size)
    axes = range(-rank, 0)
    if inside is None:
        y = windows.mean(axes)
    else:
        inside = movement.broadcast_to(inside, windows.shape[2:])
        y = logic.where(inside, windows, 0).sum(axes) / inside.sum(axes)
    return arguments.batched_as(input, y.astype(input.dtype))


def _max(
    name: str, rank: int, input: Tensor, output_size: OutputSize, return_indices: bool
) -> Maxima:
    x = conversion.widen(arguments.batched(name, input, rank))
    # No mask is needed: repeating a window's last element doesn't move its first maximum.
    windows, _ = _windows(name, x, output_size)
    indices = None
    if arguments.flag(name, "return_indices", return_indices):
        indices, _ = _windows(name, creation.positions((1, 1, *x.shape[2:]), x.device), output_size)
    return maxima(input, windows, None, indices)


def _windows(name: str, x: Tensor, output_size: OutputSize) -> tuple[Tensor, Tensor | None]:
    """[batch, channels, *output_size, *longest window], and a mask if the windows differ in size.

    A shorter window is filled up with its last element, where the mask is false.
    """
    rank, sizes = x.ndim - 2, x.shape[2:]
    if 0 in sizes:
        raise ShapeError(f"{name}: an input of size {sizes} has nothing to pool.")
    masks = []
    for number, wanted in enumerate(_checked_size(name, rank, output_size)):
        size, axis = sizes[number], 2 + 2 * number
        count = wanted or size
        if same(size % count, 0):
            x = x.reshape((*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]))
            continue
        index, lasts = _places(size, count, x.device)
        x = selection.take_valid(x, index.clip(max=lasts), axis)
        shape = [1] * 2 * rank
        shape[number], shape[rank + number] = index.shape
        masks.append((index <= lasts).reshape(shape))
    order = (*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    windows = movement.permute_dims(x, (0, 1, *(2 + axis for axis in order)))
    return windows, functools.reduce(operator.and_, masks) if masks else None


def _places(size: int, count: int, device: str) -> tuple[Tensor, Tensor]:
    """[count, longest window]: positions from each window's start, and [count, 1]: its last."""
    if is_free(size) or is_free(count):
        numbers = creation.positions((count, 1), device)
        taps = creation.positions(((size + count - 1) // count + 1,), device)
        return numbers * size // count + taps, ((numbers + 1) * size - 1) // count
    starts = np.arange(count)[:, None] * size // count
    lasts = (np.arange(1, count + 1)[:, None] * size - 1) // count
    index = starts + np.arange((lasts - starts).max() + 1)
    return creation.tensor(index, device=device), creation.tensor(lasts, device=device)


def _checked_size(name: str, rank: int, output_size: OutputSize) -> tuple[int | None, ...]:
    sizes = tuple(output_size) if isinstance(output_size, Sequence) else (output_size,) * rank
    if len(sizes) != rank:
        raise ArgumentError(
            f"{name}: output_size must be an int or {rank} sizes, got {output_size!r}."
        )
    return tuple(
        None if size is None else checks.size(name, "output_size", size, least=1) for size in sizes
    )


class _AdaptivePool(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = _checked_size(type(self).__name__, self._rank, output_size)


class AdaptiveAvgPool1d(_AdaptivePool):
    """Means: [batch, channels, length] -> [batch, channels, output_size]."""

    _rank = 1

    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_AdaptivePool):
    """Means: [batch, channels, height, width] -> [batch, channels, *output_size]."""

    _rank = 2

    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(_AdaptivePool):
    """Means: [batch, channels, depth, height, width] -> [batch, channels, *output_size]."""

    _rank = 3

    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool3d(input, self.output_size)


class _AdaptiveMaxPool(_AdaptivePool):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size)
        self.return_indices = arguments.flag(type(self).__name__, "return_indices", return_indices)

    def forward(self, input: Tensor) -> Maxima:
        return_indices = getattr(self, "return_indices", False)  # older pickles lack it
        return _max(type(self).__name__, self._rank, input, self.output_size, return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Maxima: [batch, channels, length] -> [batch, channels, output_size]."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Maxima: [batch, channels, height, width] -> [batch, channels, *output_size]."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Maxima: [batch, channels, depth, height, width] -> [batch, channels, *output_size]."""

    _rank = 3
