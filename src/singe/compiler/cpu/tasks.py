"""Cutting a loop nest into tasks. The cuts follow from shapes alone, never from a thread count,
so sums are always added in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from singe.compiler.ir.strided import Strided
from singe.compiler.schedule.split_reductions import chunk_size, is_split
from singe.core.ops import Shape
from singe.graph.sizes import greatest, is_static, typical

SHORT_ROW = 6
"""With no more elements along the last axis, vectors may run along the axis before it."""
_WORK_PER_TASK = 2**16  # elements times instructions: several microseconds
_MOST_TASKS = 256
_CACHE_LINE = 16  # elements
_MANY_BLOCKS = 32  # so many need not be equal, and a kernel gains from knowing their size
_ENOUGH_TASKS = 8
_WHOLE_ROW = 1024  # elements
_TRANSPOSED_BLOCK = 2**13  # elements; a copy of them stays in L1
_TEMPLATE_CHUNK = 2**14  # elements
_VECTOR_MULTIPLE = 64  # blocks of the vector dimension hold whole vectors of any width


def ceil_div(a: int, b: int) -> int:
    return 1 if a == b else (a + b - 1) // b


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def fitted_width(count: object, most: int) -> int:
    """The narrowest vector for `count` elements, where that is known."""
    return min(most, 1 << (count - 1).bit_length()) if isinstance(count, int) else most


def task_count(sizes: Shape, blocks: Shape) -> int:
    return math.prod(map(ceil_div, sizes, blocks))


def loop_blocks(
    sizes: Shape,
    reduced: Sequence[bool],
    kept: Strided | None,
    work: int,
    *,
    is_template: bool = False,
    across: int | None = None,
) -> Shape:
    """How much of each dimension one task covers. `work` is that of one iteration.

    A template works out its loops at the start of each task, so it gets longer ones. If an operand
    is transposed, a task takes whole cache lines of it, which lie along the axis `across`.
    """
    blocks, multiples = list(sizes), {len(sizes) - 1: _VECTOR_MULTIPLE}
    if is_static(*sizes) and sizes[-1] <= SHORT_ROW and not any(reduced[-2:-1]):
        multiples[len(sizes) - 2] = _CACHE_LINE
    summed = [axis for axis, flag in enumerate(reduced) if flag]
    if kept is not None and is_split(kept):
        chunk = max(chunk_size(kept), is_template * _TEMPLATE_CHUNK // typical(sizes[-1]))
        fill(blocks, summed, chunk, multiples)
    others = [axis for axis, flag in enumerate(reduced) if not flag]
    per_task = _WORK_PER_TASK * (3 if is_template or not is_static(*sizes) else 1) // work
    per_task = max(per_task, math.prod(sizes) // _MOST_TASKS if is_static(*sizes) else 0)
    if across is not None:
        per_task = min(per_task, _TRANSPOSED_BLOCK)
    rows = per_task // math.prod(blocks[axis] for axis in summed)
    if kept is not None and not reduced[-1] and _takes_whole_rows(sizes, blocks, summed[:1]):
        # A task then reads one run of memory, and no other task reads it again.
        rows //= math.prod(sizes[axis] for axis in others if axis > summed[0])
        others = [axis for axis in others if axis < summed[0]]
    if across is not None and across in others and is_static(*sizes):
        others.remove(across)
        multiples[across] = _CACHE_LINE
        fill(blocks, others, rows // min(sizes[across], _CACHE_LINE), multiples)
        rows, others = rows // math.prod(blocks[axis] for axis in others), [across]
    fill(blocks, others, rows, multiples)
    return tuple(blocks)


def shared_blocks(
    sizes: Shape, blocks: Shape, row_axis: int, rows: int, work: int, threads: int
) -> Shape:
    """A product's blocks, cut further if its sums are short beside the `work` that follows them.

    That changes no sum, so the thread count may decide. Blocks hold whole tiles of `rows`.
    """
    if not is_static(*sizes, *blocks):
        return blocks
    wanted = min(threads, math.prod(sizes) * work // (2 * _WORK_PER_TASK))
    if task_count(sizes, blocks) >= wanted:
        return blocks
    cut = list(blocks)
    axes = [*(axis for axis in range(len(sizes) - 1) if axis != row_axis), row_axis]
    share = math.prod(sizes) // (wanted * blocks[-1])
    fill(cut, axes, share, {row_axis: rows})
    return tuple(cut)


def _takes_whole_rows(sizes: Shape, blocks: Sequence[int], first_summed: Sequence[int]) -> bool:
    """Whether a sum down columns has enough chunks to share, without cutting across its rows."""
    if not first_summed or not is_static(sizes[-1]) or sizes[-1] > _WHOLE_ROW:
        return False
    chunks = math.prod(ceil_div(typical(n), typical(k)) for n, k in zip(sizes, blocks, strict=True))
    return chunks >= _ENOUGH_TASKS


def fill(blocks: list[int], axes: Sequence[int], budget: int, multiples: dict[int, int]) -> None:
    """Shrink the blocks along these axes, outer ones first, to about `budget` elements in all."""
    for axis in reversed(axes):
        size, multiple = blocks[axis], multiples.get(axis, 1)
        most = greatest(budget, multiple)
        if not is_static(size) and is_static(most) and typical(size) >= _MANY_BLOCKS * most:
            blocks[axis], budget = most // multiple * multiple, 1
            continue
        count = round(size / most) if is_static(size, most) else (2 * size + most) // (2 * most)
        block = round_up(ceil_div(size, greatest(count, 1)), multiple)
        # A free axis may be empty in one piece of a padded tensor.
        blocks[axis] = min(size, block) if is_static(size, block) else greatest(block, multiple)
        budget //= blocks[axis]
