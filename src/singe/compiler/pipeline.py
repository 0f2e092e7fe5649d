"""The passes, in order, from a traced graph to a schedule of kernel calls."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from singe.compiler.cpu import memory, run_once, winograd
from singe.compiler.cpu.build_kernels import build_kernels
from singe.compiler.cpu.forks import forked, overlapping
from singe.compiler.cpu.kernels import KernelCall, ScanKernel
from singe.compiler.cpu.plan import (
    ArenaPlan,
    BodyPlan,
    Call,
    ControlCall,
    Plan,
    Step,
    buffers_of,
    calls_host,
    written_by,
)
from singe.compiler.cpu.prepack import prepack
from singe.compiler.cpu.target import Target
from singe.compiler.ir.stage import Access, Buffer
from singe.compiler.ir.strided import Strided
from singe.compiler.lowering import attention
from singe.compiler.lowering.primitives import lower
from singe.compiler.lowering.sparse_rows import compacted
from singe.compiler.schedule.fusion import fuse
from singe.compiler.schedule.loop_order import Guard, Staged, stage
from singe.core.backend import Backend
from singe.graph.node import Graph, Loop, Node
from singe.graph.rewrite import inline_calls
from singe.graph.simplify import simplified

T = TypeVar("T")

observers: list[Callable[[str, Any], None]] = []
"""Each is given the name and the result of every pass, to print or to verify it."""


def plan(
    graph: Graph,
    target: Target,
    evaluator: Backend,
    layouts: Mapping[Node, Strided] | None = None,
    weights: Sequence[int] = (),
    lookup: int = run_once.COST_OF_A_LOOKUP,
) -> Plan:
    """`layouts` has the inputs that are not row-major. `evaluator` folds constants.

    What follows from the inputs at the positions in `weights` goes to the run-once part, if that
    saves more than the cost `lookup`.
    """
    inlined = inline_calls(_after("trace", graph), keep=attention.has_kernel)
    inlined = _after("inline", compacted(simplified(inlined)))
    staged = _after("stage", stage(_after("lower", lower(inlined, evaluator)), layouts or {}))
    inputs, outputs = staged.inputs, staged.outputs
    steady = [inputs[place] for place in weights]
    split = run_once.split(_calls(staged, target), steady, outputs, lookup)
    calls = _with_planned_bodies(prepack(split.calls, kept=split.copies), target)
    calls, moved, _ = run_once.with_prologues(split._replace(calls=calls), steady, lookup)
    checked = {buffer for guard in staged.guards for buffer in buffers_of(guard)}
    checked.update(buffer for call in filter(calls_host, calls) for buffer in written_by(call))
    calls = _scatters_last(_checks_first(calls, checked), staged, checked)
    schedule = _with_guards(calls, staged.guards)
    overwritable = memory.overwritable_inputs(schedule, inputs, outputs)
    in_place = {outputs[output]: inputs[donor] for output, donor in overwritable.items()}
    schedule, forks = forked(schedule, in_place, 1 if target.any_size else target.threads)
    once = run_once.plans(moved, {x for step in schedule for x in buffers_of(step)})
    result = Plan(inputs, outputs, schedule, ArenaPlan({}, 0, []), overwritable, once, forks)
    arena = memory.plan_arena(overlapping(schedule, forks), result.outside)
    return _after("plan memory", result._replace(arena=arena))


def _calls(staged: Staged, target: Target) -> list[Call]:
    groups = _after("fuse", fuse(staged.stages))
    results = {*staged.outputs, *(x for guard in staged.guards for x in buffers_of(guard))}
    calls = build_kernels(groups, results, target)
    return _after("build kernels", winograd.rewritten(calls, target))


def _with_planned_bodies(calls: list[Call], target: Target) -> list[Call]:
    calls = _after("prepack", calls)
    return [_with_bodies(x, target) if isinstance(x, ControlCall) else x for x in calls]


def _with_bodies(call: ControlCall, target: Target) -> ControlCall:
    attrs, operands, _ = call.control
    if not isinstance(attrs, Loop):
        return call._replace(bodies=tuple(_body(x, operands[1:], target) for x in attrs.bodies))
    first, end = attrs.carries, attrs.carries + attrs.scanned
    body = _body(attrs.body, operands[end : len(attrs.body.inputs)], target, repeats=True)
    carries = body.inputs[:first], body.outputs[:first]
    in_place = memory.overwritable_inputs(body.schedule, *carries, carries=True)
    spares = (None if n in in_place else Buffer(x.size, x.dtype) for n, x in enumerate(carries[0]))
    return call._replace(bodies=(body,), spares=tuple(spares))


def _body(
    graph: Graph, captured: Sequence[Access], target: Target, *, repeats: bool = False
) -> BodyPlan:
    """The last inputs are `captured`. What a body that `repeats` makes of those alone, such
    as a packed copy, it makes only once.
    """
    start = len(graph.inputs) - len(captured)
    layouts = {x: own.strided for x, own in zip(graph.inputs[start:], captured, strict=True)}
    staged = _after("stage", stage(graph, layouts))
    invariant = set(staged.inputs[start:] if repeats else ())
    body = BodyPlan(staged.inputs, staged.outputs, [], [])
    calls = _with_planned_bodies(prepack(_calls(staged, target), invariant), target)
    calls = _scatters_last(calls, staged, set())
    writers = collections.Counter(buffer for call in calls for buffer in written_by(call))
    shared = {*staged.outputs, *(buffer for buffer, count in writers.items() if count > 1)}
    for call in calls:
        written = set(written_by(call))
        is_invariant = repeats and invariant.issuperset(set(buffers_of(call)) - written)
        if isinstance(call, KernelCall) and is_invariant and written.isdisjoint(shared):
            body.prologue.append(call)
            invariant |= written
        else:
            body.schedule.append(call)
    return body


def _after(name: str, result: T) -> T:
    for observe in observers:
        observe(name, result)
    return result


def _checks_first(calls: list[Call], checked: set[Buffer]) -> list[Call]:
    """Nothing is overwritten before the last guard or host call, so only their needs go first."""
    needed, early, late = set(checked), list[Call](), list[Call]()
    for call in reversed(calls):
        is_needed = bool(needed) and not needed.isdisjoint(written_by(call))
        if is_needed:
            needed.update(buffers_of(call))
        (early if is_needed else late).append(call)
    return [*reversed(early), *reversed(late)]


def _scatters_last(calls: list[Call], staged: Staged, checked: set[Buffer]) -> list[Call]:
    """A scatter into a copy of an input waits for the input's other readers, if nothing waits
    for the scatter. It can then write into the input itself, if that is donated.
    """
    users = collections.defaultdict(list)
    for time, call in enumerate(calls):
        for buffer in buffers_of(call):
            users[buffer].append(time)
    late: list[int] = []
    for output in staged.outputs:
        match [calls[time] for time in users[output]]:
            case [KernelCall() as copy, KernelCall(ScanKernel()) as scatter]:
                sources = set(buffers_of(copy)) - {output}
                is_last = output not in checked and written_by(scatter) == [output]
                if is_last and len(sources) == 1 and sources.issubset(staged.inputs):
                    late += users[output]
    return [x for time, x in enumerate(calls) if time not in late] + [calls[time] for time in late]


def _with_guards(calls: list[Call], guards: list[Guard]) -> list[Step]:
    """Each guard as early as it can be, but in the order of the checks, so the first one raises."""
    written = {buffer: time for time, call in enumerate(calls) for buffer in written_by(call)}
    timed: list[tuple[float, Step]] = list(enumerate(calls))
    time = -1
    for guard in guards:
        time = max(time, *(written.get(buffer, -1) for buffer in buffers_of(guard)))
        timed.append((time + 0.5, guard))
    return [step for _, step in sorted(timed, key=lambda pair: pair[0])]
