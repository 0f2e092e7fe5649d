"""Choosing a contraction's register tile, cache blocks and tasks, from its shape and the CPU.

With free axes, the tile follows from their typical sizes, and the blocks are formulas.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from singe.compiler.cpu.kernels import Packing, Tiling
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import ceil_div, fill, round_up, task_count
from singe.compiler.ir.strided import Dim
from singe.core.dtypes import DType
from singe.core.ops import Rounding, Shape
from singe.graph.sizes import greatest, is_static, least, typical

_MOST_ROWS = 12
_MOST_PACKED_ROWS = 16
_WIDEST_ROW = 8  # vectors, in a tile of one row
_SLAB = 48  # rows of the left operand packed at a time: three cache lines of each term
_DEPTH = 256  # terms of a sum in one block: a strip of the left operand stays in L1
_PACKED_BYTES = 128 * 1024  # a block of the right operand stays in L2, beside the next one
_SUMS_BYTES = 256 * 1024
_FAR_BYTES = 512 * 1024  # a larger operand isn't in L2, and is worth prefetching
_LEAST_TASK = 2**17  # multiply-adds: several microseconds
# More tasks for each thread even out unequal cores, but pack the operands more often.
_MORE_TASKS_FOR_WORK = {2**21: 1, 2**22: 2, 2**25: 4}
_CACHE_WAY = 4096  # bytes; rows a multiple of this apart compete for the same 8 lines of L1
_CACHE_WAYS = 8
_ROWS_FOR_A_THREAD = 32
_NEARBY = 64  # elements; rows further apart than this are worth packing
_SHORTEST_RUN = 4
_IN_PLACE_BYTES = 16 * 1024  # a transposed left operand's block stays in L1 for all its strips
_SHALLOWEST = 32
_USES_TO_ROUND = 16  # rounding a vector of pairs costs as much as three or four of its uses save
_SHORTEST_ROUNDED_RUN = 8
_FREE_COLUMNS = 256  # so that a product with few rows still has several tasks


@functools.lru_cache(maxsize=256)  # an unrolled loop asks the same again and again
def plan(
    sizes: Shape,
    left: tuple[int, ...],
    right: tuple[int, ...],
    summed: tuple[Dim, ...],
    dtype: DType,
    target: Target,
    rounding: Rounding | None = None,
) -> tuple[tuple[Dim, ...], Shape, Tiling]:
    """The summed dimensions with neighbours merged, the blocks of a task, and the tiling."""
    summed = _merged(summed)
    lanes, usual = target.lanes * 4 // dtype.itemsize, tuple(map(typical, sizes))
    row_axes = [axis for axis in range(len(sizes) - 1) if right[axis] == 0]
    all_rows = math.prod(usual[axis] for axis in row_axes)
    bfloat16 = rounding is Rounding.ALWAYS or (
        rounding is Rounding.IF_FASTER and _repays_rounding(all_rows, usual[-1], summed, target)
    )
    is_far_apart = typical(summed[-1].left) > _NEARBY
    row_axis, rows, vectors = _register_tile(
        usual, left, row_axes, dtype, target, bfloat16, is_far_apart
    )
    repays_packing = bfloat16 or (is_far_apart and usual[-1] > 2 * vectors * lanes)
    is_transposed = row_axis is not None and left[row_axis] == 1
    packs_left, most = is_transposed and repays_packing, _DEPTH * (2 if bfloat16 else 1)
    if is_transposed and not packs_left:
        step = max(1, typical(summed[-1].left) * dtype.itemsize)
        most = min(most, max(_SHALLOWEST, _IN_PLACE_BYTES // step))
    summed_blocks = _summed_blocks(summed, most, bfloat16)

    run = dense_run(summed, summed_blocks)
    if bfloat16 and (last := len(summed) - 1) in run:  # the two terms of a pair are read together
        run = [last] if summed[last].right == 1 else run[: run.index(last)]
    is_near = typical(summed[-1].right) <= _NEARBY or all_rows <= 2 * rows
    if right[-1] == 1 and is_near and is_static(sizes[-1]) and not (target.any_size or bfloat16):
        packing = Packing.NONE
    elif (
        right[-1] != 1 and math.prod(typical(summed_blocks[axis]) for axis in run) >= _SHORTEST_RUN
    ):
        packing = Packing.TRANSPOSE
    else:
        packing = Packing.COPY
    by_row = bfloat16 and not packs_left
    height = _SLAB if target.any_size else min(_SLAB, usual[row_axis or 0])
    slab = round_up(height, rows) if packs_left else rows * by_row
    depth = math.prod(dim.size for dim in summed)

    def is_far(count: int) -> bool:
        return typical(count) * dtype.itemsize >= _FAR_BYTES and not target.any_size

    def moving(strides: Sequence[int]) -> int:
        return math.prod(size for size, stride in zip(sizes, strides, strict=True) if stride)

    prefetches = (
        len(summed) == 1 and is_far(moving(left) * depth),
        _is_evenly_spaced(summed, summed_blocks) and is_far(moving(right) * depth),
        is_far(math.prod(sizes)),
    )
    in_blocks = least(1, task_count(tuple(dim.size for dim in summed), summed_blocks) - 1)
    dense = tuple(int(packing is Packing.TRANSPOSE and axis in run) for axis in range(len(summed)))
    tile = row_axis, rows, vectors, lanes
    tiling = Tiling(
        *tile, summed_blocks, in_blocks, packing, dense, slab, prefetches, bfloat16, by_row
    )
    choose = _task_blocks if is_static(*sizes) else _free_task_blocks
    return summed, choose(sizes, row_axes, depth, tiling, dtype, target), tiling


def _repays_rounding(rows: int, columns: int, summed: Sequence[Dim], target: Target) -> bool:
    """bfloat16 halves the arithmetic, but both operands must be packed, the left one in runs."""
    run, *outer = (typical(dim.size) for dim in reversed(summed))
    is_deep = run >= _SHORTEST_ROUNDED_RUN and run * math.prod(outer) >= 2 * _USES_TO_ROUND
    return target.is_fast_at_bfloat16 and is_deep and min(rows, columns) >= _USES_TO_ROUND


def dense_run(summed: Sequence[Dim], blocks: Shape) -> list[int]:
    """The summed axes that make one contiguous run in a block of the right operand."""
    run, length = [], 1
    for axis in sorted(range(len(summed)), key=lambda axis: typical(summed[axis].right)):
        if summed[axis].right not in (length, -length):
            break
        run.append(axis)
        length *= summed[axis].size
        if blocks[axis] != summed[axis].size:
            break
    return run


def _is_evenly_spaced(summed: Sequence[Dim], blocks: Shape) -> bool:
    """Whether a block's terms have one stride in the right operand."""
    pairs = zip(summed, blocks, strict=True)
    dims = sorted(((dim.right, n) for dim, n in pairs if n != 1), key=lambda x: typical(x[0]))
    steps = itertools.pairwise(dims)
    return all(outer == inner * block for (inner, block), (outer, _) in steps)


def _merged(summed: Sequence[Dim]) -> tuple[Dim, ...]:
    merged: list[Dim] = []
    for size, left, right in summed:
        if merged and merged[-1][1:] == (size * left, size * right):
            size *= merged.pop().size
        merged.append(Dim(size, left, right))
    return tuple(merged)


def _register_tile(
    sizes: Shape,
    left: Sequence[int],
    row_axes: list[int],
    dtype: DType,
    target: Target,
    bfloat16: bool,
    is_far_apart: bool,
) -> tuple[int | None, int, int]:
    columns = ceil_div(sizes[-1], target.lanes * 4 // dtype.itemsize)

    if target.any_size and row_axes:
        # Each tile is another template. Its rows' offsets take a register each, so they are few.
        rows = 6 if target.registers <= 16 else 8
        axis = min(reversed(row_axes), key=lambda axis: round_up(sizes[axis], rows) / sizes[axis])
        return axis, rows, min(columns, 2)

    def heights(axis: int | None) -> Sequence[int]:
        if axis is None:
            return [1]
        most = _MOST_ROWS if left[axis] * dtype.itemsize % _CACHE_WAY else 8
        if bfloat16 and left[axis] == 1:  # each pair's rows are then packed by one store
            return [min(sizes[axis], rows) for rows in (8, _MOST_PACKED_ROWS)]
        most = min(sizes[axis], _MOST_PACKED_ROWS if bfloat16 else most)
        # A slab's strips are filled side by side, and often fall into the same sets of L1.
        is_packed = left[axis] == 1 and is_far_apart and sizes[axis] > _SLAB * 2 // 3
        return range(_SLAB // _CACHE_WAYS if is_packed else 1, most + 1)

    def cost(tile: tuple[int | None, int, int]) -> float:
        axis, rows, vectors = tile
        height = 1 if axis is None else sizes[axis]
        total = cycles_of_tiles(height, columns, rows, vectors, 6 if bfloat16 else 4)
        scattered = axis is not None and axis != row_axes[-1]
        return total / height * (1.1 if scattered else 1)

    axes: Sequence[int | None] = row_axes
    tiles = [
        (axis, rows, vectors)
        for axis in axes or [None]
        for vectors in range(1, min(columns, 4 if row_axes else _WIDEST_ROW) + 1)
        for rows in heights(axis)
        if target.has_registers_for(rows, vectors, bfloat16) or axis is None
    ]
    return min(tiles, key=cost)


def cycles_of_tiles(height: int, width: int, rows: int, vectors: int, latency: int = 4) -> float:
    """For one term of a block that is `width` vectors wide.

    Two multiply-adds and two loads start in a cycle. The vectors come from L2, and so cost more
    than the rows.
    """
    return sum(
        down * across * (max(r * v / 2, (r + v) / 2, latency) + 0.08 * r + 0.15 * v)
        for down, r in ((height // rows, rows), (1, height % rows))
        for across, v in ((width // vectors, vectors), (1, width % vectors))
        if r * v
    )


def _summed_blocks(summed: Sequence[Dim], budget: int, bfloat16: bool) -> Shape:
    """Cut the dimensions that are outermost in the right operand, to keep its blocks compact."""
    blocks = [dim.size for dim in summed]
    for axis in sorted(range(len(summed)), key=lambda axis: typical(summed[axis].right)):
        size, unit = blocks[axis], 2 if bfloat16 and axis == len(summed) - 1 else 1
        even_share = round_up(ceil_div(size, ceil_div(size, budget)), unit)
        if not is_static(size, budget):
            blocks[axis] = even_share
        elif size > budget * 4 // 3:
            # A block that divides the size saves compiling the kernel again for the remainder.
            divisors = [n for n in range(budget // 3 + 1, budget + 1) if size % n == 0]
            blocks[axis] = max((n for n in divisors if n % unit == 0), default=even_share)
        budget = greatest(1, budget // blocks[axis])
    return tuple(blocks)


def _task_blocks(
    sizes: Shape,
    row_axes: list[int],
    total_depth: int,
    tiling: Tiling,
    dtype: DType,
    target: Target,
) -> Shape:
    """The blocks that waste least on packing, among those that fit and give enough tasks."""
    depth, threads = _deepest_block(tiling), max(target.threads, 2)
    wanted = _tasks_wanted(math.prod(sizes) * typical(total_depth), threads)
    packing_cost = {Packing.NONE: 0.5, Packing.COPY: 1.5, Packing.TRANSPOSE: 3}[tiling.packing]
    multiples = {} if tiling.row_axis is None else {tiling.row_axis: tiling.rows}
    by_nesting = sorted(row_axes, key=lambda axis: axis == tiling.row_axis)
    all_rows = math.prod(sizes[axis] for axis in row_axes)

    # A weight's gradient, whose rows are the columns of the forward product. If each thread has the
    # same ones in both, the weight and its optimizer state never move between cores' caches.
    keeps_rows = tiling.slab > 0 and not tiling.by_row and all_rows >= _ROWS_FOR_A_THREAD * threads

    def blocks_for(down: int, across: int) -> Shape:
        blocks = [size if axis in row_axes else 1 for axis, size in enumerate(sizes)]
        fill(blocks, by_nesting, ceil_div(all_rows, down), multiples)
        blocks[-1] = min(sizes[-1], round_up(ceil_div(sizes[-1], across), tiling.columns))
        return tuple(blocks)

    def cost(blocks: Shape) -> tuple[float, ...]:
        rows, columns = math.prod(blocks[:-1]), blocks[-1]
        overflow = max(1, depth * columns * dtype.itemsize / _packed_bytes(tiling, target))
        if tiling.sums_in_blocks:
            overflow = max(overflow, rows * columns * dtype.itemsize / _SUMS_BYTES)
        tasks = task_count(sizes, blocks)
        waste = packing_cost / rows + (2 if tiling.slab else 1) / columns
        is_mixed = keeps_rows and ceil_div(all_rows, rows) % threads != 0
        return overflow, -min(tasks, wanted), is_mixed, waste, tasks

    downs, acrosses = (
        _part_counts(count) for count in (all_rows, ceil_div(sizes[-1], tiling.columns))
    )
    return min((blocks_for(down, across) for down in downs for across in acrosses), key=cost)


def _free_task_blocks(
    sizes: Shape,
    row_axes: list[int],
    total_depth: int,
    tiling: Tiling,
    dtype: DType,
    target: Target,
) -> Shape:
    """As many columns as fit the cache, and then as many rows as give enough tasks."""
    widest = _packed_bytes(tiling, target) // (_deepest_block(tiling) * dtype.itemsize)
    widest = max(1, min(widest, _FREE_COLUMNS) // tiling.columns) * tiling.columns
    blocks = [size if axis in row_axes else 1 for axis, size in enumerate(sizes)]
    across = greatest(1, ceil_div(sizes[-1], widest))
    blocks[-1] = tiling.columns * greatest(1, ceil_div(sizes[-1], across * tiling.columns))
    if is_static(sizes[-1]):
        blocks[-1] = min(blocks[-1], sizes[-1])
    others = math.prod(n for axis, n in enumerate(sizes[:-1]) if axis not in row_axes)
    wanted = _tasks_wanted(math.prod(sizes) * total_depth, max(target.threads, 2))
    down = greatest(1, ceil_div(wanted, greatest(1, others * across)))
    rows = ceil_div(math.prod(sizes[axis] for axis in row_axes), down)
    if tiling.sums_in_blocks:
        rows = least(rows, _SUMS_BYTES // (typical(blocks[-1]) * dtype.itemsize))
    multiples = {} if tiling.row_axis is None else {tiling.row_axis: tiling.rows}
    fill(blocks, sorted(row_axes, key=lambda axis: axis == tiling.row_axis), rows, multiples)
    return tuple(blocks)


def _packed_bytes(tiling: Tiling, target: Target) -> int:
    """Wider blocks read the left operand less often. CPUs with AVX-512 or fast bfloat16 have twice
    the L2, but pairs are packed from a block of twice their size.
    """
    if tiling.bfloat16:
        return _PACKED_BYTES * 3 // 2
    return _PACKED_BYTES * max(1, target.lanes // 8)


def _deepest_block(tiling: Tiling) -> int:
    """A pair counts as one term."""
    depth = math.prod(tiling.summed_blocks)
    return ceil_div(depth, 2 if tiling.bfloat16 else 1) if is_static(depth) else _DEPTH


def _tasks_wanted(work: int, threads: int) -> int:
    steps = _MORE_TASKS_FOR_WORK.items()
    each = 1 + sum(more * least(1, work // (threads * enough)) for enough, more in steps)
    wanted: int = least(each * threads, work // _LEAST_TASK)
    return wanted


def _part_counts(most: int) -> list[int]:
    """1, 2, 4, 6, 8, 12, 16, 24 ..., up to `most`."""
    powers = [2**n for n in range(most.bit_length())]
    return sorted({most, *powers, *(3 * power for power in powers[1:] if 3 * power < most)})
