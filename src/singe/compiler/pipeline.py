"""The passes, in order, from a traced graph to a schedule of kernel calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from singe.compiler.cpu import memory
from singe.compiler.cpu.build_kernels import build_kernels
from singe.compiler.cpu.kernels import KernelCall
from singe.compiler.cpu.prepack import prepack
from singe.compiler.cpu.target import Target
from singe.compiler.ir.stage import Buffer, Opcode
from singe.compiler.ir.strided import Strided
from singe.compiler.lowering.primitives import lower
from singe.compiler.schedule.fusion import fuse
from singe.compiler.schedule.loop_order import Guard, stage
from singe.core.backend import Backend
from singe.graph.node import Graph, Node
from singe.graph.rewrite import inline_calls

T = TypeVar("T")

observers: list[Callable[[str, Any], None]] = []
"""Each is given the name and the result of every pass, to print or to verify it."""


class Plan(NamedTuple):
    inputs: list[Buffer]
    outputs: list[Buffer]
    schedule: list[KernelCall | Guard]
    arena: memory.ArenaPlan
    overwritable: dict[int, int]

    @property
    def calls(self) -> list[KernelCall]:
        return [step for step in self.schedule if isinstance(step, KernelCall)]


def plan(
    graph: Graph, target: Target, evaluator: Backend, layouts: Mapping[Node, Strided] | None = None
) -> Plan:
    """`layouts` has the inputs that are not row-major. `evaluator` folds constants."""
    inlined = _after("inline", inline_calls(_after("trace", graph)))
    lowered = _after("lower", lower(inlined, evaluator))
    staged = _after("stage", stage(lowered, layouts or {}))
    groups = _after("fuse", fuse(staged.stages))
    checked = {buffer for guard in staged.guards for buffer in memory.buffers_of(guard)}
    calls = _after("build kernels", build_kernels(groups, {*staged.outputs, *checked}, target))
    calls = _after("prepack", prepack(calls))
    schedule = _with_guards(_checks_first(calls, checked), staged.guards)
    arena = memory.plan_arena(schedule, {*staged.inputs, *staged.outputs})
    overwritable = memory.overwritable_inputs(schedule, staged.inputs, staged.outputs)
    return _after("plan memory", Plan(staged.inputs, staged.outputs, schedule, arena, overwritable))


def _after(name: str, result: T) -> T:
    for observe in observers:
        observe(name, result)
    return result


def _checks_first(calls: list[KernelCall], checked: set[Buffer]) -> list[KernelCall]:
    """Nothing is overwritten before the last guard, so only what the guards need precedes them."""
    needed, early, late = set(checked), list[KernelCall](), list[KernelCall]()
    for call in reversed(calls):
        is_needed = bool(needed) and not needed.isdisjoint(call.buffers(Opcode.STORE))
        if is_needed:
            needed.update(operand.buffer for operand in call.operands)
        (early if is_needed else late).append(call)
    return [*reversed(early), *reversed(late)]


def _with_guards(calls: list[KernelCall], guards: list[Guard]) -> list[KernelCall | Guard]:
    """Each guard as early as it can be, but in the order of the checks, so the first one raises."""
    written = {
        buffer: time for time, call in enumerate(calls) for buffer in call.buffers(Opcode.STORE)
    }
    timed: list[tuple[float, KernelCall | Guard]] = list(enumerate(calls))
    time = -1
    for guard in guards:
        time = max(time, *(written.get(buffer, -1) for buffer in memory.buffers_of(guard)))
        timed.append((time + 0.5, guard))
    return [step for _, step in sorted(timed, key=lambda pair: pair[0])]
