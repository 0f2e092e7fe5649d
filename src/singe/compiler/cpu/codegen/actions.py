"""The rows of a table that call no kernel. `abi.Action` says what their words are."""

from __future__ import annotations

from singe.compiler.cpu.abi import NO_SLOT, OTHERWISE, TAKEN, Action
from singe.compiler.cpu.codegen.scalars import (
    I1,
    I8,
    I64,
    POINTER,
    VOID,
    Index,
    Value,
    Variable,
    index,
)
from singe.compiler.cpu.codegen.words import WordBuilder


class Actions:
    def __init__(self, f: WordBuilder, slots: Value, words: Value, count: Value) -> None:
        self._f, self._slots, self._words, self._count = f, slots, words, count

    def emit(self, action: Value, number: Variable, budget: Variable, rows: Value) -> None:
        """`number` is the next row, to which a failed guard adds `rows`."""
        f = self._f
        with f.ir.if_else(f.compare("==", action, int(Action.JUMP)), likely=True) as (jump, other):
            with jump:
                self._jump(number, budget)
            with other:
                with f.ir.if_then(f.compare("==", action, int(Action.GUARD))):
                    number.set(f.add(number.get(), f.ir.select(self._flag(0), rows, index(0))))
                with f.ir.if_then(f.compare("==", action, int(Action.COUNT))):
                    self._load_count()
                with f.ir.if_then(f.compare("==", action, int(Action.COPY))):
                    arguments = self._place(0), self._place(2), self._word(4), I1(0)
                    f.call("llvm.memcpy.p0.p0.i64", VOID, *arguments)
                with f.ir.if_then(f.compare("==", action, int(Action.HOST))):
                    number.set(f.add(number.get(), -1))
                    budget.set(index(-1))

    def _jump(self, number: Variable, budget: Variable) -> None:
        f = self._f
        for move in f.loop(6, f.add(f.times(self._count, 3), 6), 3):
            value = f.add(
                f.ir.load(self._slot(f.add(move, 1)), typ=I64), self._word(f.add(move, 2))
            )
            f.ir.store(value, self._slot(move))
        budget.set(f.minus(budget.get(), self._word(5)))
        number.set(self._word(TAKEN))
        for word in (2, 3):
            with f.ir.if_then(f.compare("!=", self._word(word), NO_SLOT)):
                if word == 2:
                    holds = f.compare("!=", f.ir.load(self._slot(word), typ=I64), 0)
                else:
                    holds = self._flag(word)
                with f.ir.if_then(f.ir.not_(holds)):
                    number.set(self._word(OTHERWISE))

    def _load_count(self) -> None:
        f, counter = self._f, self._slot(0)
        given, most = (f.ir.load(x, typ=I64) for x in (self._place(1), counter))
        count = f.call("llvm.umin.i64", I64, given, most)
        f.ir.store(count, counter)
        for step in f.loop(3, f.add(f.times(self._count, 2), 3), 2):
            slot, distance = self._slot(step), f.ir.mul(count, self._word(f.add(step, 1)))
            f.ir.store(f.add(f.ir.load(slot, typ=I64), distance), slot)

    def _word(self, number: Index) -> Value:
        return self._f.field(self._words, number)

    def _slot(self, word: Index) -> Value:
        return self._f.at(self._slots, I64, self._word(word))

    def _place(self, word: int) -> Value:
        return self._f.at(self._f.ir.load(self._slot(word), typ=POINTER), I8, self._word(word + 1))

    def _flag(self, word: int) -> Value:
        return self._f.ir.icmp_unsigned("!=", self._f.ir.load(self._place(word), typ=I8), I8(0))
