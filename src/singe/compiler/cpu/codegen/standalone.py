"""The function through which another program runs a table, on one thread and without Python."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.abi import ALIGNMENT, ROW, Action, Refusal
from singe.compiler.cpu.codegen import cpu_check, frame
from singe.compiler.cpu.codegen.actions import Actions
from singe.compiler.cpu.codegen.scalars import I8, I32, I64, POINTER, VOID, Value, Variable, index
from singe.compiler.cpu.codegen.words import WordBuilder
from singe.compiler.cpu.target import Target

_X86_DEFAULT_MODE = 0x1F80  # rounding to nearest, and no exceptions. On Arm that is 0.


class Layout(NamedTuple):
    """A table, and where its slots point."""

    rows: list[list[int]]
    words: list[int]
    kernels: list[str]
    """The names of their functions."""
    inputs: list[int]
    """The bytes of each. They have the first slots."""
    weights: list[int]
    """For each further slot before the outputs, its offset in the stored bytes."""
    outputs: list[int]
    stored: int
    marker: bytes
    """The stored bytes are these and then zeros, for the caller to replace in the object file."""
    arena: int
    """Its offset in the aligned workspace, which starts with the slots."""
    scratch: int
    workspace: int


def generate(name: str, layout: Layout, target: Target) -> ir.Module:
    """`name(inputs..., outputs..., workspace)` gives 0, a `Refusal`, or a failed check's number."""
    module, parameters = ir.Module(), [POINTER] * (len(layout.inputs) + len(layout.outputs) + 1)
    walk = _walk(WordBuilder(module, f"{name}.rows", I32, [POINTER], target), layout)
    f = WordBuilder(module, name, I32, parameters, target)
    if cpu_check.is_needed(target.cpu):
        _refuse_if(f, f.ir.not_(cpu_check.is_supported(f)), Refusal.CPU)
    _refuse_if(f, _has_bad_pointer(f, layout), Refusal.POINTER)
    slots = _filled_slots(f, layout)
    with _default_float_mode(f):
        code = f.ir.call(walk, [slots])
    f.ir.ret(code)
    return module


def _refuse_if(f: WordBuilder, condition: Value, refusal: Refusal) -> None:
    with f.ir.if_then(condition, likely=False):
        f.ir.ret(I32(int(refusal)))


def _has_bad_pointer(f: WordBuilder, layout: Layout) -> Value:
    """One that is null, or memory to write that overlaps other memory of the call."""
    sizes, starts = [*layout.inputs, *layout.outputs, layout.workspace], f.function.args
    table = f.entry.alloca(I64, len(sizes))
    used = [n for n, size in enumerate(sizes) if size]
    for place, n in enumerate(used):
        f.ir.store(f.bits(starts[n]), f.word(table, place))
    lengths = _table(f, "lengths", [sizes[n] for n in used])
    is_bad = Variable(f, f.compare("==", f.field(table, 0), 0))
    for a in f.loop(1, len(used)):
        is_bad.set(f.ir.or_(is_bad.get(), f.compare("==", f.field(table, a), 0)))
    for a in f.loop(sum(n < len(layout.inputs) for n in used), len(used)):
        for b in f.loop(0, a):
            for x, y in ((a, b), (b, a)):
                distance = f.ir.sub(f.field(table, x), f.field(table, y))
                is_inside = f.ir.icmp_unsigned("<", distance, f.field(lengths, y))
                is_bad.set(f.ir.or_(is_bad.get(), is_inside))
    return is_bad.get()


def _filled_slots(f: WordBuilder, layout: Layout) -> Value:
    *arrays, workspace = f.function.args
    slots = f.at(workspace, I8, f.ir.and_(f.ir.neg(f.bits(workspace)), index(ALIGNMENT - 1)))
    first, count = len(layout.inputs), len(layout.weights)
    last = [*arrays[first:], f.at(slots, I8, layout.arena), index(0)]
    for slot, value in itertools.chain(enumerate(arrays[:first]), enumerate(last, first + count)):
        f.ir.store(f.bits(value), f.word(slots, slot))
    if layout.stored:
        start, offsets = f.bits(_stored(f, layout)), _table(f, "offsets", layout.weights)
        for n in f.loop(0, count):
            f.ir.store(f.add(start, f.field(offsets, n)), f.word(slots, f.add(n, first)))
    return slots


def _stored(f: WordBuilder, layout: Layout) -> Value:
    marker = ir.Constant(ir.ArrayType(I8, len(layout.marker)), bytearray(layout.marker))
    zeros = ir.Constant(ir.ArrayType(I8, layout.stored - len(layout.marker)), None)
    return _constant(f, "weights", ir.Constant.literal_struct([marker, zeros]), ALIGNMENT)


def _table(f: WordBuilder, name: str, numbers: Sequence[int], kind: ir.IntType = I64) -> Value:
    return _constant(f, name, ir.Constant(ir.ArrayType(kind, len(numbers)), numbers), 8)


def _constant(f: WordBuilder, name: str, value: ir.Constant, alignment: int) -> Value:
    variable = ir.GlobalVariable(f.function.module, value.type, name)
    variable.linkage, variable.global_constant = "internal", True
    variable.initializer, variable.align = value, alignment
    return f.ir.inttoptr(f.ir.ptrtoint(variable, I64), POINTER)


@contextlib.contextmanager
def _default_float_mode(f: WordBuilder) -> Iterator[None]:
    """The caller may round another way, or trap on what a kernel computes in unused lanes."""
    if f.target.is_wasm:
        yield
        return
    saved = f.float_mode()
    f.set_float_mode(saved.type(_X86_DEFAULT_MODE if f.target.is_x86 else 0), flush=True)
    yield
    f.set_float_mode(saved)


def _walk(f: WordBuilder, layout: Layout) -> ir.Function:
    """As the driver's `run`, but it calls kernels by name, so the table holds no address."""
    (slots,), module, end = f.function.args, f.function.module, len(layout.rows)
    guards = itertools.count(1)
    # A guard has no use for its count, which can therefore be the number to return.
    rows = [(a, next(guards) if a == Action.GUARD else n, start) for a, n, start in layout.rows]
    table = _table(f, "rows", [number for row in rows for number in row], I32)
    all_words, scratch = _table(f, "words", layout.words), f.at(slots, I8, layout.scratch)
    number = Variable(f, index(0))
    for after in f.repeat():
        f.leave_if(f.compare(">=", number.get(), end), after)
        fields = (f.at(table, I32, f.add(f.times(number.get(), ROW), n)) for n in range(ROW))
        action, count, start = (f.ir.zext(f.ir.load(x, typ=I32), I64) for x in fields)
        words = f.word(all_words, start)
        number.set(f.add(number.get(), 1))
        own, done = f.function.append_basic_block(), f.function.append_basic_block()
        choice = f.ir.switch(action, own)
        for case, name in enumerate(layout.kernels, len(Action)):
            kernel = ir.Function(module, ir.FunctionType(VOID, frame.PARAMETERS), name)
            choice.add_case(index(case), block := f.function.append_basic_block())
            f.ir.position_at_end(block)
            for task in f.loop(0, count):
                f.ir.call(kernel, [slots, words, task, scratch])
            f.ir.branch(done)
        f.ir.position_at_end(own)
        Actions(f, slots, words, count).emit(action, number, Variable(f, index(0)), index(end))
        with f.ir.if_then(f.compare(">", number.get(), end), likely=False):
            f.ir.ret(f.ir.trunc(count, I32))
        f.ir.branch(done)
        f.ir.position_at_end(done)
    f.ir.ret(I32(0))
    return f.function
