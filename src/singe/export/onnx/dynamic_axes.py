"""Finding the graph that serves every size of the free axes, or the reason that there is none.

A trace is right wherever its guards hold, and most leave none but the model's own limits. The other
side of any other guard is traced too. There the model must give the same graph, or raise, and then
the graph fails at those sizes too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from singe.core.callsite import is_internal, user_line
from singe.core.errors import TraceError
from singe.export.errors import ExportError
from singe.export.onnx import regions
from singe.export.onnx.comparing import agree
from singe.export.onnx.conversions import Namespace, standing_in
from singe.export.onnx.ops import Fused
from singe.export.onnx.recording import Recorder, Recording
from singe.export.onnx.regions import Region
from singe.export.onnx.signature import BATCH, AxisNames, CallWithAxes
from singe.graph.free_sizes import SizeGuard
from singe.graph.node import Node
from singe.graph.rewrite import resized
from singe.graph.sizes import (
    Point,
    collected,
    is_static,
    substituted,
    value_at,
    variable,
    variables_of,
)

_MOST_REGIONS = 64


class _Rejected(Exception):
    """The model itself raises at some sizes."""


class _Varies(Exception):
    """What the model computes depends on a size in a way that no graph follows."""


def general_graph(call: CallWithAxes, stated: AxisNames) -> tuple[AxisNames, Recording]:
    search, failures = _Search(Recorder(call)), list[Exception]()
    for layout in call.guesses(stated):
        apart = call.apart(layout, stated)
        for trial in (apart, layout) if apart != layout else (layout,):
            try:
                return search.graph(trial, layout)
            except _Rejected as failure:
                failures.append(failure)
                break
            except _Varies as failure:
                failures.insert(0, failure)
        if isinstance(failures[0], _Varies):
            break
    axes = " and ".join(call.example_sizes(next(call.guesses(stated))))
    hint = ""
    if stated and (unstated := [name for name in call.inputs if name not in stated]):
        hint = f" If {' or '.join(unstated)} shares a free axis, list it in free_axes too."
    raise ExportError(
        f"export.onnx: no one graph serves every {axes}: {failures[0]}.{hint} To export for the "
        f"example's sizes alone, pass free_axes={dict.fromkeys(call.inputs, ())}."
    ) from failures[0].__cause__


class _Traced(NamedTuple):
    layout: AxisNames
    recording: Recording
    guards: list[SizeGuard]
    """Those that the trace added to what it was given."""
    point: Point
    converting: list[Namespace]


class _Search:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._call = recorder.call
        self._has_run_example = False
        self._namespaces: dict[int, Namespace] = {}
        """By `id`, the globals that get stand-ins."""

    def graph(self, layout: AxisNames, tied: AxisNames) -> tuple[AxisNames, Recording]:
        """Axes that have one name in `tied` get one in the result, if the model pairs them."""
        failures: list[Exception] = []
        for sizes in _starts(self._call.example_sizes(tied)):
            point = {
                axis: sizes[shared]
                for name, axes in layout.items()
                for axis, shared in zip(axes, tied[name], strict=True)
                if axis and shared
            }
            try:
                main = _with_ties(self._freest(layout, point), tied)
                return main.layout, self._checked(main)
            except (_Rejected, _Varies) as failure:  # perhaps a coincidence, or a model's limit
                self._run_example()
                failures.append(failure)
        raise next((x for x in failures if isinstance(x, _Varies)), failures[0])

    def _freest(self, layout: AxisNames, point: Point) -> _Traced:
        """A trace at this point, with stand-ins for the builtins that would pin its sizes."""
        traced = self._trace(layout, (), point)
        while new := [x for x in traced.converting if id(x) not in self._namespaces]:
            earlier, self._namespaces = self._namespaces, self._namespaces | {id(x): x for x in new}
            with contextlib.suppress(_Rejected):
                freer = self._trace(layout, (), point)
                with regions.assuming(traced.guards, point) as known:
                    if agree(freer.recording, traced.recording, known.resolved, point):
                        traced = freer
                        continue
            self._namespaces = earlier
            break
        return traced

    def _checked(self, main: _Traced) -> Recording:
        """The graph, which fails wherever it is neither known to be right nor beyond a limit."""
        excluded = self._excluded(main)
        example = self._call.example_sizes(main.layout)
        if not regions.holds(main.guards, example):
            self._run_example()
            if (own := next((x for x in excluded if regions.holds(x, example)), None)) is not None:
                raise _varies(own[-1])
        if not excluded:
            return main.recording
        (names, graph), failed = main.recording, regions.membership(excluded)
        outputs = (
            Node(Fused.CHECKED, (y, failed), y.shape, y.dtype, "unsupported_size")
            for y in graph.outputs
        )
        return Recording(names, dataclasses.replace(graph, outputs=tuple(outputs)))

    def _excluded(self, main: _Traced) -> list[Region]:
        """The regions in which the model raises, or in which no sizes were found to trace it at."""
        excluded = []
        sides = list(regions.other_sides((), main.guards))
        pins = [side for side in sides if _is_off_one_value(side[-1])]
        if pins and (point := regions.point_in(pins[0], main.point)):
            self._trace(main.layout, pins[0], point)
        if pins:
            raise _varies(pins[0][-1])
        pending = [(side, main.point, side[-1]) for side in sides]
        for count, (region, near, cause) in enumerate(pending):
            if count == _MOST_REGIONS:
                raise _varies(cause)
            if (point := regions.point_in(region, near)) is None:
                excluded.append(region)
                continue
            try:
                other = self._trace(main.layout, region, point)
            except _Rejected:
                excluded.append(region)
                continue
            if (guards := _where_same(main.recording, other, region)) is None:
                raise _varies(cause)
            pending += [(side, point, cause) for side in regions.other_sides(region, guards)]
        return excluded

    def _trace(self, layout: AxisNames, region: Region, point: Point) -> _Traced:
        try:
            with regions.assuming(region, point) as known, standing_in(self._namespaces.values()):
                given = len(known.guards)
                recording = self._recorder.record(self._call.shapes(layout), known)
            return _Traced(layout, recording, known.guards[given:], point, known.converting)
        except (ExportError, TraceError):
            raise
        except Exception as error:
            if not point:
                raise
            sizes = ", ".join(f"{axis}={size}" for axis, size in point.items())
            cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
            raise _Rejected(f"with {sizes}, {_line_of(error)} raises {cause}") from error

    def _run_example(self) -> None:
        """If the example itself doesn't fit the model, the model's own error says so best."""
        if not self._has_run_example:
            self._has_run_example = True
            shapes = {name: x.shape for name, x in self._call.inputs.items()}
            with regions.assuming((), {}) as known:
                self._recorder.record(shapes, known)


def _starts(example: Point) -> Iterator[Point]:
    """Sizes to trace at: like the example's but never 1, then unlike any other, then its own."""
    near = {axis: max(size, 2) for axis, size in example.items()}
    yield near
    yield {axis: 61 + 6 * n for n, axis in enumerate(example)}
    if example != near and 0 not in example.values():
        yield example


def _where_same(general: Recording, special: _Traced, region: Region) -> list[SizeGuard] | None:
    """Guards under which, within the region, the general graph is the special one."""
    _, recording, guards, point, _ = special
    with regions.assuming((*region, *guards), point) as known:
        if agree(general, recording, known.resolved, point):
            return guards
        # A region of a few small sizes can be compared one size at a time.
        fixed = {name: point[name] for name in sorted(variables_of(region[-1].size))}
        if not agree(general, recording, lambda n: value_at(fixed, known.resolved(n)), point):
            return None
        given = len(known.guards)
        for name, size in fixed.items():
            known.is_nonnegative(variable(name) - size)
            known.is_nonnegative(size - variable(name))
    return guards + known.guards[given:]


def _with_ties(main: _Traced, tied: AxisNames) -> _Traced:
    """With one name for the axes that `tied` names alike, and that the trace found equal."""
    pairs = {pair for name in tied for pair in zip(main.layout[name], tied[name], strict=True)}
    batches = sorted((axis for axis in main.point if (axis, BATCH) in pairs), key=BATCH.__ne__)
    with regions.assuming(main.guards, main.point) as known:
        sizes = {axis: known.resolved(variable(axis)) for axis in batches}
    names = {axis: next(x for x in sizes if sizes[x] == size) for axis, size in sizes.items()}
    values = {axis: variable(name) for axis, name in names.items() if axis != name}
    if not values:
        return main
    guards = (x._replace(size=substituted(x.size, values.get)) for x in main.guards)
    graph = resized(main.recording.graph, lambda size: substituted(size, values.get))
    return _Traced(
        {name: tuple(x and names.get(x, x) for x in axes) for name, axes in main.layout.items()},
        Recording(main.recording.names, graph),
        [guard for guard in guards if not is_static(guard.size)],
        {axis: size for axis, size in main.point.items() if axis not in values},
        main.converting,
    )


def _is_off_one_value(guard: SizeGuard) -> bool:
    """Whether it says that a size is not a certain number. Its other side fixes an axis."""
    return guard.relation is operator.ne and sum(bool(atoms) for atoms, _ in guard.size.terms) == 1


def _varies(guard: SizeGuard) -> _Varies:
    left, right = (
        collected((atoms, sign * factor) for atoms, factor in guard.size.terms if sign * factor > 0)
        for sign in (1, -1)
    )
    left, right, flipped = (right, left, True) if is_static(left) else (left, right, False)
    relation = "==" if guard.relation is not operator.ge else "<=" if flipped else ">="
    return _Varies(
        f"at {guard.line}, what the model does depends on whether {left} {relation} {right}. A "
        "free size can't decide a Python branch or loop, or become text or a plain number"
    )


def _line_of(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [f"{f.f_code.co_filename}:{line}" for f, line in frames if not is_internal(f)]
    return lines[-1] if lines else user_line()
