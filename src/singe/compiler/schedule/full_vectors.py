"""Rewriting stages so that their innermost loop is long and reads contiguous memory.

A loop's order suits its large operands. Small ones, such as the weights of a depthwise convolution
or the statistics of a group norm, are copied to suit the loop.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator

from singe.compiler.ir.stage import Access, Buffer, Instruction, Opcode, Stage
from singe.compiler.ir.strided import Strided, row_major, sizes_between
from singe.compiler.schedule.split_reductions import partial_type
from singe.core.ops import Shape
from singe.graph.sizes import typical

_SHORT_RUN = 16  # elements; fewer leave lanes empty
_USES_FOR_A_COPY = 8
_TERMS_FOR_A_STEP = 16
_LEAST_SIZE = 2**12  # iterations; a smaller loop takes less time than a further kernel


def with_full_vectors(stages: Iterable[Stage]) -> list[Stage]:
    result: list[Stage] = []
    copies: dict[Access, Buffer] = {}
    for stage in stages:
        if stage.opaque or stage.product or typical(stage.size) < _LEAST_SIZE:
            result.append(stage)
            continue
        first, *others = _in_two_steps(stage)
        result += [*_with_dense_operands(first, copies), *others]
    return result


def has_short_runs(kept: Strided) -> bool:
    """Whether a reduction joins a few neighbours, and many elements that lie further apart."""
    if len(kept.dims) < 3 or typical(kept.size) < _LEAST_SIZE:
        return False
    *outer, (run, stride) = kept.dims
    terms = math.prod(typical(size) for size, step in outer if not step)
    return not stride and typical(run) < _SHORT_RUN and terms >= _TERMS_FOR_A_STEP


def _in_two_steps(stage: Stage) -> list[Stage]:
    """Such a reduction first keeps the neighbours apart, so that vectors run across them."""
    result, kept = stage.store
    if stage.join is None or not has_short_runs(kept):
        return [stage]
    run = kept.sizes[-1]
    partial = Buffer(result.size * run, partial_type(result.dtype))
    apart = Strided.of(kept.sizes, [*(step * run for _, step in kept.dims[:-1]), 1])
    whole = Access(partial, Strided.identity(partial.size))
    together = Access(result, Strided.of([result.size, run], [1, 0]))
    return [
        dataclasses.replace(stage, store=Access(partial, apart)),
        Stage((_load(whole),), together, stage.join, origins=stage.origins),
    ]


def _with_dense_operands(stage: Stage, copies: dict[Access, Buffer]) -> Iterator[Stage]:
    """The copies that are not among `copies` yet, and the stage that reads them."""
    sizes = sizes_between(set().union(*(strided.cuts() for strided in stage.maps())))
    instructions = list(stage.instructions)
    for number, (op, args, _, access) in enumerate(instructions):
        if not sizes or op is not Opcode.LOAD or args:
            continue
        if not (axes := _axes_to_copy(stage, sizes, access)):
            continue
        strides, shape = access.strided.strides_over(sizes), [sizes[axis] for axis in axes]
        order = Strided.of(shape, (strides[axis] for axis in axes), access.strided.offset)
        source = Access(access.buffer, order)
        if source not in copies:
            copies[source] = Buffer(order.size, access.buffer.dtype)
            copy = Access(copies[source], Strided.identity(order.size))
            yield Stage((_load(source),), copy, origins=stage.origins)
        places = dict(zip(axes, row_major(shape), strict=True))
        reading = Strided.of(sizes, (places.get(axis, 0) for axis in range(len(sizes))))
        instructions[number] = _load(Access(copies[source], reading))
    yield dataclasses.replace(stage, instructions=tuple(instructions))


def _axes_to_copy(stage: Stage, sizes: Shape, access: Access) -> list[int]:
    """The loops that span a useful copy of an operand, if there is one."""
    strides, last = access.strided.strides_over(sizes), len(sizes) - 1
    axes = [axis for axis in range(last) if strides[axis]] + [last]
    if typical(stage.size) < _USES_FOR_A_COPY * math.prod(typical(sizes[axis]) for axis in axes):
        return []
    if strides[last] not in (0, 1, -1):
        return axes if stage.join else []
    # It is the same along a short run, and without it the run would go on.
    if strides[last] or last - 1 not in axes or typical(sizes[last]) >= _SHORT_RUN:
        return []
    return [] if sizes[last] in stage.store.strided.cuts() else axes


def _load(access: Access) -> Instruction:
    return Instruction(Opcode.LOAD, (), access.buffer.dtype, access)
