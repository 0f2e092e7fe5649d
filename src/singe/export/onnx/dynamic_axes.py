"""Finding the graph that serves every size of the free axes, or the reason that there is none.

A trace has plain sizes. So the model is traced on a grid of sizes, whatever differs is fitted with
a formula, and the result must then predict the traces at sizes from 1 to about a million.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from singe.core.callsite import is_internal, user_line
from singe.core.errors import TraceError
from singe.export.errors import ExportError
from singe.export.onnx.ops import Fused
from singe.export.onnx.recording import Recorder, Recording
from singe.export.onnx.shape_inference import Mismatch, generalized, verify
from singe.export.onnx.signature import BATCH, AxisNames, ExampleCall
from singe.export.onnx.size_fitting import Grid, spelled
from singe.graph.sizes import Point, value_at
from singe.transforms.jit.guards.watcher import Watcher

MOST_FREE_AXES = 4
# Three sizes for each axis fix a quadratic. Primes seldom equal one of the model's own sizes.
_PRIMES = [n for n in range(11, 110) if all(n % factor for factor in (2, 3, 5, 7))]
_SMALL = (1, 2, 3)
_LARGE = (64, 1024, 2**20)


class _Rejected(Exception):
    """The model itself raises at some sizes."""


def general_graph(call: ExampleCall, stated: AxisNames) -> tuple[AxisNames, Recording]:
    try:
        return _general_graph(Recorder(call, fuses=True), stated)
    except ExportError:  # a fused op's settings, such as eps, cannot change with the sizes
        return _general_graph(Recorder(call, fuses=False), stated)


def _general_graph(recorder: Recorder, stated: AxisNames) -> tuple[AxisNames, Recording]:
    call = recorder.call
    shapes = {name: x.shape for name, x in call.inputs.items()}
    watcher = Watcher()
    example = watcher.call(recorder.record, (shapes,), {})
    watcher.refuse_draws()
    failures: list[Exception] = []
    for layout in call.guesses(stated):
        attempt = _Attempt(recorder, layout, example)
        with contextlib.suppress(Mismatch, _Rejected):
            if (apart := attempt.untied(stated)) != layout:
                return apart, _Attempt(recorder, apart, example).graph()
        try:
            return layout, attempt.graph()
        except _Rejected as failure:
            failures.append(failure)
        except Mismatch as failure:
            failures.insert(0, failure)
            break
    axes = " and ".join(call.example_sizes(next(call.guesses(stated))))
    if not axes:
        raise ExportError(f"export.onnx: the model differs from call to call: {failures[0]}.")
    hint = ""
    if stated and (unstated := [name for name in call.inputs if name not in stated]):
        hint = f" If {' or '.join(unstated)} shares a free axis, list it in free_axes too."
    raise ExportError(
        f"export.onnx: no one graph serves every {axes}: {failures[0]}.{hint} To export for the "
        f"example's sizes alone, pass free_axes={dict.fromkeys(call.inputs, ())}."
    ) from failures[0].__cause__


class _Attempt:
    """One choice of free axes."""

    def __init__(self, recorder: Recorder, layout: AxisNames, example: Recording) -> None:
        self._recorder = recorder
        self._layout = layout
        self._example = example
        self._sizes = recorder.call.example_sizes(layout)
        self._shapes = recorder.call.shapes(layout)
        if len(self._sizes) > MOST_FREE_AXES:
            raise ExportError(
                f"export.onnx: at most {MOST_FREE_AXES} axes can be free, got "
                f"{', '.join(self._sizes)}."
            )

    def untied(self, stated: AxisNames) -> AxisNames:
        """The axis names, with a separate one for each input that is not tied to the batch."""
        layout = self._layout
        batched = [name for name, axes in layout.items() if BATCH in axes]
        for name in batched[1:]:
            own = "".join(c if c.isalnum() else "_" for c in f"{name}_{BATCH}")
            trial = layout | {name: tuple(axis and own for axis in layout[name])}
            if (
                name not in stated
                and len(self._recorder.call.example_sizes(trial)) < MOST_FREE_AXES
            ):
                attempt = _Attempt(self._recorder, trial, self._example)
                with contextlib.suppress(_Rejected):
                    attempt._record(attempt._sizes | {BATCH: _PRIMES[0], own: _PRIMES[1]})
                    layout = trial
        return layout

    def graph(self) -> Recording:
        failures: list[Exception] = []
        for grid in self._grids():
            try:
                general = generalized(grid, [self._record(point) for point in grid.points])
            except (Mismatch, _Rejected) as failure:  # perhaps a coincidence, or a model's limit
                failures.append(failure)
                continue
            self._probe(general, grid.points[0])
            return general
        raise next((f for f in failures if isinstance(f, Mismatch)), failures[0])

    def _grids(self) -> Iterator[Grid]:
        for start in (0, len(_PRIMES) // 2):
            yield Grid({axis: _PRIMES[start + 3 * n :][:3] for n, axis in enumerate(self._sizes)})
        for below in (2, 0):
            firsts = {axis: max(size - below, 2) for axis, size in self._sizes.items()}
            yield Grid({axis: range(first, first + 3) for axis, first in firsts.items()})

    def _probe(self, general: Recording, base: Point) -> None:
        def holds_at(point: Point) -> bool:
            """False where the model raises, since it then has no result to be faithful to."""
            try:
                verify(general, point, self._record(point))
            except _Rejected:
                return False
            return True

        verify(general, self._sizes, self._example)
        if len(base) > 1:
            holds_at(dict.fromkeys(base, 1))
        # Traced tensors take no memory, but arrays that the model makes with NumPy do.
        makes_arrays = any(node.op is Fused.RAMP for node in general.graph.nodes())
        for axis, reached in base.items():
            for size in _SMALL:
                holds_at({**base, axis: size})
            for wanted in _LARGE[:-1] if makes_arrays else _LARGE:
                size = wanted
                while size > reached and not holds_at({**base, axis: size}):
                    size //= 2
                if size < wanted:
                    break
                reached = size

    def _record(self, point: Point) -> Recording:
        shapes = {
            name: tuple(value_at(point, size) for size in shape)
            for name, shape in self._shapes.items()
        }
        try:
            return self._recorder.record(shapes)
        except (ExportError, TraceError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
            raise _Rejected(f"with {spelled(point)}, {_line_of(error)} raises {cause}") from error


def _line_of(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [f"{f.f_code.co_filename}:{line}" for f, line in frames if not is_internal(f)]
    return lines[-1] if lines else user_line()
