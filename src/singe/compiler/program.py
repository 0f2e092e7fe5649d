"""A compiled graph: a table of kernel calls that runs as one native call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from singe.compiler import program_image
from singe.compiler.cached_results import CachedResults, DenseInputs
from singe.compiler.cpu import abi
from singe.compiler.cpu.runtime import cores, thread_pool
from singe.compiler.cpu.runtime.results import Results
from singe.compiler.cpu.target import Target
from singe.compiler.variables import Variables, normalized
from singe.core.backend import Array, Backend
from singe.core.ops import Shape
from singe.graph import host_calls
from singe.graph.node import Graph, gc_paused
from singe.graph.sizes import Point, at_point, is_static

if TYPE_CHECKING:
    from singe.compiler.cpu.plan import Plan

_PROFILE_SECONDS = 1.0
_PROFILE_ROUNDS = 7
_SHAPES_KEPT = 256
_RESULT_SHAPES_KEPT = 4  # each holds a pool of arrays
_NOTHING: list[Array] = []


class _Sized(NamedTuple):
    """What a program has for one value of its free sizes."""

    point: Point
    table: program_image.Table
    arena: int
    shapes: tuple[Shape, ...]
    """Of the outputs."""


class NativeCode:
    """The compiled form of a graph. With free axes, it gives a program for any of their sizes."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        evaluator: Backend,
        weights: Sequence[int] = (),
        *,
        has_free_axes: bool = False,
    ) -> None:
        """`weights` are the positions of the inputs that are likely to stay the same."""
        self._given = graph, target, evaluator, has_free_axes
        with gc_paused():
            graph, self.functions = host_calls.numbered(graph)
            self.graph, self._variables = (
                normalized(graph) if has_free_axes else (graph, Variables({}))
            )
        self.target = target = target._replace(threads=cores.thread_count())
        self._evaluator, self._weights = evaluator, weights
        key = program_image.key_of(self.graph, target, weights)
        with thread_pool.compiling:
            linked = program_image.load(key)
        if linked is None:
            plan = self.plan()
            with thread_pool.compiling:
                linked = program_image.build(plan, target)
                program_image.save(key, linked[0])
        image, graph = linked[0], self.graph
        self.guards = [n for n, row in enumerate(image.rows) if row[0] == abi.Action.GUARD]
        self.cached = CachedResults(linked) if image.once else None
        self.dense = DenseInputs(image.used_slots, weights)
        # These hold no reference to this object, which must be freed without the cycle collector.
        sized = functools.partial(_sized, linked, graph, self._variables.names)
        self._sized = functools.lru_cache(_SHAPES_KEPT)(sized)
        self._results = functools.lru_cache(_RESULT_SHAPES_KEPT)(
            functools.partial(_results, image, graph)
        )

    def at(self, point: Point) -> NativeProgram:
        sized = self._sized(self._variables.values(point))
        return NativeProgram(self, point, sized, self._results(sized.shapes))

    @functools.cached_property
    def uncached(self) -> NativeCode:
        """The same graph without a run-once part, for weights that change at every call."""
        *given, has_free_axes = self._given
        return NativeCode(*given, has_free_axes=has_free_axes)  # type: ignore[arg-type]

    def plan(self) -> Plan:
        """Made anew each time, since it is large and running needs none of it."""
        from singe.compiler import pipeline

        with gc_paused():
            return pipeline.plan(self.graph, self.target, self._evaluator, weights=self._weights)


def _sized(linked: program_image.Linked, graph: Graph, names: list[str], values: Shape) -> _Sized:
    (image, libraries), point = linked, dict(zip(names, values, strict=True))
    image = image.at(point) if point else image
    if image.arena > sys.maxsize // 2:  # its offsets wouldn't fit the table
        raise MemoryError(f"The compiled function needs {image.arena} bytes of temporary memory.")
    shapes = tuple(
        [y.shape if is_static(*y.shape) else at_point(point, y.shape) for y in graph.outputs]
    )
    return _Sized(point, program_image.Table(image, libraries), image.arena, shapes)


def _results(image: program_image.ProgramImage, graph: Graph, shapes: tuple[Shape, ...]) -> Results:
    aliases = {
        n: output
        for n, output in image.output_aliases
        if graph.arguments[n].shape == graph.outputs[output].shape
    }
    outputs = [(shape, y.dtype) for shape, y in zip(shapes, graph.outputs, strict=True)]
    return Results(outputs, aliases)


class NativeProgram:
    def __init__(self, code: NativeCode, given: Point, sized: _Sized, results: Results) -> None:
        self._code, self._given_point, self._results = code, given, results
        self._point, self._table, self._arena, _ = sized

    def __call__(self, inputs: list[Array], donated: Sequence[int]) -> list[Array]:
        pool, table, code = thread_pool.current, self._table, self._code
        cached = code.cached.of(inputs) if code.cached else _NOTHING
        if cached is None:
            return self._uncached(inputs, donated)
        lane, arrays, rows, outputs = pool.lane(), inputs, table.rows, _NOTHING
        row = lane.row
        try:
            row[0] = 0
            outputs, workspace = self._results.take(inputs, donated), lane.borrow(table.workspace)
            while row[0] < rows:
                if pool.run(table, workspace, lane.cursor, arrays, cached, outputs):
                    arrays = code.dense.of(inputs)
                elif row[0] in table.host_rows:
                    table.host_rows[row[0]].run(code.functions, table.slots(workspace))
                    row[0] += 1
            if row[0] > rows:
                raise self._error(row[0] - rows - 1, [*arrays, *cached, *outputs, workspace])
        finally:  # Ctrl-C is raised right after a native call, which it cannot stop
            if row[0] == rows:
                inputs += outputs
            pool.idle_lanes.append(lane)
        return outputs

    @functools.cached_property
    def _uncached(self) -> NativeProgram:
        return self._code.uncached.at(self._given_point)

    def plan(self) -> Plan:
        """With the present value of each free size."""
        plan = self._code.plan()
        return plan.at(self._point, self._arena) if self._point else plan

    def explain(self) -> str:
        from singe.compiler.explain import explain

        return explain(self.plan(), self._code.target)

    def profile(self, inputs: list[Array], donated: Sequence[int]) -> str:
        """The driver times each row of whole runs, so the caches are as usual."""
        from singe.compiler.cpu.table import Rows
        from singe.compiler.profile import Timing, report

        self(list(inputs), ())  # raises if a check fails
        cached = self._code.cached.of(inputs) if self._code.cached else _NOTHING
        if cached is None:
            return self._uncached.profile(inputs, donated)
        calls = [row.call for row in Rows(self.plan(), self._code.target).rows]
        is_kernel = np.array([call is not None for call in calls], bool)
        pool, table, aliases = thread_pool.current, self._table, self._results.output_aliases
        lane, arrays = pool.lane(), self._code.dense.of(inputs)
        workspace, outputs = lane.borrow(table.workspace), self._results.take(inputs, ())
        originals = {donor: arrays[donor] for donor in aliases.keys() & donated}
        for donor in originals:
            arrays[donor] = outputs[aliases[donor]]

        in_python: list[float] = []

        def seconds_of_a_run(tallies: Array | None = None) -> float:
            """Without its host calls, whose times are left in `in_python`."""
            in_python.clear()
            for donor, values in originals.items():
                np.copyto(arrays[donor], values)
            lane.row[0], start = 0, perf_counter()
            while lane.row[0] < table.rows:
                pool.run(table, workspace, lane.cursor, arrays, cached, outputs, tallies)
                if host_row := table.host_rows.get(lane.row[0]):
                    paused = perf_counter()
                    host_row.run(self._code.functions, table.slots(workspace))
                    lane.row[0] += 1
                    in_python.append(perf_counter() - paused)
                    start += in_python[-1]
            return perf_counter() - start

        rounds, deadline = list[Array](), perf_counter() + _PROFILE_SECONDS
        while len(rounds) < _PROFILE_ROUNDS or perf_counter() < deadline:
            tallies = np.zeros((table.rows, 2), np.int64)
            plain, timed = seconds_of_a_run(), seconds_of_a_run(tallies)
            ticks, counts = tallies.T * is_kernel  # a jump overlaps the kernels, and so does a fork
            # Reading the clock takes as long as a tiny kernel does.
            overhead = max(timed - plain, 0) / max(counts.sum(), 1)
            seconds = ticks * (timed / max(ticks.sum(), 1)) - counts * overhead
            seconds = np.maximum(seconds, 1e-9) * is_kernel
            rounds.append(seconds * (plain / max(seconds.sum(), 1e-9)))
        pool.idle_lanes.append(lane)
        rows = zip(calls, np.median(rounds, 0).tolist(), counts.tolist(), strict=True)
        timings = [Timing(call, time, count) for call, time, count in rows if call and count]
        return report(timings, pool.threads, in_python)

    def _error(self, row: int, slots: list[Array]) -> Exception:
        _, witness, error = self._code.graph.checks[self._code.guards.index(row)]
        slot, offset = self._table.place(row, 1)
        memory = np.ascontiguousarray(slots[slot]).reshape(-1).view(np.uint8)
        return error(int(np.frombuffer(memory.data, witness.dtype.numpy, 1, offset)[0]))
