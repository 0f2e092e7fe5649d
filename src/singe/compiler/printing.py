"""The result of each pass as text, for tests, the manual and debugging."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from singe.compiler.cpu.kernels import KernelCall
from singe.compiler.cpu.plan import Call, HostStep, Plan, buffers_of, written_by
from singe.compiler.explain import describe
from singe.compiler.ir.lowered_ops import Scan
from singe.compiler.ir.stage import Access, Buffer, Control, Opcode, Stage, StagedAttention
from singe.compiler.schedule.fusion import FusionGroup
from singe.compiler.schedule.loop_order import Guard, Staged
from singe.core.ops import Op
from singe.graph.node import Graph, HostCall
from singe.graph.printing import text_of


class Printer:
    """An observer of one run of the pipeline. A buffer keeps its name from pass to pass.

    The bodies of loops and branches follow the program in each pass's text.
    """

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._names: dict[Buffer, str] = {}
        self._temporaries = 0
        self._stage_numbers: dict[Stage, int] = {}

    def __call__(self, name: str, result: Any) -> None:
        if isinstance(result, Graph):
            lines: Iterable[str] = [text_of(result)]
        elif isinstance(result, Staged):
            if name not in self.texts:
                self._names |= {buffer: f"in{n}" for n, buffer in enumerate(result.inputs)}
                self._names |= {buffer: f"out{n}" for n, buffer in enumerate(result.outputs)}
            self._stage_numbers = {stage: n for n, stage in enumerate(result.stages)}
            lines = (f"s{n}: {self._stage(stage)}" for n, stage in enumerate(result.stages))
        elif isinstance(result, Plan):
            lines = self._plan(result)
        else:
            lines = map(self._group if name == "fuse" else self._call, result)
        self.texts[name] = "\n".join(filter(None, [self.texts.get(name), *lines]))

    def _buffer(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            self._names[buffer] = f"b{self._temporaries}"
            self._temporaries += 1
        return self._names[buffer]

    def _buffers(self, buffers: Iterable[Buffer]) -> str:
        return ", ".join(dict.fromkeys(map(self._buffer, buffers)))

    def _access(self, access: Access) -> str:
        return f"{self._buffer(access.buffer)}{access.strided}"

    def _stage(self, stage: Stage) -> str:
        if stage.opaque:
            action, results, operands = stage.opaque
            if isinstance(action, StagedAttention):
                return f"{self._buffers(results)} = {action.attention}({self._buffers(operands)})"
            name = action.op if isinstance(action, Scan) else _kind(action)
            return f"{self._buffers(results)} = {name}({self._buffers(operands)})"
        uses = collections.Counter(
            arg for instruction in stage.instructions for arg in instruction.args
        )
        texts, bindings = list[str](), list[str]()
        for number, instruction in enumerate(stage.instructions):
            texts.append(self._expression(stage, number, [texts[arg] for arg in instruction.args]))
            if uses[number] > 1 and instruction.args:
                bindings.append(f"t{number} = {texts[-1]}; ")
                texts[-1] = f"t{number}"
        sign = f"{stage.join}=" if stage.join else "="
        return f"{''.join(bindings)}{self._access(stage.store)} {sign} {texts[-1]}"

    def _expression(self, stage: Stage, number: int, args: Sequence[str]) -> str:
        op, _, _, attr = stage.instructions[number]
        if op is Op.FULL:
            return str(attr)
        if op is Opcode.LOAD:
            return "@".join([self._access(attr), *args])
        if stage.product:
            left, right, summed, *_ = stage.product
            args = [self._access(left), self._access(right), *(f"sum {dim}" for dim in summed)]
        return f"{op}({', '.join(args if attr is None else [*args, str(attr)])})"

    def _group(self, group: FusionGroup) -> str:
        return " + ".join(f"s{self._stage_numbers[member.stage]}" for member in group.members)

    def _call(self, call: Call) -> str:
        written = written_by(call)
        read = (buffer for buffer in buffers_of(call) if buffer not in written)
        if isinstance(call, KernelCall):
            work = describe(call.kernel)
        else:
            work = _kind(call.call if isinstance(call, HostStep) else call.control)
        return f"{self._buffers(written)} <- {self._buffers(read)} | {work}"

    def _plan(self, plan: Plan) -> Iterable[str]:
        for step in plan.schedule:
            if isinstance(step, Guard):
                yield f"stop if {self._buffer(step.failed)}"
            elif isinstance(step, KernelCall):
                yield f"{self._call(step).partition(' |')[0]} in {step.tasks} tasks"
            else:
                yield self._call(step)
        places = (f"{self._buffer(b)} at {offset}" for b, offset in plan.arena.offsets.items())
        yield f"arena of {plan.arena.bytes} bytes: {', '.join(places) or 'empty'}"
        for output, given in sorted(plan.overwritable.items()):
            yield f"out{output} may overwrite in{given}"


def _kind(action: Control | HostCall | None) -> str:
    if isinstance(action, Control):
        return type(action.attrs).__name__.lower()
    return "barrier" if action is None else action.name
