"""A schedule: kernel calls, guards, and loops and branches whose bodies are schedules too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from singe.compiler.cpu.kernels import KernelCall
from singe.compiler.ir.stage import Buffer, Control, Opcode
from singe.compiler.schedule.loop_order import Guard
from singe.graph.node import Loop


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


Call = KernelCall | ControlCall
Step = KernelCall | ControlCall | Guard


class ArenaPlan(NamedTuple):
    offsets: dict[Buffer, int]
    bytes: int


class Plan(NamedTuple):
    inputs: list[Buffer]
    outputs: list[Buffer]
    schedule: list[Step]
    arena: ArenaPlan
    overwritable: dict[int, int]

    @property
    def calls(self) -> list[KernelCall]:
        return [step for step in all_steps(self.schedule) if isinstance(step, KernelCall)]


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
    else:
        buffers = (operand.buffer for operand in step.operands)
    return list(dict.fromkeys(buffers))


def written_by(step: Step) -> Sequence[Buffer]:
    if isinstance(step, ControlCall):
        return [*step.control.results, *filter(None, step.spares)]
    return list(step.buffers(Opcode.STORE)) if isinstance(step, KernelCall) else []


def may_not_end(step: Step) -> bool:
    """Whether it is or holds a loop that only its data, or Ctrl-C, can end."""
    controls = (x.control.attrs for x in all_steps([step]) if isinstance(x, ControlCall))
    return any(isinstance(attrs, Loop) and attrs.stops for attrs in controls)
