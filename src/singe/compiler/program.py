"""A compiled graph: a table of kernel calls that runs as one native call."""

from __future__ import annotations

import array
import functools
import sys
from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from singe.compiler import program_image
from singe.compiler.cpu import abi
from singe.compiler.cpu.runtime import buffers, cores, thread_pool
from singe.compiler.cpu.runtime.results import Results
from singe.compiler.cpu.runtime.workspace import SharedWorkspace, Workspace
from singe.compiler.cpu.target import Target
from singe.compiler.variables import Variables, normalized
from singe.core.backend import Array, Backend
from singe.core.ops import Shape
from singe.graph.node import Graph, gc_paused
from singe.graph.sizes import Point, at_point, is_static

if TYPE_CHECKING:
    from singe.compiler.cpu.plan import Plan

_PROFILE_SECONDS = 1.0
_PROFILE_ROUNDS = 7
_SHAPES_KEPT = 256
_RESULT_SHAPES_KEPT = 4  # each holds a pool of arrays


class _Sized(NamedTuple):
    """What a program has for one value of its free sizes."""

    point: Point
    table: program_image.Table
    arena: Workspace
    scratch: Workspace
    shapes: tuple[Shape, ...]
    """Of the outputs."""


class NativeCode:
    """The compiled form of a graph. With free axes, it gives a program for any of their sizes."""

    def __init__(
        self, graph: Graph, target: Target, evaluator: Backend, *, has_free_axes: bool = False
    ) -> None:
        with gc_paused():
            self.graph, self._variables = (
                normalized(graph) if has_free_axes else (graph, Variables({}))
            )
        self.target = target = target._replace(threads=cores.thread_count())
        self._evaluator = evaluator
        key = program_image.key_of(self.graph, target)
        with thread_pool.current.lock:
            linked = program_image.load(key)
        if linked is None:
            plan = self.plan()
            with thread_pool.current.lock:
                linked = program_image.build(plan, target)
                program_image.save(key, linked[0])
        image, graph = linked[0], self.graph
        self.guards = [n for n, row in enumerate(image.rows) if row[0] == abi.Action.GUARD]
        self.used_slots = set(image.used_slots)
        self.may_pause = image.may_pause
        # These hold no reference to this object, which must be freed without the cycle collector.
        sized = functools.partial(_sized, linked, graph, self._variables.names)
        self._sized = functools.lru_cache(_SHAPES_KEPT)(sized)
        self._results = functools.lru_cache(_RESULT_SHAPES_KEPT)(
            functools.partial(_results, image, graph)
        )

    def at(self, point: Point) -> NativeProgram:
        sized = self._sized(self._variables.values(point))
        return NativeProgram(self, sized, *self._results(sized.shapes))

    def plan(self) -> Plan:
        """Made anew each time, since it is large and running needs none of it."""
        from singe.compiler import pipeline

        with gc_paused():
            return pipeline.plan(self.graph, self.target, self._evaluator)


def _sized(linked: program_image.Linked, graph: Graph, names: list[str], values: Shape) -> _Sized:
    (image, libraries), point = linked, dict(zip(names, values, strict=True))
    image = image.at(point) if point else image
    if image.arena > sys.maxsize:  # its offsets wouldn't fit the table
        raise MemoryError(f"The compiled function needs {image.arena} bytes of temporary memory.")
    shapes = tuple(
        [y.shape if is_static(*y.shape) else at_point(point, y.shape) for y in graph.outputs]
    )
    table = program_image.Table(image, libraries)
    return _Sized(point, table, Workspace(image.arena), Workspace(image.scratch), shapes)


def _results(
    image: program_image.ProgramImage, graph: Graph, shapes: tuple[Shape, ...]
) -> tuple[Results, array.array[int]]:
    """The results' memory, and the slots, which keep its addresses from call to call.

    The last slot is the driver's cursor.
    """
    aliases = {
        n: output
        for n, output in image.output_aliases
        if graph.arguments[n].shape == graph.outputs[output].shape
    }
    outputs = [(shape, y.dtype) for shape, y in zip(shapes, graph.outputs, strict=True)]
    slots = array.array("Q", [0] * (image.slots + 1))
    return Results(len(graph.arguments), outputs, aliases), slots


class NativeProgram:
    def __init__(
        self, code: NativeCode, sized: _Sized, results: Results, slots: array.array[int]
    ) -> None:
        self._code, self._results, self._slots = code, results, slots
        self._slots_address = slots.buffer_info()[0]
        self._point, self._table, self._arena, self._scratch, _ = sized

    def __call__(self, inputs: list[Array], donated: Sequence[int]) -> list[Array]:
        shared, table = thread_pool.current, self._table
        rows = table.rows
        with shared.lock:
            try:
                outputs, changed = self._results.take(inputs, donated)
                arrays, slots = inputs + outputs, self._slots
                for number in changed:
                    address = buffers.addresses.get(id(arrays[number]))
                    if address is None and number in self._code.used_slots:
                        arrays[number], address = _dense(arrays[number])
                    slots[number] = address or 0
            except BaseException:
                self._results.forget()
                raise
            workspace = shared.arena
            arena, address = workspace.borrow(self._arena), self._slots_address
            slots[len(arrays)], slots[-1] = arena.address, 0
            try:
                if self._code.may_pause:  # then a signal's handler may run any program, or this
                    slots, shared.arena = slots[:], SharedWorkspace()
                    address = slots.buffer_info()[0]
                cursor = address + 8 * (len(slots) - 1)
                while slots[-1] < rows:
                    shared.run(
                        table.address, rows, address, self._scratch, table.in_parallel, cursor
                    )
            finally:  # Ctrl-C is raised right after a native call, which it cannot stop
                shared.arena = workspace
                if slots[-1] == rows:
                    inputs += outputs
            if slots[-1] > rows:
                raise self._error(slots[-1] - rows - 1, [*arrays, arena.memory])
        return outputs

    def plan(self) -> Plan:
        """With the present value of each free size."""
        plan = self._code.plan()
        return plan.at(self._point, self._arena.size) if self._point else plan

    def explain(self) -> str:
        from singe.compiler.explain import explain

        return explain(self.plan(), self._code.target)

    def profile(self, inputs: list[Array], donated: Sequence[int]) -> str:
        """The driver times each row of whole runs, so the caches are as usual."""
        from singe.compiler.cpu.table import Rows
        from singe.compiler.profile import Timing, report

        self(list(inputs), ())  # raises if a check fails
        calls = [row.call for row in Rows(self.plan(), self._code.target).rows]
        is_kernel = np.array([call is not None for call in calls], bool)
        shared, table, aliases = thread_pool.current, self._table, self._results.output_aliases
        with shared.lock:
            arrays = [_dense(x)[0] for x in inputs] + self._results.take(inputs, ())[0]
            originals = {donor: arrays[donor] for donor in aliases.keys() & donated}
            for donor in originals:
                arrays[donor] = arrays[len(inputs) + aliases[donor]]
            arena, slots = shared.arena.borrow(self._arena), self._slots[:]
            for number, address in enumerate([*(x.ctypes.data for x in arrays), arena.address]):
                slots[number] = address
            arguments = table.address, table.rows, slots.buffer_info()[0], self._scratch
            cursor = arguments[2] + 8 * (len(slots) - 1)

            def seconds_of_a_run(tallies: int = 0) -> float:
                for donor, values in originals.items():
                    np.copyto(arrays[donor], values)
                slots[-1], start = 0, perf_counter()
                while slots[-1] < table.rows:
                    shared.run(*arguments, table.in_parallel, cursor, tallies)
                return perf_counter() - start

            rounds, deadline = list[Array](), perf_counter() + _PROFILE_SECONDS
            while len(rounds) < _PROFILE_ROUNDS or perf_counter() < deadline:
                tallies = np.zeros((table.rows, 2), np.int64)
                plain, timed = seconds_of_a_run(), seconds_of_a_run(tallies.ctypes.data)
                ticks, counts = tallies.T
                # Reading the clock takes as long as a tiny kernel does.
                overhead = max(timed - plain, 0) / max(counts.sum(), 1)
                seconds = ticks * (timed / max(ticks.sum(), 1)) - counts * overhead
                seconds = np.maximum(seconds, 1e-9) * is_kernel  # a jump overlaps the kernels
                rounds.append(seconds * (plain / max(seconds.sum(), 1e-9)))
        rows = zip(calls, np.median(rounds, 0).tolist(), counts.tolist(), strict=True)
        timings = [Timing(call, time, count) for call, time, count in rows if call and count]
        return report(timings, shared.threads)

    def _error(self, row: int, slots: list[Array]) -> Exception:
        _, witness, error = self._code.graph.checks[self._code.guards.index(row)]
        slot, offset = self._table.place(row, 1)
        memory = np.ascontiguousarray(slots[slot]).reshape(-1).view(np.uint8)
        return error(int(np.frombuffer(memory.data, witness.dtype.numpy, 1, offset)[0]))


def _dense(values: Array) -> tuple[Array, int]:
    """The values in row-major order, and their address."""
    flags = values.flags
    if not (flags.c_contiguous and flags.aligned):
        values = np.array(values, order="C")
    return values, buffers.address_of(values)
