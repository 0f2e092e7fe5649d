"""Finding the contractions that slide a 3x3 window by single steps, and planning their kernels.

Winograd's F(2x2, 3x3) takes 16 multiplications for a patch of 2x2 positions, where plain sums take
36. Each 4x4 patch of the input and each filter is transformed into 16 points, and every point
has a matrix product of its own. A weight's gradient is the transpose of the same steps.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from singe.compiler.cpu import tiling
from singe.compiler.cpu.kernels import (
    POINTS,
    Address,
    FilterKernel,
    KernelCall,
    Operand,
    Packing,
    ProductKernel,
    WinogradGradientKernel,
    WinogradKernel,
)
from singe.compiler.cpu.plan import Call
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import ceil_div, round_up, task_count
from singe.compiler.ir.stage import Buffer, Instruction
from singe.compiler.ir.strided import Dim
from singe.compiler.lowering.winograd import repays_winograd
from singe.core import dtypes
from singe.core.ops import Shape
from singe.graph.sizes import greatest, is_static, typical

_POINTS_BYTES = 768 * 1024  # of the patches that are transformed at a time
_FEWEST_PATCHES = 24  # at a time, or the filters would stream in too slowly
_MOST_PATCHES = 48
_GRADIENT_PATCHES = 32
_TOTALS_BYTES = 256 * 1024
_WIDEST_TOTALS = 128
_PARTS = (1, 2, 4, 8)  # into which tasks may cut the filters
_FILTER_CHANNELS = 16  # transposed at a time
_FILTER_TASKS = 8
# In cycles:
_TRANSFORM = 25.0  # of a vector of a patch
_TASK = 500
_BYTE_FROM_AFAR = 1 / 12  # what prefetching doesn't hide


class _Tile(NamedTuple):
    rows: int
    vectors: int


def rewritten(calls: Sequence[Call], target: Target) -> list[Call]:
    result: list[Call] = []
    for call in calls:
        if not isinstance(call, KernelCall) or not _is_candidate(call.kernel, target):
            result.append(call)
        elif kernel := _convolution(call.kernel, target):
            filters = _filters(kernel)
            size = round_up(kernel.sizes[-1], filters.width) * filters.channels * POINTS
            points = Operand(Buffer(size, kernel.dtype), 0)
            result.append(KernelCall(filters, (points, call.operands[1]), call.origins[:1]))
            result.append(call._replace(kernel=kernel, operands=(*call.operands, points)))
        else:
            result.append(call._replace(kernel=_gradient(call.kernel, target) or call.kernel))
    return result


def _is_candidate(kernel: object, target: Target) -> bool:
    """A template has no sizes to go by, and float64 is chosen for its accuracy."""
    if not isinstance(kernel, ProductKernel) or target.any_size:
        return False
    return kernel.dtype is dtypes.float32 and not kernel.tiling.bfloat16


@functools.lru_cache(maxsize=64)
def _convolution(kernel: ProductKernel, target: Target) -> WinogradKernel | None:
    """Results [images, height, width, filters], or without images; a sum over [3, 3, channels]."""
    match kernel.summed:
        case Dim(3, down, _), Dim(3, across, _), Dim(channels, 1, _) if len(kernel.sizes) in (3, 4):
            *images, height, width, filters = kernel.sizes
        case _:
            return None
    slides = kernel.left[-3:] == (down, across, 0) and not any(kernel.right[:-1])
    if not slides or not repays_winograd(math.prod(images), height, width, channels, filters):
        return None
    count, rows, columns = (typical(n) for n in (math.prod(images), height, width))
    rows, columns, lanes = ceil_div(rows, 2), ceil_div(columns, 2), target.lanes
    most = min(_MOST_PATCHES, max(_FEWEST_PATCHES, _POINTS_BYTES // (POINTS * 4 * channels)))

    def cycles(tile: _Tile, own_images: int, own_rows: int, own_filters: int) -> float:
        patches = own_images * own_rows * columns
        task = _TASK + patches * ceil_div(channels, lanes) * _TRANSFORM
        task += _product_cycles(tile, round_up(patches, tile.rows), own_filters, channels, lanes)
        task += ceil_div(patches, most) * POINTS * 4 * channels * own_filters * _BYTE_FROM_AFAR
        tasks = task_count((count, rows, filters), (own_images, own_rows, own_filters))
        return _cycles_of_all(task, tasks, target)

    shares = [(1, n) for n in _lengths(rows, 8 * _MOST_PATCHES // columns)]
    if is_static(height):
        shares += [(n, rows) for n in _lengths(count, 4 * _MOST_PATCHES // (rows * columns))]
    choices = (
        (tile, *share, _block(filters, parts, tile.vectors * lanes))
        for tile, share, parts in itertools.product(_tiles(filters, target), shares, _PARTS)
    )
    tile, own_images, own_rows, own_filters = min(choices, key=lambda choice: cycles(*choice))
    patches = own_images * own_rows * columns
    slab = round_up(ceil_div(patches, ceil_div(patches, round_up(most, tile.rows))), tile.rows)
    blocks = *[own_images] * len(images), 2 * own_rows, greatest(width, 1), own_filters
    return WinogradKernel(*_planned(kernel, blocks, tile, slab))


def _filters(kernel: WinogradKernel) -> FilterKernel:
    channels = kernel.summed[-1].size
    filters, width = kernel.sizes[-1], kernel.tiling.columns
    at_a_time = _FILTER_CHANNELS // (1 if channels % _FILTER_CHANNELS == 0 else 2)
    run = tiling.dense_run(kernel.summed, (3, 3, at_a_time)) if kernel.right[-1] != 1 else []
    return FilterKernel(
        sizes=(filters,),
        blocks=(_block(filters, _FILTER_TASKS, width),),
        channels=channels,
        at_a_time=at_a_time,
        strides=tuple(dim.right for dim in kernel.summed),
        across=kernel.right[-1],
        dense=tuple(int(axis in run) for axis in range(3)),
        width=width,
        lanes=kernel.tiling.lanes,
    )


@functools.lru_cache(maxsize=64)
def _gradient(kernel: ProductKernel, target: Target) -> WinogradGradientKernel | None:
    """Results [parts, 3, 3, channels, filters] and a sum over [images, height, width], where the
    parts and the images may be missing.
    """
    if len(kernel.summed) not in (2, 3) or kernel.has_margins:
        return None
    *images, (height, down, _), (width, channels, _) = kernel.summed
    if is_static(channels) and kernel.sizes[-2:-1] == (3 * channels,):
        kernel = _with_rows_split(kernel, channels)
    *parts, filters = *kernel.sizes[:-4], kernel.sizes[-1]
    slides = kernel.sizes[-4:-1] == (3, 3, channels) and kernel.left[-4:] == (down, channels, 1, 0)
    if not slides or kernel.right[-4:] != (0, 0, 0, 1):
        return None
    count = math.prod(dim.size for dim in images)
    if not repays_winograd(count, height, width, channels, filters):
        return None
    lanes, copies = target.lanes, typical(math.prod(parts))

    def cycles(tile: _Tile, own_channels: int, own_filters: int) -> tuple[float, float]:
        vectors = ceil_div(own_channels, lanes) + ceil_div(own_filters, lanes)
        slab = _product_cycles(tile, own_channels, own_filters, _GRADIENT_PATCHES, lanes)
        slab += _GRADIENT_PATCHES * vectors * _TRANSFORM
        tasks = copies * task_count((channels, filters), (own_channels, own_filters))
        overflow = max(1, POINTS * 4 * own_channels * own_filters / _TOTALS_BYTES)
        return overflow, _cycles_of_all(slab, tasks, target)

    choices = (
        (tile, own_channels, own_filters)
        for tile in _tiles(filters, target)
        for own_channels in _multiples(channels, lanes)
        for own_filters in _multiples(filters, tile.vectors * lanes)
    )
    tile, *own = min(choices, key=lambda choice: cycles(*choice))
    blocks = *[1] * len(parts), 3, 3, *own
    return WinogradGradientKernel(*_planned(kernel, blocks, tile, _GRADIENT_PATCHES))


def _with_rows_split(kernel: ProductKernel, channels: int) -> ProductKernel:
    """A row of taps and its channels lie together in the input, and so have become one axis."""

    def split(strides: Shape) -> Shape:
        return *strides[:-2], strides[-2] * channels, *strides[-2:]

    def moved(x: Instruction) -> Instruction:
        if not isinstance(x.attr, Address):
            return x
        return x._replace(attr=x.attr._replace(strides=split(x.attr.strides)))

    return kernel._replace(
        sizes=(*kernel.sizes[:-2], 3, channels, kernel.sizes[-1]),
        left=split(kernel.left),
        right=split(kernel.right),
        instructions=tuple(map(moved, kernel.instructions)),
    )


def _planned(kernel: ProductKernel, blocks: Shape, tile: _Tile, slab: int) -> ProductKernel:
    whole = tuple(dim.size for dim in kernel.summed)
    tiles = kernel.tiling._replace(summed_blocks=whole, packing=Packing.NONE, slab=slab)
    return kernel._replace(blocks=blocks, tiling=tiles._replace(**tile._asdict()))


def _tiles(filters: int, target: Target) -> list[_Tile]:
    """The tallest few of each width that has at least four rows."""
    widths = range(1, min(4, ceil_div(filters, target.lanes)) + 1)
    tallest = {v: n for v in widths for n in range(4, 13) if target.has_registers_for(n, v)}
    return [_Tile(n, v) for v, most in tallest.items() for n in range(most, most * 3 // 4, -1)]


def _product_cycles(tile: _Tile, rows: int, columns: int, depth: int, lanes: int) -> float:
    """For all the points, with a cycle to store each sum."""
    vectors = round_up(ceil_div(columns, lanes), tile.vectors)
    return POINTS * (depth * tiling.cycles_of_tiles(rows, vectors, *tile) + rows * vectors)


def _cycles_of_all(task: float, tasks: int, target: Target) -> float:
    """Cores are unequal, so one of them is expected to wait for part of a task."""
    return task * (ceil_div(tasks, max(target.threads, 2)) + 0.25)


def _block(size: int, parts: int, multiple: int) -> int:
    return min(size, round_up(ceil_div(size, parts), multiple))


def _multiples(size: int, unit: int) -> list[int]:
    return [min(size, n * unit) for n in _lengths(ceil_div(size, unit), _WIDEST_TOTALS // unit)]


def _lengths(size: int, most: int) -> list[int]:
    """The lengths, up to `most` but at least 1, that cut `size` into nearly equal parts."""
    longest = max(1, min(size, most))
    return sorted({ceil_div(size, ceil_div(size, n)) for n in range(1, longest + 1)})
