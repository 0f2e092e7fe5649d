"""Emitting code that works on 64-bit words of memory, some of which other threads share."""

from __future__ import annotations

from collections.abc import Iterator

from llvmlite import ir

from singe.compiler.cpu.codegen.builder import Builder
from singe.compiler.cpu.codegen.scalars import I64, VOID, Index, Value, index


class WordBuilder(Builder):
    def word(self, base: Value, number: Index) -> Value:
        return self.at(base, I64, int(number) if isinstance(number, int) else number)

    def field(self, base: Value, number: Index, kind: object = I64) -> Value:
        return self.ir.load(self.word(base, number), typ=kind)

    def read(self, base: Value, number: Index) -> Value:
        return self.ir.load_atomic(self.word(base, number), "acquire", 8, typ=I64)

    def publish(self, base: Value, number: Index, value: Index) -> None:
        """It doesn't wait for the cache line, so several misses overlap."""
        pointer = self.ir.inttoptr(self.bits(self.word(base, number)), ir.PointerType(I64))
        self.ir.store_atomic(self.bits(index(value)), pointer, "release", 8)

    def increase(self, base: Value, number: Index, amount: Index) -> Value:
        """Atomically. Gives the old value."""
        return self.ir.atomic_rmw("add", self.word(base, number), index(amount), "acq_rel")

    def bits(self, value: Value) -> Value:
        return value if value.type == I64 else self.ir.ptrtoint(value, I64)

    def is_set(self, value: Value) -> Value:
        return self.compare("!=", self.bits(value), 0)

    def call_address(self, address: Value, *args: Value, result: object = VOID) -> Value:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.ir.call(self.ir.inttoptr(address, ir.PointerType(kind)), args)

    def repeat(self) -> Iterator[ir.Block]:
        """A loop without end. Yields the block that follows it, for `leave_if`."""
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        self.ir.branch(body)
        self.ir.position_at_end(body)
        yield after
        self.ir.branch(body)
        self.ir.position_at_end(after)

    def leave_if(self, condition: Value, after: ir.Block) -> None:
        staying = self.function.append_basic_block()
        self.ir.cbranch(condition, after, staying)
        self.ir.position_at_end(staying)
