"""The memory plan: buffers that are never alive together share a place in the arena."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from singe.compiler.cpu.abi import ALIGNMENT
from singe.compiler.cpu.kernels import Kernel, KernelCall, LoopKernel, PackKernel, ScanKernel
from singe.compiler.cpu.tasks import round_up
from singe.compiler.ir.stage import Buffer, Opcode
from singe.compiler.schedule.loop_order import Guard

Schedule = Sequence[KernelCall | Guard]


class ArenaPlan(NamedTuple):
    offsets: dict[Buffer, int]
    bytes: int


def buffers_of(step: KernelCall | Guard) -> list[Buffer]:
    if isinstance(step, Guard):
        return list(dict.fromkeys([step.failed, step.witness]))
    return list(dict.fromkeys(operand.buffer for operand in step.operands))


def _last_uses(schedule: Schedule) -> dict[Buffer, int]:
    return {buffer: time for time, step in enumerate(schedule) for buffer in buffers_of(step)}


def plan_arena(schedule: Schedule, outside: set[Buffer]) -> ArenaPlan:
    """Place every buffer but those `outside`, each in the smallest gap that holds it."""
    last_uses = _last_uses(schedule)
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []  # (start, end), in order
    top = 0
    for time, step in enumerate(schedule):
        buffers = [buffer for buffer in buffers_of(step) if buffer not in outside]
        for buffer in buffers:
            if buffer in offsets:
                continue
            size = round_up(buffer.bytes, ALIGNMENT)
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= size]
            if fitting:
                start, end = min(fitting, key=lambda gap: gap[1] - gap[0])
                place = gaps.index((start, end))
                gaps[place : place + 1] = [(start + size, end)] if start + size < end else []
            else:
                start = gaps.pop()[0] if gaps and gaps[-1][1] == top else top
                top = start + size
            offsets[buffer] = start
        for buffer in buffers:
            if last_uses[buffer] == time:
                _free(gaps, offsets[buffer], offsets[buffer] + round_up(buffer.bytes, ALIGNMENT))
    return ArenaPlan(offsets, top)


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    place = bisect.bisect(gaps, (start, end))
    if place < len(gaps) and gaps[place][0] == end:
        end = gaps.pop(place)[1]
    if place and gaps[place - 1][1] == start:
        place -= 1
        start = gaps.pop(place)[0]
    gaps.insert(place, (start, end))


def overwritable_inputs(
    schedule: Schedule, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> dict[int, int]:
    """Maps an output's position to that of an input that it may overwrite, if that is donated.

    The kernel that writes all of the output must be the input's last reader, and read each element
    in the iteration that writes it. Nothing is overwritten before the last guard.
    """
    last_uses = _last_uses(schedule)
    last_guard = max((t for t, step in enumerate(schedule) if isinstance(step, Guard)), default=-1)
    input_numbers = {buffer: number for number, buffer in enumerate(inputs)}
    unwritten = {buffer: number for number, buffer in enumerate(outputs)}
    pairs: dict[int, int] = {}
    for time, step in enumerate(schedule):
        if isinstance(step, Guard) or isinstance(step.kernel, ScanKernel | PackKernel):
            continue
        kernel, reads = step.kernel, step.buffers(Opcode.LOAD)
        if isinstance(kernel, LoopKernel):
            # After a row's last pass, all that the row needs has been read.
            flags, unsafe = zip(kernel.sizes, kernel.reduced, strict=True), []
            iterations = math.prod(size for size, is_reduced in flags if not is_reduced)
        else:
            iterations, unsafe = math.prod(kernel.sizes), [x.buffer for x in step.operands[:2]]
        for output, places in step.buffers(Opcode.STORE).items():
            number = unwritten.pop(output, None)
            whole = len(places) == 1 and iterations == output.size and not _is_partial(kernel)
            if number is None or time < last_guard or not whole:
                continue
            for buffer, read in reads.items():
                alike = (buffer.size, buffer.dtype) == (
                    output.size,
                    output.dtype,
                ) and read == places
                if (
                    alike
                    and buffer in input_numbers
                    and last_uses[buffer] == time
                    and buffer not in unsafe
                ):
                    pairs[number] = input_numbers.pop(buffer)
                    break
    return pairs


def _is_partial(kernel: Kernel) -> bool:
    """Whether several tasks share a row."""
    if not isinstance(kernel, LoopKernel):
        return False
    dims = zip(kernel.sizes, kernel.blocks, kernel.reduced, strict=True)
    return any(is_reduced and block < size for size, block, is_reduced in dims)
