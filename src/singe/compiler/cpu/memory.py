"""The memory plan: when each buffer is alive, and which inputs an output may overwrite."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from singe.compiler.cpu import arena
from singe.compiler.cpu.kernels import Kernel, KernelCall, LoopKernel, ProductKernel
from singe.compiler.cpu.plan import ArenaPlan, ControlCall, Step, buffers_of, may_pause
from singe.compiler.ir.stage import Buffer, Opcode
from singe.compiler.schedule.loop_order import Guard
from singe.graph.sizes import is_static, variable

Schedule = Sequence[Step]


def lifetimes(schedule: Schedule, outside: set[Buffer]) -> dict[Buffer, list[int]]:
    """The first and last use of each buffer but those `outside`, with bodies in their turn."""
    found: dict[Buffer, list[int]] = {}
    for time, buffers in enumerate(_uses(schedule, outside)):
        for buffer in buffers:
            found.setdefault(buffer, [time, time])[1] = time
    return found


def _uses(schedule: Schedule, outside: set[Buffer]) -> Iterator[list[Buffer]]:
    for step in schedule:
        yield (own := [buffer for buffer in buffers_of(step) if buffer not in outside])
        if isinstance(step, ControlCall):
            for body in step.bodies:
                given = {*body.inputs, *body.outputs}
                prologue = list(_uses(body.prologue, given))
                yield from prologue
                yield from _uses(body.schedule, given)
                own = [*own, *itertools.chain(*prologue)]
            yield own


def plan_arena(schedule: Schedule, outside: set[Buffer]) -> ArenaPlan:
    found = lifetimes(schedule, outside)
    sizes = [buffer.bytes for buffer in found]
    if is_static(*sizes):
        offsets, size = arena.place(sizes, list(found.values()))
    else:
        offsets, size = [variable(f"offsets[{n}]") for n in range(len(sizes))], variable("arena")
    return ArenaPlan(dict(zip(found, offsets, strict=True)), size, list(found.values()))


def overwritable_inputs(
    schedule: Schedule,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    *,
    carries: bool = False,
) -> dict[int, int]:
    """Maps an output's position to that of an input that it may overwrite, if that is donated.

    The kernel that writes all of the output must be the input's last reader, and read each element
    in the iteration that writes it. Nothing is overwritten before the last guard or pause.
    With `carries`, an output may only overwrite the input at its own position.
    """
    last_uses = {buffer: time for time, step in enumerate(schedule) for buffer in buffers_of(step)}
    stopping = (t for t, step in enumerate(schedule) if isinstance(step, Guard) or may_pause(step))
    last_guard = -1 if carries else max(stopping, default=-1)
    input_numbers = {buffer: number for number, buffer in enumerate(inputs)}
    unwritten = {buffer: number for number, buffer in enumerate(outputs)}
    pairs: dict[int, int] = {}
    for time, step in enumerate(schedule):
        if not isinstance(step, KernelCall) or not isinstance(
            step.kernel, LoopKernel | ProductKernel
        ):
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
                if (
                    (buffer.size, buffer.dtype, read) == (output.size, output.dtype, places)
                    and buffer in input_numbers
                    and last_uses[buffer] == time
                    and buffer not in unsafe
                    and (not carries or input_numbers[buffer] == number)
                ):
                    pairs[number] = input_numbers.pop(buffer)
                    break
    return pairs


def _is_partial(kernel: Kernel) -> bool:
    """Whether several tasks share a row."""
    if not isinstance(kernel, LoopKernel):
        return False
    dims = zip(kernel.sizes, kernel.blocks, kernel.reduced, strict=True)
    return any(is_reduced and block != size for size, block, is_reduced in dims)
