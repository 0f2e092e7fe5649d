"""Operands that lie across a loop's vectors, and would be moved one element at a time.

A task keeps its block of such an operand on the stack, in the loop's own order. It fills that copy
before its loops, or writes it out after them, in squares that are transposed in registers.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.abi import ALIGNMENT
from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.scalars import POINTER, Index, Value
from singe.compiler.cpu.kernels import SCRATCH, Address, LoopKernel
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import round_up
from singe.compiler.ir.stage import Instruction, Opcode
from singe.compiler.ir.strided import row_major
from singe.graph.sizes import is_static

_STACK_BYTES = 2**16 + 2**15
_LEAST_ITERATIONS = 2**14  # a smaller kernel would not repay the time to compile more code
_SIDES = (8, 4)


class Transpose(NamedTuple):
    access: Instruction
    """The LOAD or STORE that it serves."""
    copy: Address
    size: int
    side: int
    """That of a square."""


def with_transposes(kernel: LoopKernel, target: Target) -> tuple[LoopKernel, list[Transpose]]:
    """The kernel that uses the copies, and what they are."""
    found: list[Transpose] = []
    iterations = math.prod(kernel.sizes)
    if len(kernel.phases) != 1 or (is_static(iterations) and iterations < _LEAST_ITERATIONS):
        return kernel, found
    instructions, room = list(kernel.instructions), _STACK_BYTES
    for number, access in enumerate(instructions):
        if not (side := _side(kernel, access, target)):
            continue
        moving = [bool(step) for step in access.attr.strides]
        shape = [n if flag else 1 for n, flag in zip(kernel.blocks, moving, strict=True)]
        shape[-1] = round_up(shape[-1], side)
        if (room := room - math.prod(shape) * access.dtype.itemsize) < 0:
            break
        strides = tuple(unit * flag for unit, flag in zip(row_major(shape), moving, strict=True))
        copy = Address(SCRATCH - 1 - len(found), strides)
        found.append(Transpose(access, copy, math.prod(shape), side))
        instructions[number] = access._replace(attr=copy)
    return kernel._replace(instructions=tuple(instructions)), found


def _side(kernel: LoopKernel, access: Instruction, target: Target) -> int:
    """The largest square that fits every task's block, or 0 if the access stays as it is."""
    op, args, dtype, address = access
    if not (op is Opcode.STORE or (op is Opcode.LOAD and not args)) or dtype.itemsize < 4:
        return 0
    *outer, last = address.strides
    blocks = [n for n, step in zip(kernel.blocks, address.strides, strict=True) if step]
    if last in (0, 1, -1) or 1 not in outer or address.block_strides:
        return 0
    sizes = [kernel.sizes[axis] for axis in (outer.index(1), -1)]
    if not is_static(*blocks, *sizes):
        return 0
    pairs = zip(sizes, (kernel.blocks[axis] for axis in (outer.index(1), -1)), strict=True)
    most = min(target.lanes * 4 // dtype.itemsize, *(n % block or block for n, block in pairs))
    return next((side for side in _SIDES if side <= most), 0)


@contextlib.contextmanager
def copied(frame: KernelFunction, transposes: list[Transpose]) -> Iterator[None]:
    """Surrounds the loops that use the copies."""
    for transpose in transposes:
        _allocate(frame, transpose)
        if transpose.access.op is Opcode.LOAD:
            _move(frame, transpose)
    yield
    for transpose in transposes:
        if transpose.access.op is Opcode.STORE:
            _move(frame, transpose)


def _allocate(frame: KernelFunction, transpose: Transpose) -> None:
    b, (access, copy, size, _) = frame.b, transpose
    element = elements.in_memory(access.dtype)
    memory = b.entry.alloca(ir.ArrayType(element, size))
    memory.align, memory.type = ALIGNMENT, POINTER
    corner = b.dot((start for start, _ in frame.ranges), copy.strides)
    assert copy.operand is not None
    frame.bind(copy.operand, b.at(memory, element, b.minus(0, corner)))


def _move(frame: KernelFunction, transpose: Transpose) -> None:
    """Fill the copy of what is loaded, or write out that of what is stored."""
    b, (access, copy, _, side) = frame.b, transpose
    element, own = elements.in_memory(access.dtype), access.attr
    across, last = own.strides.index(1), len(own.strides) - 1
    others = [axis for axis, step in enumerate(own.strides[:-1]) if step and axis != across]

    def rows(address: Address, position: dict[int, Index], axis: int) -> list[Value]:
        assert address.operand is not None
        corner = b.dot(position.values(), (address.strides[n] for n in position))
        first = b.at(frame.pointer(address.operand), element, b.add(corner, address.offset))
        return [b.at(first, element, b.times(n, address.strides[axis])) for n in range(side)]

    (left, right), (top, bottom) = frame.ranges[last], frame.ranges[across]
    for outer in b.nest([frame.ranges[axis] for axis in others]):
        position = dict(zip(others, outer, strict=True))
        for column in b.loop(left, right, side):
            for row in b.loop(top, bottom, side):
                # The last square overlaps the one before it.
                position[last] = b.least(column, b.add(right, -side))
                position[across] = b.least(row, b.add(bottom, -side))
                sources, targets = rows(own, position, last), rows(copy, position, across)
                if access.op is Opcode.STORE:
                    sources, targets = targets, sources
                square = b.transpose([b.load(x, element, side, side) for x in sources])
                for pointer, value in zip(targets, square, strict=True):
                    b.store(pointer, value, side)
