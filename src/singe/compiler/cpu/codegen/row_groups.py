"""Reducing as many short rows at once as a vector has lanes, as for a layer that gets one item.

Joining a row's lanes, and then a bias and an activation on one number, would take longer than the
row's sum. A group's totals are joined into one vector, and the rest runs on that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from singe.compiler.cpu.codegen import elementwise
from singe.compiler.cpu.codegen.builder import Builder
from singe.compiler.cpu.codegen.register_tiles import short_term
from singe.compiler.cpu.codegen.scalars import Value
from singe.compiler.cpu.kernels import Address, LoopKernel
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import fitted_width
from singe.compiler.ir.stage import Instruction, Opcode
from singe.core.dtypes import DType
from singe.core.ops import Op
from singe.graph.sizes import is_static

_LEAST_ROWS = 8
_LONGEST_ROW = 512  # elements; longer ones would compete for a few sets of the cache


class RowGroup(NamedTuple):
    axis: int
    """The innermost kept one."""
    rows: int
    """Also the lanes along each."""


def grouped(kernel: LoopKernel, target: Target) -> RowGroup | None:
    """None unless the kernel takes one reduction of floats along the rows of one matrix."""
    kept = [axis for axis, flag in enumerate(kernel.reduced) if not flag]
    if not kept or not kernel.reduced[-1] or not (term := short_term(kernel)):
        return None
    axis, length = kept[-1], math.prod(itertools.compress(kernel.sizes, kernel.reduced))
    if not is_static(length, kernel.sizes[axis], kernel.blocks[axis]):
        return None
    loads, (_, _, dtype, join) = [x for x in term if x.op is Opcode.LOAD], term[-1]
    if any(x.args or x.attr.strides[-1] not in (0, 1) for x in loads):
        return None
    if sum(x.attr.strides[axis] != 0 for x in loads) != 1:
        return None
    if not dtype.is_float or join is Op.MULTIPLY:
        return None
    rows = fitted_width(kernel.sizes[-1], target.lanes * 4 // max(4, dtype.itemsize))
    pays = rows > 1 and length <= _LONGEST_ROW and kernel.blocks[axis] >= _LEAST_ROWS
    return RowGroup(axis, rows) if pays else None


def across(instruction: Instruction, axis: int) -> Instruction:
    """For vectors that run along `axis`. What runs once for a row doesn't use the last axis."""
    if not isinstance(address := instruction.attr, Address):
        return instruction
    strides = (*address.strides[:axis], 0, *address.strides[axis + 1 : -1], address.strides[axis])
    return instruction._replace(attr=address._replace(strides=strides))


def joined(b: Builder, totals: Sequence[Value], join: Op, dtype: DType) -> Value:
    """Each row's result in its lane: a transpose that joins two vectors at each step."""
    while half := len(totals) // 2:
        pairs = zip(totals[:half], totals[half:], strict=True)
        totals = [elementwise.emit(b, join, b.exchanged(x, y, half), dtype) for x, y in pairs]
    return totals[0]
