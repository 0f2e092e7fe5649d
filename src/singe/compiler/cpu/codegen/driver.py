"""The native loop that walks a program's table of calls, and the workers that help it.

A caller takes a job, in which each thread has a range of tasks in one word of shared memory. A
thread takes tasks from the front of its own range, then steals from the back of the others'. The
caller waits for tasks to be finished, never for a thread to arrive, so it can finish any program
alone. Workers serve all jobs, and one of them steps aside for each further caller.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from llvmlite import ir

from singe.compiler.cpu.abi import LINE, ROW, Action, Board, Job
from singe.compiler.cpu.codegen import entry, frame
from singe.compiler.cpu.codegen.actions import Actions
from singe.compiler.cpu.codegen.entry import Run
from singe.compiler.cpu.codegen.scalars import (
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
from singe.compiler.cpu.codegen.words import WordBuilder
from singe.compiler.cpu.target import Target

_WORK_BEFORE_PAUSE = 2**25  # elements and multiply-adds: milliseconds, or tenths of a second
_SPINS_BEFORE_YIELD = 2**11
_SPINS_BEFORE_SLEEP = 2**14  # some hundreds of microseconds: longer than Python takes between steps


def generate(target: Target) -> ir.Module:
    """`run` goes to the end of a table, to a host call, or until a loop pauses.

    `work(board, thread)` helps until there has been nothing to do for a while. `entry` adds
    the functions through which Python runs a table.
    """
    module = ir.Module()
    strand = _strand(_Function(module, "strand", VOID, [POINTER] * 4 + [I64] * 2, target))
    drain = _drain(_Function(module, "drain", I64, [POINTER, I64, I64], target), strand)
    types = Run(POINTER, POINTER, I64, POINTER, POINTER, I64, I64, POINTER, POINTER)
    _run(_Function(module, "run", VOID, types, target), drain, strand)
    _work(_Function(module, "work", VOID, [POINTER, I64], target), drain)
    entry.emit(module, target, module.globals["run"])
    return module


class _Function(WordBuilder):
    def range_word(self, thread: Index) -> Index:
        return self.add(self.times(thread, LINE), int(Job.RANGES))

    def job(self, board: Value, number: Index) -> Value:
        start, words = self.field(board, Board.FIRST_JOB), self.field(board, Board.JOB_WORDS)
        return self.word(board, self.add(start, self.times(words, number)))

    def run_task(self, row: Value, task: Index, slots: Value, scratch: Value) -> None:
        args = (slots, self.field(row, 2, POINTER), index(task), scratch)
        assert tuple(arg.type for arg in args) == frame.PARAMETERS
        self.call_address(self.field(row, 0), *args)

    @contextlib.contextmanager
    def timing(self, tallies: Value, row: Value) -> Iterator[None]:
        start = Variable(self, index(0))
        with self.ir.if_then(self.is_set(tallies), likely=False):
            start.set(self.ticks())
        yield
        with self.ir.if_then(self.is_set(tallies), likely=False):
            for word, amount in enumerate((self.minus(self.ticks(), start.get()), 1)):
                place = self.word(tallies, self.add(self.times(row, 2), word))
                self.ir.store(self.add(self.ir.load(place, typ=I64), amount), place)

    def ticks(self) -> Value:
        return self.call("llvm.readcyclecounter", I64)

    def wait(self, board: Value, spins: Variable) -> None:
        """Spin once. After a while, also offer the core: the awaited thread may need it."""
        spins.set(self.add(spins.get(), 1))
        if self.target.is_x86:
            self.call("llvm.x86.sse2.pause", VOID)
        else:
            self.call("llvm.aarch64.isb", VOID, I32(15))
        is_long = self.compare(">", spins.get(), _SPINS_BEFORE_YIELD)
        is_turn = self.compare("==", self.ir.and_(spins.get(), index(63)), 0)
        with self.ir.if_then(self.ir.and_(is_long, is_turn)):
            self.call_address(self.field(board, Board.YIELD))

    @contextlib.contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        saved = self.float_mode()
        self.set_float_mode(saved, flush=True)
        yield
        self.set_float_mode(saved)


def _strand(f: _Function) -> ir.Function:
    """Run all the tasks of some rows of kernels, on this thread."""
    table, slots, scratch, tallies, first, end = f.function.args
    for number in f.loop(first, end):
        row = f.word(table, f.times(number, ROW))
        with f.timing(tallies, number):
            for task in f.loop(0, f.field(row, 1)):
                f.run_task(row, task, slots, scratch)
    f.ir.ret_void()
    return f.function


def _drain(f: _Function, strand: ir.Function) -> ir.Function:
    """Run a job's tasks until every range is empty. A range is `next << 32 | end`.

    Workers count their tasks in DONE. The caller, which is thread 0, gets its count as the result.
    """
    job, thread, threads = f.function.args
    finished = Variable(f, index(0))
    for distance in f.loop(0, threads):
        number = f.range_word(f.ir.urem(f.add(thread, distance), threads))
        is_own = f.compare("==", distance, 0)
        for after in f.repeat():
            seen = f.read(job, number)
            first, end = f.ir.lshr(seen, index(32)), f.ir.and_(seen, index(2**32 - 1))
            f.leave_if(f.compare(">=", first, end), after)
            rest = f.add(seen, f.ir.select(is_own, index(2**32), index(-1)))
            exchange = f.ir.cmpxchg(f.word(job, number), seen, rest, "acq_rel", "acquire")
            with f.ir.if_then(f.ir.extract_value(exchange, 1)):
                # Read only now: the job cannot change until this task is reported.
                table, row, slots, scratch, tallies = (
                    f.ir.inttoptr(f.read(job, word), POINTER)
                    for word in (Job.TABLE, Job.ROW, Job.SLOTS, Job.SCRATCH, Job.TALLIES)
                )
                scratch = f.at(scratch, I8, f.times(f.read(job, Job.SCRATCH_STEP), thread))
                task = f.ir.select(is_own, first, f.add(end, -1))
                _task(f, strand, row, task, [table, slots, scratch, tallies])
                finished.set(f.add(finished.get(), 1))
        # A worker reports before it looks for more, since the caller may be waiting.
        with f.ir.if_then(f.compare(">", f.least(finished.get(), thread), 0)):
            f.increase(job, Job.DONE, finished.get())
            finished.set(index(0))
    f.ir.ret(finished.get())
    return f.function


def _task(f: _Function, strand: ir.Function, row: Value, task: Index, given: list[Value]) -> None:
    """One task of a kernel or of a fork. `given` are the first arguments of `strand`."""
    with f.ir.if_else(f.compare("==", f.field(row, 0), int(Action.FORK))) as (fork, kernel):
        with fork:
            bounds = f.field(row, 2, POINTER)
            f.ir.call(strand, [*given, f.field(bounds, task), f.field(bounds, f.add(task, 1))])
        with kernel:
            f.run_task(row, task, *given[1:3])


def _run(f: _Function, drain: ir.Function, strand: ir.Function) -> None:
    run = Run(*f.function.args)
    number, left = Variable(f, f.field(run.cursor, 0)), Variable(f, index(_WORK_BEFORE_PAUSE))
    given = [run.table, run.slots, run.scratch, run.tallies]
    with _as_caller(f, run) as job, f.flushing_denormals():
        for after in f.repeat():
            current = number.get()
            f.leave_if(f.compare(">=", current, run.rows), after)
            number.set(f.add(current, 1))
            row = f.word(run.table, f.times(current, ROW))
            action, count, words = f.field(row, 0), f.field(row, 1), f.field(row, 2, POINTER)
            has_tasks = f.compare(">=", action, int(Action.FORK))
            is_shared = f.ir.and_(f.is_set(job), f.compare(">", count, 1))
            with f.timing(run.tallies, current), f.ir.if_else(has_tasks) as (tasks, own):
                with tasks:
                    with f.ir.if_then(f.compare("==", action, int(Action.FORK))):
                        number.set(f.field(words, count))
                    with f.ir.if_else(is_shared) as (together, alone):
                        with together:
                            _run_together(f, drain, run.board, job, row)
                        with alone:
                            for task in f.loop(0, count):
                                _task(f, strand, row, task, given)
                with own:
                    Actions(f, run.slots, words, count).emit(action, number, left, run.rows)
            f.leave_if(f.compare("<", left.get(), 0), after)
    f.ir.store(number.get(), run.cursor)
    f.ir.ret_void()


@contextlib.contextmanager
def _as_caller(f: _Function, run: Run) -> Iterator[Value]:
    """Gives a job, or null if there are no tasks to share or more callers than jobs."""
    board, taken = run.board, Variable(f, index(0))
    with f.ir.if_then(f.is_set(run.shares_tasks)):
        others = f.increase(board, Board.CALLERS, 1)
        worker = f.minus(f.field(board, Board.THREADS), others)
        with f.ir.if_then(f.compare(">", f.least(worker, others), 0)):
            f.publish(board, f.add(worker, int(Board.CROWDED)), 1)
        for number in f.loop(0, f.field(board, Board.JOBS)):
            with f.ir.if_then(f.ir.not_(f.is_set(taken.get()))):
                job = f.job(board, number)
                flag = f.word(job, Job.IS_TAKEN)
                exchange = f.ir.cmpxchg(flag, index(0), index(1), "acq_rel", "acquire")
                taken.set(f.ir.select(f.ir.extract_value(exchange, 1), f.bits(job), index(0)))
    job = f.ir.inttoptr(taken.get(), POINTER)
    with f.ir.if_then(f.is_set(job)):
        f.publish(job, Job.TABLE, run.table)
        f.publish(job, Job.SLOTS, run.slots)
        f.publish(job, Job.SCRATCH, run.scratch)
        f.publish(job, Job.SCRATCH_STEP, run.scratch_step)
        f.publish(job, Job.TALLIES, run.tallies)
    yield job
    with f.ir.if_then(f.is_set(job)):
        f.publish(job, Job.IS_TAKEN, 0)
    with f.ir.if_then(f.is_set(run.shares_tasks)):
        f.increase(board, Board.CALLERS, -1)


def _run_together(f: _Function, drain: ir.Function, board: Value, job: Value, row: Value) -> None:
    tasks, threads = f.field(row, 1), f.field(board, Board.THREADS)
    f.publish(job, Job.ROW, row)
    f.publish(job, Job.DONE, 0)
    for thread in f.loop(0, threads):
        # Rounded up, so that the first task is the caller's even if there are more threads.
        first, end = (
            f.ir.udiv(f.add(f.ir.mul(tasks, f.add(thread, n)), threads, -1), threads)
            for n in range(2)
        )
        f.publish(job, f.range_word(thread), f.ir.or_(f.ir.shl(first, index(32)), end))
    f.publish(job, Job.EPOCH, f.add(f.read(job, Job.EPOCH), 1))
    others = f.minus(tasks, f.ir.call(drain, [job, index(0), threads]))
    spins = Variable(f, index(0))
    for done in f.repeat():
        f.leave_if(f.compare("==", f.read(job, Job.DONE), others), done)
        f.wait(board, spins)


def _work(f: _Function, drain: ir.Function) -> None:
    board, thread = f.function.args
    threads, jobs = f.field(board, Board.THREADS), f.field(board, Board.JOBS)
    seen, spins = Variable(f, index(-1)), Variable(f, index(0))
    with f.flushing_denormals():
        for after in f.repeat():
            _step_aside(f, board, thread, threads)
            epochs = Variable(f, index(0))
            for number in f.loop(0, jobs):
                epochs.set(f.add(epochs.get(), f.read(f.job(board, number), Job.EPOCH)))
            with f.ir.if_then(f.compare("!=", epochs.get(), seen.get())):
                seen.set(epochs.get())
                for distance in f.loop(0, jobs):
                    job = f.job(board, f.ir.urem(f.add(thread, distance), jobs))
                    with f.ir.if_then(f.is_set(f.read(job, Job.IS_TAKEN))):
                        f.ir.call(drain, [job, thread, threads])
                spins.set(index(0))
            f.wait(board, spins)
            with f.ir.if_then(f.compare(">", spins.get(), _SPINS_BEFORE_SLEEP)):
                f.leave_if(f.compare("==", f.read(board, Board.CALLERS), 0), after)
    f.ir.ret_void()


def _step_aside(f: _Function, board: Value, thread: Value, threads: Value) -> None:
    """Once a caller has asked for this core, sleep until none has needed it for a whole nap."""
    flag = f.add(thread, int(Board.CROWDED))
    for after in f.repeat():
        f.leave_if(f.ir.not_(f.is_set(f.read(board, flag))), after)
        with f.ir.if_then(f.compare("<=", f.add(thread, f.read(board, Board.CALLERS)), threads)):
            f.publish(board, flag, 0)
        length = f.ir.trunc(f.field(board, Board.NAP_LENGTH), I32)
        f.call_address(f.field(board, Board.NAP), length)
