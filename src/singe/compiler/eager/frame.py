"""What the kernels share: finding a task's part of each span, and walking through it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.codegen import driver
from singe.compiler.cpu.codegen.builder import (
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Index,
    Type,
    Value,
    Variable,
    index,
    itemsize,
    vector,
)
from singe.compiler.cpu.codegen.frame import PARAMETERS
from singe.compiler.cpu.target import Target
from singe.compiler.eager.layout import SPAN_WORDS


class Part(NamedTuple):
    """The block of a span that this task covers."""

    number: Value
    start: Value
    stop: Value
    rank: Value
    axes: Value
    """Points at their sizes and strides."""
    inner_size: Value
    inner_strides: list[Value]


class KernelFunction(Builder):
    """A kernel whose slots are its operands, and whose table row points at `layout.words`."""

    def __init__(self, target: Target, operands: int, spans: int) -> None:
        super().__init__(ir.Module(), "kernel", VOID, PARAMETERS, target)
        slots, self._words, task, self.scratch = self.function.args
        self._spans = spans
        self._drivers_mode = self._keep_denormals()
        self.operands = [self.ir.load(self.at(slots, I64, n), typ=POINTER) for n in range(operands)]
        self.parts: list[Part] = []
        for span in reversed(range(spans)):
            size, block, blocks, rank, place = (
                self.word(self._words, span * SPAN_WORDS + n) for n in range(SPAN_WORDS)
            )
            number, task = self.ir.urem(task, blocks), self.ir.udiv(task, blocks)
            start, axes = self.ir.mul(number, block), self.at(self._words, I64, place)
            stop = self.least(self.add(start, block), size)
            inner_size, *strides = (self.word(axes, n) for n in range(operands + 1))
            self.parts.insert(0, Part(number, start, stop, rank, axes, inner_size, strides))

    def finish(self) -> ir.Module:
        self._set_float_mode(self._drivers_mode)
        self.ir.ret_void()
        return self.function.module

    def word(self, pointer: Value, number: Index) -> Value:
        return self.ir.load(self.at(pointer, I64, number), typ=I64)

    def setting(self, number: int) -> Value:
        return self.word(self._words, self._spans * SPAN_WORDS + number)

    def moved(self, pointer: Value, *offsets: Index) -> Value:
        return self.at(pointer, I8, self.add(*offsets))

    def product(self, a: Index, b: Index) -> Value:
        return self.ir.mul(index(a), index(b))

    def walk(self, part: Part) -> Iterator[tuple[Value, list[Value]]]:
        """Each position, with the offset of each operand. It divides once a run, not each time."""
        position = Variable(self, part.start)
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        self.ir.branch(body)
        self.ir.position_at_end(body)
        first = position.get()
        offsets = self._offsets_at(part, first)
        left_in_run = self.minus(part.inner_size, self.ir.urem(first, part.inner_size))
        count = self.least(left_in_run, self.minus(part.stop, first))
        for step in self.loop(0, count):
            pairs = zip(offsets, part.inner_strides, strict=True)
            yield self.add(first, step), [self.add(o, self.product(step, s)) for o, s in pairs]
        position.set(self.add(first, count))
        self.ir.cbranch(self.compare("<", position.get(), part.stop), body, after)
        self.ir.position_at_end(after)

    def widest(self, length: Value, widths: Sequence[int]) -> Iterator[int]:
        """Branch to the first of these widths that is at most `length`, or else to the last."""
        if len(widths) == 1:
            yield widths[0]
            return
        with self.ir.if_else(self.compare(">=", length, widths[0])) as (fits, narrower):
            with fits:
                yield widths[0]
            with narrower:
                yield from self.widest(length, widths[1:])

    def run_of(self, part: Part, width: int) -> Iterator[tuple[Value, int]]:
        """Cover a part exactly once: in whole vectors, and then an element at a time."""
        rest = self.ir.urem(self.minus(part.stop, part.start), index(width))
        whole = self.minus(part.stop, rest)
        for position in self.loop(part.start, whole, width):
            yield position, width
        for position in self.loop(whole, part.stop):
            yield position, 1

    def read(self, base: Value, element: Type, position: Value, stride: Value, width: int) -> Value:
        """`width` elements from a position on. The branches go one way for a whole op."""
        first = self.moved(base, self.product(position, stride))
        if width == 1:
            return self.load(first, element, 1, 1)
        result = Variable(self, ir.Constant(vector(element, width), None))
        with self.ir.if_else(self.compare("==", stride, itemsize(element))) as (adjacent, other):
            with adjacent:
                result.set(self.load(first, element, width, width))
            with other, self.ir.if_else(self.compare("==", stride, 0)) as (repeated, spread):
                with repeated:
                    result.set(self.splat(self.load(first, element, 1, 1), width))
                with spread:
                    places = [first]
                    while len(places) < width:
                        places.append(self.moved(places[-1], stride))
                    result.set(self.gather(places, element, width))
        return result.get()

    def _offsets_at(self, part: Part, position: Value) -> list[Value]:
        rest, offsets = Variable(self, position), [Variable(self, index(0)) for _ in self.operands]
        for number in self.loop(0, part.rank):
            axis = self.at(part.axes, I64, self.times(number, len(offsets) + 1))
            size = self.word(axis, 0)
            along = self.ir.urem(rest.get(), size)
            rest.set(self.ir.udiv(rest.get(), size))
            for n, offset in enumerate(offsets):
                offset.set(self.add(offset.get(), self.product(along, self.word(axis, n + 1))))
        return [offset.get() for offset in offsets]

    def _keep_denormals(self) -> Value:
        """The driver flushes them, and NumPy, which computes the smaller ops, does not."""
        if self.target.is_x86:
            slot = self.entry.alloca(I32)
            self.call("llvm.x86.sse.stmxcsr", VOID, slot)
            mode, flush = self.ir.load(slot), driver.X86_FLUSH
        else:
            mode, flush = self.call("llvm.aarch64.get.fpcr", I64), driver.ARM_FLUSH
        self._set_float_mode(self.ir.and_(mode, mode.type(~flush)))
        return mode

    def _set_float_mode(self, mode: Value) -> None:
        if self.target.is_x86:
            slot = self.entry.alloca(I32)
            self.ir.store(mode, slot)
            self.call("llvm.x86.sse.ldmxcsr", VOID, slot)
        else:
            self.call("llvm.aarch64.set.fpcr", VOID, mode)
