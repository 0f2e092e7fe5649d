"""Merging the stages of a group into one kernel. Values that stay inside it lose their buffers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence

from singe.compiler.cpu import attention_tiling, small_matrices, tiling
from singe.compiler.cpu.abi import ALIGNMENT
from singe.compiler.cpu.kernels import (
    SCRATCH,
    Address,
    AttentionKernel,
    KernelCall,
    LoopKernel,
    Operand,
    ProductKernel,
    ScanKernel,
)
from singe.compiler.cpu.plan import Call, ControlCall, HostStep, buffers_of
from singe.compiler.cpu.row_streams import in_streams
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import ceil_div, fitted_width, loop_blocks, round_up, shared_blocks
from singe.compiler.ir.lowered_ops import Scan
from singe.compiler.ir.stage import (
    Access,
    Buffer,
    Code,
    Control,
    Instruction,
    OpaqueStage,
    Opcode,
    Stage,
    StagedAttention,
)
from singe.compiler.ir.strided import Strided, row_major, sizes_between
from singe.compiler.schedule.fusion import FusionGroup, fuse, spread_over
from singe.compiler.schedule.materialize import work_of
from singe.compiler.schedule.split_reductions import is_split, partial_type
from singe.core.ops import Op, Shape
from singe.graph.node import HostCall
from singe.graph.sizes import typical

_ROW_IN_SCRATCH = 2**14  # elements
_NARROWEST = 8  # lanes
_SHORT_ROW = 2  # vectors


def build_kernels(
    groups: Sequence[FusionGroup], results: Collection[Buffer], target: Target
) -> list[Call]:
    """The calls that do the groups' work. `results` must be written even if no group reads them."""
    needed = {
        m.stage.store.buffer
        for group in groups
        for m in group.members
        if m.stage.store.buffer in results
    }
    calls: list[Call] = []
    for group in reversed(groups):
        if group.opaque:
            new: Sequence[Call] = _opaque_calls(group.opaque, target)
        elif group.product:
            new = [_product_call(group, needed, target)]
        elif group.kept is not None and is_split(group.kept):
            new = _split_calls(group, needed, target)
        else:
            new = [_loop_call(group, needed, target)]
        needed.update(buffer for call in new for buffer in buffers_of(call))
        origins = tuple(dict.fromkeys(o for member in group.members for o in member.stage.origins))
        calls += (
            x._replace(origins=origins) if isinstance(x, KernelCall) else x for x in new[::-1]
        )
    return calls[::-1]


class _KernelBuilder:
    def __init__(self, sizes: Shape, needed: Collection[Buffer]) -> None:
        self.sizes = sizes
        self.code = Code()
        self.operands: list[Operand] = []
        self.phases: list[list[int]] = [[]]
        self.finals: list[int] = []
        self.scratch = 0
        self._needed = needed
        self._numbers: dict[Operand, int] = {}
        self._values: dict[Access, tuple[int, int | None]] = {}
        """For each value written here: its instruction, and its phase, or None if it is per row."""
        self._stored: dict[Access, Address] = {}
        self.row_strides: tuple[int, ...] | None = None
        """Set if a row's values can wait for a later phase in scratch memory."""

    def address(self, access: Access, sizes: Shape = ()) -> Address:
        operand = Operand(access.buffer.memory, access.strided.offset)
        if operand not in self._numbers:
            self._numbers[operand] = len(self.operands)
            self.operands.append(operand)
        return Address(self._numbers[operand], access.strided.strides_over(sizes or self.sizes))

    def value(self, stage: Stage, phase: int) -> int:
        """Add the stage's instructions, and its reduction if it has one."""
        numbers: list[int] = []
        for instruction in stage.instructions:
            args, attr = tuple(numbers[arg] for arg in instruction.args), instruction.attr
            if instruction.op is Opcode.LOAD:
                numbers.append(self._load(instruction, args, phase))
                continue
            if instruction.op is Opcode.INDEX:
                attr = Address(None, attr.strides_over(self.sizes), attr.offset)
            numbers.append(self.code.add(instruction.op, args, instruction.dtype, attr))
        if not stage.join:
            return numbers[-1]
        total = self.code.add(Opcode.REDUCE, (numbers[-1],), stage.store.buffer.dtype, stage.join)
        self._in_phase(phase, total)
        return total

    def add(self, stage: Stage, per_row: bool, phase: int) -> None:
        value = self.value(stage, phase)
        self._values[stage.store] = value, None if per_row or stage.join else phase
        if stage.store.buffer in self._needed:
            self._store(stage.store, self.address(stage.store))

    def add_partial(self, stage: Stage, block_strides: tuple[int, ...]) -> None:
        self._values[stage.store] = self.value(stage, 0), None
        self._store(stage.store, self.address(stage.store)._replace(block_strides=block_strides))

    def loop_call(self, blocks: Shape, reduced: tuple[bool, ...], target: Target) -> KernelCall:
        phases = tuple(tuple(roots) for roots in self.phases if roots)
        instructions, finals = tuple(self.code.instructions), tuple(self.finals)
        # Two registers at a time: the halves are independent, which hides long chains of latency.
        # A random block is four words, and its chain is longer still.
        draws = any(instruction.op is Op.RANDOM_BITS for instruction in instructions)
        most = (4 if draws and reduced == (False,) else 2) * target.lanes
        width = fitted_width(self.sizes[-1], most)
        if target.any_size:
            width = _template_width(self.sizes[-1], most)
        kernel = LoopKernel(
            self.sizes, blocks, reduced, instructions, phases, finals, width, self.scratch
        )
        return KernelCall(kernel, tuple(self.operands))

    def _load(self, instruction: Instruction, args: tuple[int, ...], phase: int) -> int:
        access = instruction.attr
        if args or access not in self._values:
            return self.code.add(Opcode.LOAD, args, instruction.dtype, self.address(access))
        value, written_in = self._values[access]
        if written_in is None or written_in == phase:
            return value
        if access not in self._stored:
            self._store(access, self._waiting_place(access))
        return self.code.add(Opcode.LOAD, (), instruction.dtype, self._stored[access])

    def _waiting_place(self, access: Access) -> Address:
        if self.row_strides is None:
            return self.address(access)
        itemsize = access.buffer.dtype.itemsize
        address = Address(SCRATCH, self.row_strides, self.scratch // itemsize)
        length = math.prod(n for n, step in zip(self.sizes, self.row_strides, strict=True) if step)
        self.scratch += round_up(length * itemsize, ALIGNMENT)
        return address

    def _store(self, access: Access, address: Address) -> None:
        value, phase = self._values[access]
        self._stored[access] = address
        store = self.code.add(Opcode.STORE, (value,), access.buffer.dtype, address)
        if phase is None:
            self.finals.append(store)
        else:
            self._in_phase(phase, store)

    def _in_phase(self, phase: int, root: int) -> None:
        self.phases += [[] for _ in range(phase + 1 - len(self.phases))]
        if not any(root in roots for roots in self.phases):
            self.phases[phase].append(root)


def _template_width(size: int, most: int) -> int:
    """Each width is another template. On short rows, narrow vectors beat a masked remainder."""
    if size > _SHORT_ROW * most:
        return most
    width = math.gcd(size, most)
    return width if width >= _NARROWEST else max(fitted_width(size, most), min(most, _NARROWEST))


def _sizes(group: FusionGroup) -> Shape:
    return sizes_between(group.cuts) or (1,)


def _opaque_calls(opaque: OpaqueStage, target: Target) -> list[Call]:
    action = opaque.action
    if isinstance(action, StagedAttention):
        return [_attention_call(action, target)]
    if isinstance(action, HostCall):
        step = HostStep(action, tuple(x.memory for x in opaque.operands), opaque.results)
        return [small_matrices.kernel_call(step) or step]
    if isinstance(action, Control):
        operands = tuple(Access(buffer.memory, layout) for buffer, layout in action.operands)
        return [ControlCall(action._replace(operands=operands))]
    return [] if action is None else [_scan_call(action, [*opaque.results, *opaque.operands])]


def _attention_call(staged: StagedAttention, target: Target) -> KernelCall:
    attention, dtype = staged.attention, staged.results[0].buffer.dtype
    builder = _KernelBuilder((*attention.batch, attention.queries, attention.keys), ())
    shapes = ((*attention.batch, *shape) for shape in attention.operands)
    matrices = tuple(map(builder.address, staged.matrices, shapes))
    results = tuple(map(builder.address, staged.results, attention.results))
    terms = tuple(
        builder.code.add(name, (builder.value(term, 0),), dtype)
        for name, term in zip(attention.terms, staged.terms, strict=True)
    )
    tiles, code = attention_tiling.plan(attention, dtype, target), tuple(builder.code.instructions)
    kernel = AttentionKernel(attention, dtype, tiles, matrices, results, code, terms)
    return KernelCall(kernel, tuple(builder.operands))


def _scan_call(scan: Scan, buffers: Sequence[Buffer]) -> KernelCall:
    steps = typical(scan.steps)
    work = steps * (8 * steps.bit_length() if scan.op is Op.ARGSORT else 4)
    blocks = loop_blocks((scan.outer, scan.inner), (False, False), None, work)
    return KernelCall(ScanKernel(scan, blocks), tuple(Operand(x.memory, 0) for x in buffers))


def _product_call(group: FusionGroup, needed: Collection[Buffer], target: Target) -> KernelCall:
    assert group.product is not None
    left, right, summed, has_margins, rounding = group.product
    sizes = _sizes(group)
    builder = _KernelBuilder(sizes, needed)
    builder.operands += [Operand(x.buffer.memory, x.strided.offset) for x in (left, right)]
    for member in group.members:
        builder.add(*member)
    strides = left.strided.strides_over(sizes), right.strided.strides_over(sizes)
    dtype = left.buffer.dtype
    summed, blocks, tiles = tiling.plan(sizes, *strides, summed, dtype, target, rounding)
    if tiles.row_axis is not None:
        rows = tiles.row_axis, tiles.rows
        blocks = shared_blocks(sizes, blocks, *rows, _work(group), max(target.threads, 2))
    instructions, stores = tuple(builder.code.instructions), tuple(builder.phases[0])
    kernel = ProductKernel(
        sizes, blocks, *strides, summed, dtype, tiles, instructions, stores, has_margins
    )
    return KernelCall(kernel, tuple(builder.operands))


def _loop_call(group: FusionGroup, needed: Collection[Buffer], target: Target) -> KernelCall:
    sizes, reduced, blocks = _loops(group, target)
    builder = _KernelBuilder(sizes, needed)
    row = [size if flag else 1 for size, flag in zip(sizes, reduced, strict=True)]
    if reduced[-1] and typical(math.prod(row)) <= _ROW_IN_SCRATCH:
        builder.row_strides = _masked(row_major(row), reduced)
    for stage, per_row, phase in group.members:
        spread = spread_over(stage, group.kept) if per_row and group.kept else stage
        assert spread is not None
        builder.add(spread, per_row, phase)
    call = builder.loop_call(blocks, reduced, target)
    assert isinstance(call.kernel, LoopKernel)
    return call if target.any_size else call._replace(kernel=in_streams(call.kernel))


def _split_calls(group: FusionGroup, needed: Collection[Buffer], target: Target) -> list[Call]:
    """A kernel in which each task writes partial results, and those that finish the rows."""
    sizes, reduced, blocks = _loops(group, target)
    chunks = [
        count if flag else 1
        for count, flag in zip(map(ceil_div, sizes, blocks), reduced, strict=True)
    ]
    count = math.prod(chunks)
    builder = _KernelBuilder(sizes, needed)
    finishing = []
    for stage, per_row, phase in group.members:
        if per_row:
            finishing.append(stage)
        elif stage.join is None:
            builder.add(stage, per_row, phase)
        else:
            result, rows = stage.store.buffer, stage.store.buffer.size
            partial = Buffer(count * rows, partial_type(result.dtype))
            builder.add_partial(
                dataclasses.replace(stage, store=Access(partial, stage.store.strided)),
                _masked([place * rows for place in row_major(chunks)], reduced),
            )
            load = Instruction(
                Opcode.LOAD, (), partial.dtype, Access(partial, Strided.identity(partial.size))
            )
            total = Access(result, Strided.of([count, rows], [0, 1]))
            finishing.append(Stage((load,), total, stage.join))
    return [
        builder.loop_call(blocks, reduced, target),
        *build_kernels(fuse(finishing), needed, target),
    ]


def _loops(group: FusionGroup, target: Target) -> tuple[Shape, tuple[bool, ...], Shape]:
    """The sizes of the group's dimensions, which are reduced, and the blocks of a task."""
    sizes, kept = _sizes(group), group.kept
    reduced = (
        tuple(step == 0 for step in kept.strides_over(sizes)) if kept else (False,) * len(sizes)
    )
    maps = (
        x.strides_over(sizes)
        for member in group.members
        if not member.per_row
        for x in member.stage.maps()
    )
    across = next((own.index(1) for own in maps if 1 in own[:-1] and own[-1] not in (0, 1)), None)
    blocks = loop_blocks(
        sizes, reduced, kept, _work(group), is_template=target.any_size, across=across
    )
    return sizes, reduced, blocks


def _work(group: FusionGroup) -> int:
    """Roughly how many instructions an iteration takes, without a product's sum."""
    instructions = {x for member in group.members for x in member.stage.instructions}
    return 2 + sum(2 if isinstance(x.op, Opcode) else work_of(x.op) for x in instructions)


def _masked(numbers: Sequence[int], flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple(number * flag for number, flag in zip(numbers, flags, strict=True))
