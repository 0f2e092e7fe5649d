"""A schedule: kernel calls, host calls, guards, and loops and branches with schedules inside."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from singe.compiler.cpu.kernels import KernelCall, MatrixKernel, ProductKernel
from singe.compiler.ir.stage import Buffer, Control, Opcode
from singe.compiler.schedule.loop_order import Guard
from singe.graph.node import HostCall, Loop
from singe.graph.sizes import Point, at_point, is_static, map_sizes, typical

_WORK_OF_A_ROW = 64
_LONG_WORK = 2**30  # tenths of a second, or less


class BodyPlan(NamedTuple):
    inputs: list[Buffer]
    outputs: list[Buffer]
    prologue: list[KernelCall]
    """What runs once, before a loop's first iteration."""
    schedule: list[Step]


class ControlCall(NamedTuple):
    control: Control
    bodies: tuple[BodyPlan, ...] = ()
    spares: tuple[Buffer | None, ...] = ()
    """A second buffer for each carry that its next value cannot overwrite."""


class HostStep(NamedTuple):
    """A return to Python, for a host call that has no kernel. Its buffers are row-major."""

    call: HostCall
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]


Call = KernelCall | ControlCall | HostStep
Step = Call | Guard
Fork = tuple[int, ...]
"""Positions in a schedule. The kernels between two of them are a strand, which one thread runs
while others run the other strands. Running the schedule in order gives the same result."""


class ArenaPlan(NamedTuple):
    """With free axes the offsets and bytes are variables, and each shape is placed on its own."""

    offsets: dict[Buffer, int]
    bytes: int
    lifetimes: list[list[int]]


class Plan(NamedTuple):
    inputs: list[Buffer]
    outputs: list[Buffer]
    schedule: list[Step]
    arena: ArenaPlan
    overwritable: dict[int, int]
    once: tuple[Plan, ...] = ()
    """The run-once part: independent plans that read only weights, which are among `inputs`.
    The schedule reads their outputs, which can be kept until those weights change."""
    forks: tuple[Fork, ...] = ()

    @property
    def cached(self) -> list[Buffer]:
        return [buffer for part in self.once for buffer in part.outputs]

    @property
    def outside(self) -> set[Buffer]:
        """The buffers that are not in the arena."""
        return {*self.inputs, *self.cached, *self.outputs}

    @property
    def calls(self) -> list[KernelCall]:
        return [step for step in all_steps(self.schedule) if isinstance(step, KernelCall)]

    def at(self, point: Point, arena: int) -> Plan:
        """With a value for each free size, to describe it. Its buffers have no true offsets."""

        @functools.cache
        def sized(buffer: Buffer) -> Buffer:
            return Buffer(at_point(point, buffer.size), buffer.dtype)

        def copy(value: Any) -> Any:
            changed = map_sizes(at_point(point, value), sized, Buffer)
            return map_sizes(changed, lambda items: list(map(copy, items)), list)

        offsets = dict.fromkeys(map(sized, self.arena.offsets), 0)
        plan: Plan = copy(self._replace(arena=ArenaPlan(offsets, arena, [])))
        return plan


def all_steps(schedule: Iterable[Step]) -> Iterator[Step]:
    for step in schedule:
        yield step
        for body in step.bodies if isinstance(step, ControlCall) else ():
            yield from all_steps([*body.prologue, *body.schedule])


def buffers_of(step: Step) -> list[Buffer]:
    if isinstance(step, Guard):
        buffers: Iterable[Buffer] = step.failed, step.witness
    elif isinstance(step, ControlCall):
        operands = (operand.buffer for operand in step.control.operands)
        buffers = *operands, *step.control.results, *filter(None, step.spares)
    elif isinstance(step, HostStep):
        buffers = *step.operands, *step.results
    else:
        buffers = (operand.buffer for operand in step.operands)
    return list(dict.fromkeys(buffers))


def written_by(step: Step) -> Sequence[Buffer]:
    if isinstance(step, ControlCall):
        return [*step.control.results, *filter(None, step.spares)]
    if isinstance(step, HostStep):
        return step.results
    return list(step.buffers(Opcode.STORE)) if isinstance(step, KernelCall) else []


def calls_host(step: Step) -> bool:
    return any(isinstance(x, HostStep) for x in all_steps([step]))


def may_pause(step: Step) -> bool:
    """Whether it returns to Python, which may raise: for a host call, or so that Ctrl-C can end a
    long loop.
    """
    if calls_host(step):
        return True
    if not isinstance(step, ControlCall):
        return False
    controls = (x.control.attrs for x in all_steps([step]) if isinstance(x, ControlCall))
    loops = [attrs for attrs in controls if isinstance(attrs, Loop)]
    if any(loop.stops or not is_static(loop.length) for loop in loops):
        return True
    return bool(loops) and work_of([step]) > _LONG_WORK


def work_of(schedule: Iterable[Step]) -> int:
    """Roughly its elements and multiply-adds, with one step of a loop of unknown length."""
    total = _WORK_OF_A_ROW
    for step in schedule:
        if isinstance(step, KernelCall) and isinstance(step.kernel, MatrixKernel):
            total += _WORK_OF_A_ROW + typical(step.kernel.total_work)
        elif isinstance(step, KernelCall):
            summed = step.kernel.summed if isinstance(step.kernel, ProductKernel) else ()
            sizes = *step.kernel.sizes, *(dim.size for dim in summed)
            total += _WORK_OF_A_ROW + math.prod(map(typical, sizes))
        elif isinstance(step, ControlCall):
            loop, times = step.control.attrs, 1
            if isinstance(loop, Loop) and not loop.stops and not loop.is_counted:
                times = typical(loop.length or 0)
            total += times * sum(work_of(body.schedule) for body in step.bodies)
    return total
