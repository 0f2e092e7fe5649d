"""Two Python built-in functions in native code, which do a call's work for each array.

In Python that work takes longer than a small program's kernels. These use Python's C functions,
and of any object's layout only the fields that NumPy's C interface makes public.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.abi import PYTHON_API, Claim, Header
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

_FAST_CALL = [POINTER, POINTER, I64]
"""The function's `self`, which is an array with the words of `PYTHON_API`, and its arguments."""


class _Field(enum.IntEnum):
    """The words of an array object, counted from the end of the header that all objects have."""

    TYPE = -1
    DATA = 0
    FLAGS = 6
    WEAK_REFERENCES = 7


class Run(NamedTuple):
    """The parameters of the driver's `run`."""

    board: Value
    table: Value
    rows: Value
    slots: Value
    scratch: Value
    scratch_step: Value
    shares_tasks: Value
    cursor: Value
    """Points at the row to start from. The next row is left there, plus `rows` if a guard has
    failed."""
    tallies: Value
    """Unless it is null, each row adds its clock ticks and 1 to two words there."""


def emit(module: ir.Module, target: Target, run: ir.Function) -> None:
    _claim(_Builtin(module, "claim", POINTER, _FAST_CALL, target))
    _call(_Builtin(module, "call", POINTER, _FAST_CALL, target), run)


class _Builtin(WordBuilder):
    def arguments(self, count: int) -> list[Value]:
        return [self.field(self.function.args[1], n, POINTER) for n in range(count)]

    def of_array(self, array: Value, field: _Field, kind: object = POINTER) -> Value:
        return self.field(array, object.__basicsize__ // 8 + field, kind)

    def data(self, array: Value) -> Value:
        return self.of_array(array, _Field.DATA)

    def known(self, name: str, kind: object = POINTER) -> Value:
        return self.field(self.data(self.function.args[0]), PYTHON_API.index(name), kind)

    def python(self, name: str, result: object, *args: Index) -> Value:
        return self.call_address(self.known(name, I64), *map(index, args), result=result)

    def item(self, items: Value, position: Index) -> Value:
        return self.python("PyList_GetItem", POINTER, items, position)

    def length(self, items: Value) -> Value:
        return self.python("PyList_Size", I64, items)

    def references(self, value: Value) -> Value:
        """Through `sys.getrefcount`, since builds of Python differ in how they keep the count."""
        number = self.python("PyObject_CallOneArg", POINTER, self.known("getrefcount"), value)
        count = self.python("PyLong_AsSsize_t", I64, number)
        self.python("Py_DecRef", VOID, number)
        return count

    def give(self, number: Index) -> None:
        self.ir.ret(self.python("PyLong_FromSsize_t", POINTER, number))


def _claim(f: _Builtin) -> None:
    """`claim(needs, free_lists, inputs, outputs)` fills `outputs` with arrays that nobody holds.

    For each free list, `needs` has a count, and then as many pairs: an output's position, and that
    of the input that it may overwrite, or -1. The result is a `Claim`.
    """
    needs, free_lists, inputs, outputs = f.arguments(4)
    needs, word, status = f.data(needs), Variable(f, index(0)), Variable(f, index(0))

    def report(claim: Claim) -> None:
        status.set(f.ir.or_(status.get(), index(int(claim))))

    for number in f.loop(0, f.length(free_lists)):
        arrays = _FreeList(f, f.item(free_lists, number))
        first = f.add(word.get(), 1)
        word.set(f.add(first, f.times(f.field(needs, word.get()), 2)))
        for pair in f.loop(first, word.get(), 2):
            found, donor = Variable(f, index(0)), f.field(needs, f.add(pair, 1))
            with f.ir.if_then(f.compare(">=", donor, 0)):
                given = f.item(inputs, donor)
                with f.ir.if_then(f.compare("==", f.references(given), 2)):  # in the two lists
                    arrays.find(given, found)
            arrays.find_unused(found)
            with f.ir.if_else(f.is_set(found.get())) as (taken, missing):
                with taken:
                    array = f.ir.inttoptr(found.get(), POINTER)
                    f.python("Py_IncRef", VOID, array)
                    f.python("PyList_SetItem", I32, outputs, f.field(needs, pair), array)
                    with f.ir.if_then(f.is_set(f.of_array(array, _Field.WEAK_REFERENCES))):
                        report(Claim.WATCHED)
                with missing:
                    report(Claim.MISSING)
    f.give(status.get())


class _FreeList:
    """Two searches, each of which goes on from where it last stopped."""

    def __init__(self, f: _Builtin, arrays: Value) -> None:
        self._f, self._arrays, self._length = f, arrays, f.length(arrays)
        self._next_donor, self._next_unused = Variable(f, index(0)), Variable(f, index(0))

    def find(self, given: Value, found: Variable) -> None:
        f, tried = self._f, Variable(self._f, index(0))
        for after in f.repeat():
            f.leave_if(self._is_over(tried, found), after)
            position = f.ir.urem(self._next_donor.get(), self._length)
            self._next_donor.set(f.add(position, 1))
            tried.set(f.add(tried.get(), 1))
            array = f.bits(f.item(self._arrays, position))
            found.set(f.ir.select(f.compare("==", array, f.bits(given)), array, index(0)))

    def find_unused(self, found: Variable) -> None:
        f, position = self._f, self._next_unused
        for after in f.repeat():
            f.leave_if(self._is_over(position, found), after)
            array = f.item(self._arrays, position.get())
            position.set(f.add(position.get(), 1))
            found.set(f.ir.select(f.compare("==", f.references(array), 1), f.bits(array), index(0)))

    def _is_over(self, count: Variable, found: Variable) -> Value:
        f = self._f
        return f.ir.or_(f.is_set(found.get()), f.compare(">=", count.get(), self._length))


def _call(f: _Builtin, run: ir.Function) -> None:
    """`call(header, workspace, cursor, tallies, *lists)` runs a table on the arrays in three lists.

    `tallies` may be None. The result is 0, or 1 if nothing ran since an array lacks its flags.
    """
    header, workspace, cursor, tallies, *lists = f.arguments(7)
    header, workspace, slot = f.data(header), f.data(workspace), Variable(f, index(0))
    slots, scratch = (
        f.at(workspace, I8, f.field(header, offset))
        for offset in (Header.SLOTS_OFFSET, Header.SCRATCH_OFFSET)
    )

    def is_array(value: Value) -> Value:
        return f.compare("==", f.of_array(value, _Field.TYPE, I64), f.known("ndarray", I64))

    for arrays in lists:
        for position in f.loop(0, f.length(arrays)):
            array = f.item(arrays, position)
            with f.ir.if_then(f.ir.not_(is_array(array)), likely=False):
                f.give(1)
            rule = f.word(header, f.add(f.times(slot.get(), 2), int(Header.ARRAYS)))
            flags, wanted = f.ir.zext(f.of_array(array, _Field.FLAGS, I32), I64), f.field(rule, 0)
            with f.ir.if_then(f.compare("!=", f.ir.and_(flags, wanted), wanted), likely=False):
                f.give(1)
            address = f.minus(f.bits(f.data(array)), f.field(rule, 1))
            f.ir.store(address, f.word(slots, slot.get()))
            slot.set(f.add(slot.get(), 1))
    f.ir.store(f.bits(workspace), f.word(slots, slot.get()))  # the arena
    f.ir.store(index(0), f.word(slots, f.add(slot.get(), 1)))

    counts, thread = Variable(f, index(0)), Variable(f, index(0))
    with f.ir.if_then(is_array(tallies), likely=False):
        counts.set(f.bits(f.data(tallies)))
    releases = f.ir.not_(f.is_set(f.field(header, Header.KEEPS_GIL)))
    arguments = Run(
        board=f.data(f.known("board")),
        table=f.field(header, Header.TABLE, POINTER),
        rows=f.field(header, Header.ROWS),
        slots=slots,
        scratch=scratch,
        scratch_step=f.field(header, Header.SCRATCH_STEP),
        shares_tasks=f.field(header, Header.SHARES_TASKS),
        cursor=f.data(cursor),
        tallies=f.ir.inttoptr(counts.get(), POINTER),
    )
    with f.ir.if_then(releases):
        thread.set(f.python("PyEval_SaveThread", I64))
    f.ir.call(run, arguments)
    with f.ir.if_then(releases):
        f.python("PyEval_RestoreThread", VOID, thread.get())
    f.give(0)
