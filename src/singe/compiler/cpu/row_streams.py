"""Reducing the rows of a large matrix from several places at a time.

A product with a vector waits for memory, and one run of addresses keeps too few requests in flight.
Four runs that lie far apart read a third faster. Neighbouring rows would be no such runs, since
each ends before the CPU's prefetcher has picked it up.
"""

from __future__ import annotations

from singe.compiler.cpu.kernels import Address, LoopKernel
from singe.compiler.cpu.tasks import ceil_div
from singe.compiler.ir.stage import Code, Opcode
from singe.graph.sizes import is_static

_STREAMS = 4
_FAR_BYTES = 2**19  # a smaller matrix is likely to be in L2
_LEAST_ROWS = 8 * _STREAMS
_MOST_INSTRUCTIONS = 40  # with more, the loads are not what takes the time


def in_streams(kernel: LoopKernel) -> LoopKernel:
    """Each iteration reduces a row of every quarter, in the same order of terms.

    If the quarters overlap, a few results are stored twice.
    """
    if not _waits_for_memory(kernel):
        return kernel
    (rows, length), (roots,) = kernel.sizes, kernel.phases
    each, code = ceil_div(rows, _STREAMS), Code()
    totals, finals = list[int](), list[int]()
    for stream in range(_STREAMS):
        first, numbers = min(stream * each, rows - each), list[int]()
        for op, args, dtype, attr in kernel.instructions:
            if isinstance(attr, Address):
                attr = attr._replace(offset=attr.offset + first * attr.strides[0])
            numbers.append(code.add(op, tuple(numbers[arg] for arg in args), dtype, attr))
        totals += (numbers[root] for root in roots)
        finals += (numbers[root] for root in kernel.finals)
    return kernel._replace(
        sizes=(each, length),
        blocks=(ceil_div(kernel.blocks[0], _STREAMS), kernel.blocks[1]),
        instructions=tuple(code.instructions),
        phases=(tuple(dict.fromkeys(totals)),),
        finals=tuple(finals),
    )


def _waits_for_memory(kernel: LoopKernel) -> bool:
    """Whether it is one short pass along each row of one large matrix."""
    instructions = kernel.instructions
    if kernel.reduced != (False, True) or not is_static(*kernel.sizes):
        return False
    if [[instructions[root].op for root in roots] for roots in kernel.phases] != [[Opcode.REDUCE]]:
        return False
    rows, length = kernel.sizes
    loads = [x for x in instructions if x.op is Opcode.LOAD]
    if any(x.args or x.attr.strides[1] not in (0, 1) for x in loads):
        return False
    match [x for x in loads if all(x.attr.strides)]:
        case [matrix]:
            is_far = rows * length * matrix.dtype.itemsize >= _FAR_BYTES
            return is_far and rows >= _LEAST_ROWS and len(instructions) <= _MOST_INSTRUCTIONS
    return False
