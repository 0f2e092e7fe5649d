"""The native loop that walks a program's table of calls, and the workers that help it.

Each thread has a range of tasks in one word of shared memory. It takes tasks from the front of its
own range, then steals from the back of the others'. The caller waits for tasks to be finished,
never for a thread to arrive, so it can finish any program alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from llvmlite import ir

from singe.compiler.cpu.abi import (
    ACTIVE,
    CALL,
    DONE,
    EPOCH,
    LINE,
    NO_SLOT,
    OTHERWISE,
    RANGES,
    ROW,
    SCRATCH,
    SCRATCH_STEP,
    SLOTS,
    TAKEN,
    THREADS,
    YIELD,
    Action,
)
from singe.compiler.cpu.codegen import frame
from singe.compiler.cpu.codegen.builder import Builder
from singe.compiler.cpu.codegen.scalars import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Index,
    Value,
    Variable,
    index,
)
from singe.compiler.cpu.target import Target

_WORK_BEFORE_PAUSE = 2**25  # elements and multiply-adds: milliseconds, or tenths of a second
_SPINS_BEFORE_YIELD = 2**11
_SPINS_BEFORE_SLEEP = 2**14  # some hundreds of microseconds: longer than Python takes between steps


def generate(target: Target) -> ir.Module:
    """`run(shared, table, rows, slots, cursor, tallies)` goes from the row that `cursor` points at
    to the end, or until a loop pauses. It leaves the next row there, plus `rows` if a guard
    has failed. Unless `tallies` is null, each row adds its clock ticks and 1 to two words there.

    `work(shared, thread)` helps until there has been nothing to do for a while.
    """
    module = ir.Module()
    drain = _drain(_Function(module, "drain", I64, [POINTER, I64], target))
    _run(
        _Function(module, "run", VOID, [POINTER, POINTER, I64, POINTER, POINTER, POINTER], target),
        drain,
    )
    _work(_Function(module, "work", VOID, [POINTER, I64], target), drain)
    return module


class _Function(Builder):
    """A function whose first parameter is the shared state."""

    def word(self, number: Index) -> Value:
        return self.at(self.function.args[0], I64, number)

    def read(self, number: Index) -> Value:
        return self.ir.load_atomic(self.word(number), "acquire", 8, typ=I64)

    def write(self, number: Index, value: Index) -> None:
        self.ir.atomic_rmw("xchg", self.word(number), index(value), "acq_rel")

    def publish(self, number: Index, value: Index) -> None:
        """Unlike `write`, it doesn't wait for the cache line, so several misses overlap."""
        pointer = self.ir.inttoptr(self.ir.ptrtoint(self.word(number), I64), ir.PointerType(I64))
        self.ir.store_atomic(index(value), pointer, "release", 8)

    def field(self, base: Value, number: Index, kind: object = I64) -> Value:
        return self.ir.load(self.at(base, I64, number), typ=kind)

    def range_word(self, thread: Index) -> Index:
        return self.add(self.times(thread, LINE), RANGES)

    def call_address(self, address: Value, *args: Value) -> None:
        kind = ir.FunctionType(VOID, [arg.type for arg in args])
        self.ir.call(self.ir.inttoptr(address, ir.PointerType(kind)), args)

    def run_task(self, row: Value, task: Index, thread: Value) -> None:
        scratch = self.add(self.read(SCRATCH), self.ir.mul(self.read(SCRATCH_STEP), thread))
        slots, scratch = (self.ir.inttoptr(word, POINTER) for word in (self.read(SLOTS), scratch))
        args = (slots, self.field(row, 2, POINTER), index(task), scratch)
        assert tuple(arg.type for arg in args) == frame.PARAMETERS
        self.call_address(self.field(row, 0), *args)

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

    def ticks(self) -> Value:
        return self.call("llvm.readcyclecounter", I64)

    def wait(self, spins: Variable) -> None:
        """Spin once. After a while, also offer the core: the awaited thread may need it."""
        spins.set(self.add(spins.get(), 1))
        if self.target.is_x86:
            self.call("llvm.x86.sse2.pause", VOID)
        else:
            self.call("llvm.aarch64.isb", VOID, I32(15))
        is_long = self.compare(">", spins.get(), _SPINS_BEFORE_YIELD)
        is_turn = self.compare("==", self.ir.and_(spins.get(), index(63)), 0)
        with self.ir.if_then(self.ir.and_(is_long, is_turn)):
            self.call_address(self.read(YIELD))

    @contextlib.contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        saved = self.float_mode()
        self.set_float_mode(saved, flush=True)
        yield
        self.set_float_mode(saved)


def _drain(f: _Function) -> ir.Function:
    """Run tasks until every range is empty. A range is `next << 32 | end`.

    Workers count their tasks in DONE. The caller, which is thread 0, gets its count as the result.
    """
    thread, threads = f.function.args[1], f.read(THREADS)
    finished = Variable(f, index(0))
    for distance in f.loop(0, threads):
        number = f.range_word(f.ir.urem(f.add(thread, distance), threads))
        is_own = f.compare("==", distance, 0)
        for after in f.repeat():
            seen = f.read(number)
            first, end = f.ir.lshr(seen, index(32)), f.ir.and_(seen, index(2**32 - 1))
            f.leave_if(f.compare(">=", first, end), after)
            rest = f.add(seen, f.ir.select(is_own, index(2**32), index(-1)))
            exchange = f.ir.cmpxchg(f.word(number), seen, rest, "acq_rel", "acquire")
            with f.ir.if_then(f.ir.extract_value(exchange, 1)):
                # Read only now: the call cannot change until this task is reported.
                row = f.ir.inttoptr(f.read(CALL), POINTER)
                f.run_task(row, f.ir.select(is_own, first, f.add(end, -1)), thread)
                finished.set(f.add(finished.get(), 1))
        # A worker reports before it looks for more, since the caller may be waiting.
        with f.ir.if_then(f.compare(">", f.least(finished.get(), thread), 0)):
            f.ir.atomic_rmw("add", f.word(DONE), finished.get(), "acq_rel")
            finished.set(index(0))
    f.ir.ret(finished.get())
    return f.function


def _run(f: _Function, drain: ir.Function) -> None:
    _, table, rows, slots, cursor, tallies = f.function.args
    number, left = Variable(f, f.field(cursor, 0)), Variable(f, index(_WORK_BEFORE_PAUSE))
    f.write(SLOTS, f.ir.ptrtoint(slots, I64))
    f.write(ACTIVE, 1)
    threads, scratch = f.read(THREADS), f.ir.inttoptr(f.read(SCRATCH), POINTER)
    clock = Variable(f, index(0))
    is_timed = f.compare("!=", f.ir.ptrtoint(tallies, I64), 0)
    with f.ir.if_then(is_timed, likely=False):
        clock.set(f.ticks())
    with f.flushing_denormals():
        for after in f.repeat():
            current = number.get()
            f.leave_if(f.compare(">=", current, rows), after)
            number.set(f.add(current, 1))
            row = f.at(table, I64, f.times(current, ROW))
            action, count, words = f.field(row, 0), f.field(row, 1), f.field(row, 2, POINTER)
            with f.ir.if_else(f.compare(">=", action, len(Action)), likely=True) as (kernel, own):
                with kernel, f.ir.if_else(f.compare("==", count, 1), likely=True) as (one, several):
                    with one:
                        f.call_address(action, slots, words, index(0), scratch)
                    with several:
                        _run_tasks(f, drain, row, count, threads)
                with own:
                    _Actions(f, slots, words, count).emit(action, number, left, rows)
            with f.ir.if_then(is_timed, likely=False):
                now = f.ticks()
                for word, amount in enumerate((f.minus(now, clock.get()), 1)):
                    place = f.at(tallies, I64, f.add(f.times(current, 2), word))
                    f.ir.store(f.add(f.ir.load(place, typ=I64), amount), place)
                clock.set(now)
            f.leave_if(f.compare("<", left.get(), 0), after)
    f.write(ACTIVE, 0)
    f.ir.store(number.get(), cursor)
    f.ir.ret_void()


def _run_tasks(f: _Function, drain: ir.Function, row: Value, tasks: Value, threads: Value) -> None:
    with f.ir.if_else(f.compare("==", threads, 1)) as (alone, together):
        with alone:
            for task in f.loop(0, tasks):
                f.run_task(row, task, index(0))
        with together:
            _share(f, row, tasks, threads)
            others = f.minus(tasks, f.ir.call(drain, [f.function.args[0], index(0)]))
            spins = Variable(f, index(0))
            for done in f.repeat():
                f.leave_if(f.compare("==", f.read(DONE), others), done)
                f.wait(spins)


class _Actions:
    """The rows that call no kernel. `abi.Action` says what their words are."""

    def __init__(self, f: _Function, slots: Value, words: Value, count: Value) -> None:
        self._f, self._slots, self._words, self._count = f, slots, words, count

    def emit(self, action: Value, number: Variable, budget: Variable, rows: Value) -> None:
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


def _share(f: _Function, row: Value, tasks: Value, threads: Value) -> None:
    f.publish(CALL, f.ir.ptrtoint(row, I64))
    f.publish(DONE, 0)
    for thread in f.loop(0, threads):
        first, end = (f.ir.udiv(f.ir.mul(tasks, f.add(thread, n)), threads) for n in range(2))
        f.publish(f.range_word(thread), f.ir.or_(f.ir.shl(first, index(32)), end))
    f.publish(EPOCH, f.add(f.read(EPOCH), 1))


def _work(f: _Function, drain: ir.Function) -> None:
    seen, spins = Variable(f, index(-1)), Variable(f, index(0))
    with f.flushing_denormals():
        for after in f.repeat():
            epoch = f.read(EPOCH)
            with f.ir.if_then(f.compare("!=", epoch, seen.get())):
                seen.set(epoch)
                f.ir.call(drain, f.function.args)
                spins.set(index(0))
            f.wait(spins)
            is_tired = f.compare(">", spins.get(), _SPINS_BEFORE_SLEEP)
            f.leave_if(f.ir.and_(is_tired, f.compare("==", f.read(ACTIVE), 0)), after)
    f.ir.ret_void()
