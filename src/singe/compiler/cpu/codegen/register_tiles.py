"""Unrolling a reduction whose neighbouring results read the same elements, as sliding windows do.

Several results are then kept in registers, and each element is loaded once for all of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from singe.compiler.cpu.kernels import Address, LoopKernel
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import fitted_width
from singe.compiler.ir.stage import Code, Instruction, Opcode
from singe.core.ops import Shape
from singe.graph.sizes import is_static, typical

_LEAST_ITERATIONS = 2**16  # a smaller kernel would not repay the time to compile more code
_LONGEST_TERM = 4  # instructions; with more, the loads are not what takes the time
_MOST_INSTRUCTIONS = 320
_MOST_TERMS = 64
_MOST_COPIES = 8
_LATENCY = 4  # cycles of a multiply-add
_UNEVEN = 1.5  # how much better a tile must be, to repay compiling a loop for what is left over


class RegisterTile(NamedTuple):
    kernel: LoopKernel
    """Its instructions do several iterations of the original's at once."""
    copies: Shape
    """How many, along each axis."""
    uneven: int | None
    """The kept axis, if any, at whose end some iterations may be left over."""
    totals: dict[int, int]
    """For each REDUCE, in the order in which they run: the one to whose total it contributes."""


def tiled(kernel: LoopKernel, target: Target) -> RegisterTile | None:
    """None if too few loads would be saved."""
    term = short_term(kernel)
    if not term or typical(math.prod(kernel.sizes)) < _LEAST_ITERATIONS:
        return None
    loads = [x.attr for x in term if x.op is Opcode.LOAD]
    if not loads or any(address.strides[-1] not in (0, 1) for address in loads):
        return None

    def cycles(copies: Shape) -> float:
        """For one term. Two loads and two multiply-adds start in a cycle."""
        terms, shifts = math.prod(copies), list(_shifts(copies))
        count = sum(len({_offset(address, shift) for shift in shifts}) for address in loads)
        chain = math.prod(itertools.compress(copies, kernel.reduced))
        each = (max(count / 2, terms / 2, _LATENCY * chain) + count / 4 + 1) / terms
        if (axis := _uneven_axis(kernel, copies)) is None:
            return each
        block, most = kernel.blocks[axis], copies[axis]
        left_over = block % most / block if is_static(block) else most / 2 / typical(block)
        return _UNEVEN * each + left_over * _LATENCY

    copies = min(_choices(kernel, len(term), target), key=cycles)
    shifts = list(_shifts(copies))
    if all(len({_offset(address, x) for x in shifts}) == len(shifts) for address in loads):
        return None
    lanes = target.lanes * 4 // max(4, *(x.dtype.itemsize for x in term[:-1]))
    tile = _unrolled(kernel, kernel.phases[0][0], copies, loads)
    return tile._replace(kernel=tile.kernel._replace(width=fitted_width(kernel.sizes[-1], lanes)))


def short_term(kernel: LoopKernel) -> list[Instruction]:
    """The instructions up to the REDUCE, if the kernel repeats only those and they are few."""
    match kernel.phases:
        case ((root,),) if kernel.instructions[root].op is Opcode.REDUCE:
            term = _needed_for(root, kernel.instructions)
            return term if len(term) <= _LONGEST_TERM else []
    return []


def _needed_for(root: int, instructions: Sequence[Instruction]) -> list[Instruction]:
    needed = {root}
    for number in range(root, -1, -1):
        needed.update(instructions[number].args if number in needed else ())
    return [instructions[number] for number in sorted(needed)]


def _choices(kernel: LoopKernel, term_length: int, target: Target) -> Iterator[Shape]:
    """The copies along each axis: of the two innermost kept ones, and the innermost reduced one."""
    *outer, _ = kernel.reduced
    kept, reduced = ([n for n, flag in enumerate(outer) if flag is kind] for kind in (False, True))
    axes = kept[-2:] + reduced[-1:]

    def factors(axis: int) -> list[int]:
        counts = range(1, _MOST_COPIES + 1 if axis in axes else 2)
        return [n for n in counts if axis in kept[-1:] or _divides(n, kernel, axis)]

    finishing = len(kernel.instructions) - term_length
    for copies in itertools.product(*map(factors, range(len(kernel.sizes)))):
        totals, terms = math.prod(copies[axis] for axis in kept), math.prod(copies)
        fits = totals <= target.registers // 2 + 1 and terms <= _MOST_TERMS
        if terms == 1 or (fits and totals * finishing + 2 * terms <= _MOST_INSTRUCTIONS):
            yield copies


def _divides(count: int, kernel: LoopKernel, axis: int) -> bool:
    return count == 1 or not (kernel.sizes[axis] % count or kernel.blocks[axis] % count)


def _uneven_axis(kernel: LoopKernel, copies: Shape) -> int | None:
    return next((axis for axis, n in enumerate(copies) if not _divides(n, kernel, axis)), None)


def _unrolled(kernel: LoopKernel, root: int, copies: Shape, loads: list[Address]) -> RegisterTile:
    shifts = list(_shifts(copies))
    # In the order of the operand with most loads, each of which then needs a register only briefly.
    leader = max(loads, key=lambda address: len({_offset(address, x) for x in shifts}))
    shifts.sort(key=lambda shift: typical(_offset(leader, shift) - leader.offset))
    code, first_terms = Code(), dict[Shape, int]()
    totals, finals = dict[int, int](), list[int]()
    for shift in shifts:
        result = tuple(0 if flag else n for n, flag in zip(shift, kernel.reduced, strict=True))
        is_first = result not in first_terms
        numbers: list[int] = []
        for number, (op, args, dtype, attr) in enumerate(kernel.instructions):
            if isinstance(attr, Address):
                attr = attr._replace(offset=_offset(attr, shift))
            if number == root:  # equal terms must not be merged, since each one counts
                attr = attr, shift
            numbers.append(code.add(op, tuple(numbers[arg] for arg in args), dtype, attr))
        totals[numbers[root]] = first_terms.setdefault(result, numbers[root])
        finals += (numbers[number] for number in kernel.finals if is_first)
    instructions = code.instructions
    for number in totals:
        instructions[number] = instructions[number]._replace(attr=kernel.instructions[root].attr)
    unrolled = kernel._replace(
        instructions=tuple(instructions), phases=(tuple(totals),), finals=tuple(finals)
    )
    return RegisterTile(unrolled, copies, _uneven_axis(kernel, copies), totals)


def _shifts(copies: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, copies))


def _offset(address: Address, shift: Shape) -> int:
    return address.offset + sum(n * step for n, step in zip(shift, address.strides, strict=True))
