"""A plan as the rows of the driver's table. Loops and branches become jumps."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from singe.compiler.cpu import abi
from singe.compiler.cpu.kernels import Kernel, KernelCall
from singe.compiler.cpu.parameters import of_free_sizes, parameterize
from singe.compiler.cpu.plan import BodyPlan, ControlCall, HostStep, Plan, Step, may_pause, work_of
from singe.compiler.cpu.target import Target
from singe.compiler.ir.stage import Buffer
from singe.core.dtypes import DTYPES
from singe.graph.node import Loop
from singe.graph.sizes import is_static


class Place(NamedTuple):
    slot: int
    offset: int
    """In bytes."""


class Row(NamedTuple):
    action: Kernel | abi.Action
    count: int  # type: ignore[assignment]
    """A kernel's tasks, or how many entries end the words."""
    words: list[Any]
    parameters: Sequence[Any] = ()
    call: KernelCall | None = None


_Move = tuple[int, int, int]
"""slots[first] = slots[second] + third."""
_NO_FLAG = Place(abi.NO_SLOT, 0)


class _Cursors(NamedTuple):
    """The slots that change from step to step of a loop, and the moves that set them."""

    counter: int
    rows: list[Place]
    """The present row of each sequence and each stack."""
    starting: list[_Move]
    advancing: list[_Move]


class Rows:
    """The slots are the inputs, the run-once part's results, the outputs, the arena, one that is
    zero, and then those of the loops.
    """

    def __init__(self, plan: Plan, target: Target) -> None:
        self.rows: list[Row] = []
        self.used_slots: set[int] = set()
        self._parameterize = parameterize if target.any_size else functools.cache(of_free_sizes)
        self._places = {
            x: Place(n, 0) for n, x in enumerate(plan.inputs + plan.cached + plan.outputs)
        }
        arena = len(self._places)
        self._places |= {x: Place(arena, offset) for x, offset in plan.arena.offsets.items()}
        self._zero, self.slots = arena + 1, arena + 2
        forks = {fork[0]: fork for fork in plan.forks}
        for time, step in enumerate(plan.schedule):
            if fork := forks.get(time):
                bounds = [len(self.rows) + 1 + bound - time for bound in fork]
                self.rows.append(Row(abi.Action.FORK, len(bounds) - 1, bounds))
            self._pauses = may_pause(step)
            self._add([step])

    def _place(self, buffer: Buffer, elements: int = 0) -> Place:
        slot, offset = self._places[buffer]
        self.used_slots.add(slot)
        return Place(slot, offset + elements * buffer.dtype.itemsize)

    def _new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _add(self, schedule: Iterable[Step]) -> None:
        for step in schedule:
            if isinstance(step, KernelCall):
                kernel, parameters = self._parameterize(step.kernel)
                words = [number for operand in step.operands for number in self._place(*operand)]
                self.rows.append(Row(kernel, step.tasks, words, parameters, step))
            elif isinstance(step, HostStep):
                self._add_host_call(step)
            elif not isinstance(step, ControlCall):
                words = [*self._place(step.failed), *self._place(step.witness)]
                self.rows.append(Row(abi.Action.GUARD, 0, words))
            elif isinstance(step.control.attrs, Loop):
                self._add_loop(step, step.control.attrs)
            else:
                self._add_branch(step)

    def _add_host_call(self, step: HostStep) -> None:
        words: list[Any] = [step.call.function, len(step.operands), len(step.results)]
        shapes = *step.call.operands, *(shape for shape, _ in step.call.results)
        for buffer, shape in zip(step.operands + step.results, shapes, strict=True):
            words += *self._place(buffer), list(DTYPES).index(buffer.dtype.name), len(shape), *shape
        self.rows.append(Row(abi.Action.HOST, 0, words))

    def _add_body(self, body: BodyPlan, inputs: Sequence[Place], outputs: Sequence[Place]) -> None:
        self._places |= zip([*body.inputs, *body.outputs], [*inputs, *outputs], strict=True)
        self._add(body.schedule)

    def _add_jump(
        self,
        moves: Sequence[_Move] = (),
        counter: int = abi.NO_SLOT,
        flag: Place = _NO_FLAG,
        work: int = 0,
    ) -> list[Any]:
        """Both targets are the next row, until the caller changes the words that this returns."""
        following = len(self.rows) + 1
        words = [following, following, counter, *flag, work, *(n for move in moves for n in move)]
        self.rows.append(Row(abi.Action.JUMP, len(moves), words))
        return words

    def _add_branch(self, call: ControlCall) -> None:
        flag, *operands = (self._place(operand.buffer) for operand in call.control.operands)
        results = list(map(self._place, call.control.results))
        choice = self._add_jump(flag=flag)
        self._add_body(call.bodies[0], operands, results)
        leaving = self._add_jump()
        choice[abi.OTHERWISE] = len(self.rows)
        self._add_body(call.bodies[1], operands, results)
        leaving[abi.TAKEN] = len(self.rows)

    def _add_loop(self, call: ControlCall, loop: Loop) -> None:
        """With spare buffers the body has two copies, which swap them. So no address changes."""
        (body,), first, end = call.bodies, loop.carries, loop.carries + loop.scanned
        operands = [self._place(operand.buffer) for operand in call.control.operands]
        results = list(map(self._place, call.control.results))
        captured = operands[end : len(body.inputs)]
        self._places |= zip(body.inputs[end:], captured, strict=True)
        self._add(body.prologue)

        counter, rows, starting, advancing = self._cursors(
            loop,
            [*operands[first:end], *results[first:]],
            [row.bytes for row in (*body.inputs[first:end], *body.outputs[first:])],
            operands[-1] if loop.is_counted else None,
        )
        homes = results[:first]
        spares = [self._place(x) if x else home for x, home in zip(call.spares, homes, strict=True)]
        work = min(work_of(body.schedule), sys.maxsize) if self._pauses else 0
        jumps = [self._add_jump(starting, counter, homes[0] if loop.stops else _NO_FLAG)]
        top = len(self.rows)
        for old, new in [(homes, spares), (spares, homes)][: 1 + any(call.spares)]:
            inputs = [*old, *rows[: loop.scanned], *captured]
            self._add_body(body, inputs, [*new, *rows[loop.scanned :]])
            flag = new[0] if loop.stops else _NO_FLAG
            jumps.append(self._add_jump(advancing, counter, flag, work))
        jumps[-1][abi.TAKEN] = top
        jumps[1][abi.OTHERWISE] = len(self.rows)
        for spare, home in zip(call.spares, homes, strict=True):
            if spare:
                self.rows.append(Row(abi.Action.COPY, 0, [*home, *self._place(spare), spare.bytes]))
        jumps[0][abi.OTHERWISE] = jumps[-1][abi.OTHERWISE] = len(self.rows)

    def _cursors(
        self, loop: Loop, sequences: Sequence[Place], row_bytes: Sequence[int], count: Place | None
    ) -> _Cursors:
        """If the `count` of steps is in memory, this adds the rows that read it."""
        zero, counter = self._zero, self._new_slot()
        length: Any = loop.length
        if length is None or (is_static(length) and length > sys.maxsize):
            length = -1  # it would take centuries to reach zero
        starting, advancing = [(counter, zero, length)], [(counter, counter, -1)]
        rows, rewinding = [], list[int]()
        last = -1 if count else length - 1  # COUNT adds the rest
        for (base, offset), size in zip(sequences, row_bytes, strict=True):
            slot = self._new_slot()
            starting.append((slot, base, offset + last * size if loop.reverse else offset))
            advancing.append((slot, slot, -size if loop.reverse else size))
            rewinding += (slot, size) if loop.reverse else ()
            rows.append(Place(slot, 0))
        if count:
            self._add_jump(starting)
            words = [counter, *count, *rewinding]
            self.rows.append(Row(abi.Action.COUNT, len(rewinding) // 2, words))
            starting = []
        return _Cursors(counter, rows, starting, advancing)
