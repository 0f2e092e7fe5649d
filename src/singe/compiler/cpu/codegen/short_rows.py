"""Running vectors across rows that are too short to fill one, such as the logits of two classes.

Their elements are then moved one at a time, which pays if there is enough arithmetic on them.
"""

from __future__ import annotations

from typing import TypeVar

from singe.compiler.cpu.kernels import Address, LoopKernel
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import SHORT_ROW
from singe.compiler.ir.stage import Instruction, Opcode
from singe.compiler.schedule.materialize import work_of
from singe.graph.sizes import is_static

T = TypeVar("T")

_LEAST_ROWS = 32
# In instructions.
_LEAST_WORK = 20
_ROW_WORK = 4
_JOINING_LANES = 6
_MOVING_AN_ELEMENT = 2


def across_short_rows(kernel: LoopKernel, target: Target) -> LoopKernel:
    """The kernel with its last two axes swapped, if that is faster."""
    if len(kernel.sizes) < 2 or not is_static(*kernel.sizes[-2:], *kernel.blocks[-2:]):
        return kernel
    (rows, length), width = kernel.sizes[-2:], target.lanes
    if length > SHORT_ROW or rows < _LEAST_ROWS or kernel.reduced[-2] or kernel.scratch:
        return kernel
    if kernel.blocks[-2] % width and kernel.blocks[-2] != rows:
        return kernel
    if any(x.op is Opcode.LOAD and x.args for x in kernel.instructions):
        return kernel
    work = sum(1 if isinstance(x.op, Opcode) else work_of(x.op) for x in kernel.instructions)
    joins = sum(x.op is Opcode.REDUCE for x in kernel.instructions) * kernel.reduced[-1]
    scattered = sum(
        len(kernel.phases) if x.op is Opcode.LOAD else 1
        for x in kernel.instructions
        if x.op in (Opcode.LOAD, Opcode.STORE) and x.attr.strides[-2] not in (0, 1)
    )
    along = work + joins * _JOINING_LANES + _ROW_WORK
    across = length * (work / width + scattered * _MOVING_AN_ELEMENT)
    if work < _LEAST_WORK or across > 0.75 * along:
        return kernel
    return kernel._replace(
        sizes=_swapped(kernel.sizes),
        blocks=_swapped(kernel.blocks),
        reduced=_swapped(kernel.reduced),
        instructions=tuple(map(_with_axes_swapped, kernel.instructions)),
        width=width,
    )


def _with_axes_swapped(instruction: Instruction) -> Instruction:
    if not isinstance(address := instruction.attr, Address):
        return instruction
    strides, block_strides = map(_swapped, (address.strides, address.block_strides))
    return instruction._replace(attr=address._replace(strides=strides, block_strides=block_strides))


def _swapped(items: tuple[T, ...]) -> tuple[T, ...]:
    return items[:-2] + items[-2:][::-1]
