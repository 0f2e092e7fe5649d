"""Checking what each pass has made. Tests install `verify_pass` as the pipeline's observer."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from singe.compiler.cpu import memory
from singe.compiler.cpu.forks import overlapping
from singe.compiler.cpu.kernels import SCRATCH, KernelCall, LoopKernel, Packing, ProductKernel
from singe.compiler.cpu.plan import ControlCall, Plan, Step, buffers_of, written_by
from singe.compiler.ir.lowered_ops import Low
from singe.compiler.ir.stage import Access, Buffer, Instruction, Opcode, Stage
from singe.compiler.ir.strided import Strided
from singe.compiler.schedule.fusion import FusionGroup
from singe.compiler.schedule.loop_order import Staged
from singe.core.ops import ELEMENTWISE, Op
from singe.graph.node import Graph, Node
from singe.graph.sizes import is_at_most, is_negative, is_static
from singe.graph.verify import check_primitive, require, verify

Dims = Iterable[tuple[int, int]]


def verify_pass(name: str, result: Any) -> None:
    if isinstance(result, Graph):
        verify(result, _check_lowered if name == "lower" else None)
    elif isinstance(result, Staged):
        _verify_stages(result)
    elif isinstance(result, Plan):
        for plan in (*result.once, result):
            _verify_order(plan.schedule, [*plan.inputs, *plan.cached])
            _verify_forks(plan)
            if is_static(plan.arena.bytes):
                _verify_arena(plan)
    elif name == "fuse":
        _verify_groups(result)
    else:
        for call in result:
            if isinstance(call, KernelCall):
                _verify_call(call)


def _check_lowered(node: Node) -> None:
    sizes, attrs = [x.size for x in node.inputs], node.attrs
    if node.op in ELEMENTWISE or node.op in (Low.MULTIPLY_INSIDE, Op.RANDOM_BITS):
        require(set(sizes) == {node.size}, node, "has an operand of another size")
    match node.op:
        case Low.VIEW:
            require(attrs.size == node.size, node, "has a map of another size")
            _require_inside(node, sizes[0], *attrs)
        case Low.REDUCE:
            require(attrs.kept.size == sizes[0], node, "has a map of another size")
            _require_inside(node, node.size, *attrs.kept)
        case Low.CONTRACT:
            _require_inside(node, sizes[0], *attrs.left)
            _require_inside(node, sizes[1], *attrs.right)
        case Low.ASSEMBLE:
            require(
                sum(sizes) == node.size or not is_static(node.size),
                node,
                "is not covered by its pieces",
            )
            for place in attrs.places:
                _require_inside(node, node.size, *place)
        case Op.FULL | Op.IOTA:
            check_primitive(node)
        case Op.RANDOM_BITS | Op.BARRIER:
            require(sizes[0] == node.size, node, "has an operand of another size")
        case op:
            require(op in ELEMENTWISE or isinstance(op, Low), node, "has not been lowered")


def _require_inside(where: object, size: int, dims: Dims, offset: int) -> None:
    """With free axes, only what is wrong at every size is reported."""
    pairs = list(dims)
    first = offset + sum(stride * (count - 1) for count, stride in pairs if is_negative(stride))
    last = offset + sum(stride * (count - 1) for count, stride in pairs if not is_negative(stride))
    is_outside = is_at_most(first, -1) or is_at_most(size, last)
    require(not is_outside, where, f"reaches {first} to {last} of {size} elements")


def _verify_instructions(where: object, instructions: Sequence[Instruction]) -> None:
    for number, instruction in enumerate(instructions):
        require(
            all(arg < number for arg in instruction.args), where, "uses a value before it exists"
        )


def _verify_stages(staged: Staged) -> None:
    written = set(staged.inputs)
    for number, stage in enumerate(staged.stages):
        where = f"stage {number}"
        _verify_instructions(where, stage.instructions)
        for buffer, strided in _linear_accesses(stage):
            _require_inside(where, buffer.size, *strided)
        written.update(stage.results if stage.opaque else ())
        read = (x.buffer for x in stage.loads() if x.buffer.size)
        require(written.issuperset(read), where, "reads too early")
        written.add(stage.store.buffer)
    unwritten = [buffer for buffer in staged.outputs if buffer.size and buffer not in written]
    require(not unwritten, "the stages", "leave an output unwritten")


def _linear_accesses(stage: Stage) -> Iterator[Access]:
    """A load at a computed position is clamped by its own code."""
    yield from [stage.store] if stage.size else ()
    yield from (
        instruction.attr
        for instruction in stage.instructions
        if instruction.op is Opcode.LOAD and not instruction.args
    )
    if stage.product:
        for side, (buffer, (dims, offset)) in enumerate(stage.product[:2], 1):
            summed = ((dim.size, dim[side]) for dim in stage.product.summed)
            yield Access(buffer, Strided((*dims, *summed), offset))


def _verify_groups(groups: Sequence[FusionGroup]) -> None:
    stages = [member.stage for group in groups for member in group.members]
    last_writes = {x: time for time, stage in enumerate(stages) for x in stage.results}
    for time, stage in enumerate(stages):
        is_ready = all(last_writes.get(x.buffer, -1) <= time for x in stage.loads())
        require(is_ready, f"fused stage {time}", "reads a buffer that a later stage writes")


def _verify_call(call: KernelCall) -> None:
    kernel = call.kernel
    _verify_instructions(kernel, kernel.instructions)
    if isinstance(kernel, ProductKernel) and kernel.tiling.packing is not Packing.SHARED:
        for side, strides in enumerate((kernel.left, kernel.right)):
            summed = [(dim.size, dim[side + 1]) for dim in kernel.summed]
            dims = [*zip(kernel.sizes, strides, strict=True), *summed]
            buffer, offset = call.operands[side]
            _require_inside(kernel, buffer.size, dims, offset)
    for op, args, _, address in (
        kernel.instructions if isinstance(kernel, LoopKernel | ProductKernel) else ()
    ):
        if (op is Opcode.STORE or (op is Opcode.LOAD and not args)) and address.operand != SCRATCH:
            buffer, offset = call.operands[address.operand]
            dims = list(zip(kernel.sizes, address.strides, strict=True))
            _require_inside(kernel, buffer.size, dims, offset + address.offset)


def _verify_order(schedule: Sequence[Step], inputs: Sequence[Buffer]) -> None:
    written = set(inputs)
    for number, step in enumerate(schedule):
        written.update(written_by(step))
        read = (buffer for buffer in buffers_of(step) if buffer.size)
        require(written.issuperset(read), f"step {number}", "reads too early")
        for body in step.bodies if isinstance(step, ControlCall) else ():
            _verify_order([*body.prologue, *body.schedule], body.inputs)


def _verify_forks(plan: Plan) -> None:
    """No strand may use what another writes, or overwrites if it is donated."""
    donors = {plan.outputs[output]: plan.inputs[n] for output, n in plan.overwritable.items()}
    for fork in plan.forks:
        strands = [plan.schedule[start:end] for start, end in itertools.pairwise(fork)]
        for one, other in itertools.permutations(strands, 2):
            written = {buffer for step in one for buffer in written_by(step)}
            written |= {donors[buffer] for buffer in written if buffer in donors}
            is_apart = all(written.isdisjoint(buffers_of(step)) for step in other)
            require(is_apart, f"step {fork[0]}", "has strands that depend on each other")


def _verify_arena(plan: Plan) -> None:
    """Buffers that are in use at the same time must not overlap."""
    offsets = plan.arena.offsets
    live: dict[Buffer, int] = {}
    steps = overlapping(plan.schedule, plan.forks)
    for buffer, (time, last) in memory.lifetimes(steps, plan.outside).items():
        live = {other: end for other, end in live.items() if end >= time}
        start, stop = offsets[buffer], offsets[buffer] + buffer.bytes
        is_apart = all(stop <= offsets[x] or offsets[x] + x.bytes <= start for x in live)
        require(
            is_apart or not buffer.size, f"step {time}", "has buffers that overlap in the arena"
        )
        require(stop <= plan.arena.bytes, f"step {time}", "reaches past the arena")
        live |= {buffer: last} if buffer.size else {}
