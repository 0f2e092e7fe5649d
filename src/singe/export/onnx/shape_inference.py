"""From traces at several sizes to one graph with formulas, and checking it against a trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.ops import Op
from singe.export.onnx.ops import Fused, Ramp, ShapedBuilder, changes_nothing
from singe.export.onnx.recording import Recording
from singe.export.onnx.simplifying import SIMPLIFICATIONS
from singe.export.onnx.size_fitting import Grid, spelled
from singe.graph.node import Constant, Graph, Node, Source
from singe.graph.rewrite import transform
from singe.graph.sizes import Point, Size, Sizes, is_static, value_at

_VALUES_CHANGE: dict[str, str] = {
    Op.FULL: "a Python number changes by no simple formula",
    Source.CONSTANT: "the values of an array change",
}


class Mismatch(Exception):
    """Traces differ in a way that no formula explains."""

    def __init__(self, node: Node, what: str) -> None:
        super().__init__(f"at {node.origin}, {what}")
        self.node = node
        self.what = what


def generalized(grid: Grid, recordings: Sequence[Recording]) -> Recording:
    """The graph that is each of the recordings at its point of the grid."""
    fitted: dict[Node, Node] = {}
    for row in _rows(recordings):
        first = row[0]
        op, shape, attrs = first.op, _sizes(grid, first, [x.shape for x in row]), first.attrs
        if op in (Op.SLICE, Op.PLACE):
            attrs = tuple(_sizes(grid, first, [x.attrs[part] for x in row]) for part in range(2))
        elif op is Source.CONSTANT and not is_static(*shape):
            op, attrs = Fused.RAMP, _ramp(attrs.values, shape)
        elif op is Op.FULL and len({repr(x.attrs) for x in row}) > 1:
            fit = grid.real if first.dtype.is_float else grid.integer
            if (attrs := fit(tuple(x.attrs for x in row))) is None:
                raise Mismatch(first, _VALUES_CHANGE[op])
        operands = [fitted[x] for x in first.inputs]
        fitted[first] = Node(op, tuple(operands), shape, first.dtype, attrs, first.origin)
    outputs = tuple(fitted[x] for x in recordings[0].graph.outputs)
    general = Recording(recordings[0].names, Graph((), outputs))
    for point, recording in zip(grid.points, recordings, strict=True):
        verify(general, point, recording)
    return general


def verify(general: Recording, point: Point, recording: Recording) -> None:
    """Require that the general graph is, at this point, the one recorded there."""
    graphs = [_at(point, general), _at(point, recording)]
    try:
        _compare(graphs)
    except Mismatch as mismatch:
        # At a size of 1 the same computation may be spelled with other reshapes or empty pieces.
        if all(value_at(point, n) >= 0 for x in general.graph.nodes() for n in x.shape):
            with contextlib.suppress(Mismatch):
                _compare(
                    [Recording(n, ShapedBuilder(SIMPLIFICATIONS).rewrite(g)) for n, g in graphs]
                )
                return
        raise Mismatch(mismatch.node, f"{mismatch.what} (seen with {spelled(point)})") from None


def _compare(graphs: Sequence[Recording]) -> None:
    for predicted, found in _rows(graphs):
        if predicted.shape != found.shape:
            raise Mismatch(found, _size_of(found))
        if not _same_settings(predicted, found):
            raise Mismatch(found, _VALUES_CHANGE.get(found.op, _size_of(found)))


def _size_of(node: Node) -> str:
    return f"the sizes or settings of {node.op} change by no simple formula"


def _rows(recordings: Sequence[Recording]) -> Iterator[tuple[Node, ...]]:
    """The nodes that correspond in graphs of one structure."""
    orders = [_postorder(recording.graph) for recording in recordings]
    places = [{node: place for place, node in enumerate(order)} for order in orders]
    for row in zip(*orders, strict=False):
        forms = {
            (node.op, node.dtype, len(node.shape), *map(place.get, node.inputs))
            for node, place in zip(row, places, strict=True)
        }
        if len(forms) > 1:
            culprit = next((node for node in row if node.op is not Source.INPUT), row[0])
            raise Mismatch(culprit, "the ops change, as they do with a Python loop or branch")
        yield row
    ends = [
        (recording.names, [place[y] for y in recording.graph.outputs])
        for recording, place in zip(recordings, places, strict=True)
    ]
    if any(end != ends[0] for end in ends):
        last = max(orders, key=len)[-1]
        raise Mismatch(last, "the ops or outputs change, as they do with a Python loop or branch")


def _postorder(graph: Graph) -> list[Node]:
    """The nodes, operands first, in an order that follows from the graph's structure alone."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(graph.outputs)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            pending.append((node, True))
            pending += [(x, False) for x in reversed(node.inputs)]
    return list(done)


def _sizes(grid: Grid, node: Node, samples: Sequence[Any]) -> Sizes:
    sizes: list[Size] = []
    for values in zip(*samples, strict=True):
        if (size := grid.integer(values)) is None:
            raise Mismatch(node, _size_of(node))
        sizes.append(size)
    return tuple(sizes)


def _ramp(array: Array, shape: Sizes) -> Ramp:
    """A guess from the first entries, which covers what np.arange, np.zeros and np.tile make."""
    corner = [slice(None) if is_static(size) else slice(1) for size in shape]
    first, steps = array[tuple(corner)], []
    for axis, size in enumerate(shape):
        second = array[(*corner[:axis], slice(1, 2), *corner[axis + 1 :])]
        if not is_static(size) and array.dtype != bool and second.tobytes() != first.tobytes():
            with np.errstate(all="ignore"):
                steps.append((axis, Constant(second - first)))
    return Ramp(Constant(first), tuple(steps))


def _at(point: Point, recording: Recording) -> Recording:
    """The graph at concrete sizes, without the ops that the tensor layer skips at those sizes."""

    def specialize(node: Node, inputs: list[Node]) -> Node:
        op, attrs = node.op, node.attrs
        shape = tuple([value_at(point, size) for size in node.shape])
        if op in (Op.SLICE, Op.PLACE):
            counts: Any = shape if op is Op.SLICE else inputs[0].shape
            starts, steps = ([value_at(point, n) for n in part] for part in attrs)
            attrs = (
                tuple(start if count else 0 for start, count in zip(starts, counts, strict=True)),
                tuple(step if count > 1 else 1 for step, count in zip(steps, counts, strict=True)),
            )
        elif op is Op.FULL:
            attrs = value_at(point, attrs)
        elif op is Fused.RAMP and min(shape) >= 0:
            array = _ramp_values(attrs, shape)
            op, attrs = (
                (Op.FULL, array.item()) if array.size == 1 else (Source.CONSTANT, Constant(array))
            )
        new = Node(op, tuple(inputs), shape, node.dtype, attrs, node.origin)
        return inputs[0] if changes_nothing(new) else new

    return Recording(recording.names, transform(recording.graph, specialize))


def _ramp_values(ramp: Ramp, shape: tuple[int, ...]) -> Array:
    values = ramp.first.values
    for axis, step in ramp.steps:
        counts = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
        with np.errstate(all="ignore"):
            values = values + counts.astype(values.dtype) * step.values
    return np.broadcast_to(values, shape)


def _same_settings(predicted: Node, found: Node) -> bool:
    a, b = predicted.attrs, found.attrs
    if found.op is Source.CONSTANT:
        if a.values is b.values or a.values.tobytes() == b.values.tobytes():
            return bool(a.name == b.name)
        # A ramp of floats may round otherwise than the user's own formula did.
        is_wide = found.dtype.is_float and not found.dtype.is_half and not (a.name or b.name)
        return is_wide and np.allclose(a.values, b.values, 4 * np.finfo(a.values.dtype).eps, 0)
    if found.op is Op.FULL and found.dtype.is_float:
        return repr(a) == repr(b) or (
            not isinstance(a, complex) and math.isclose(a, b, rel_tol=1e-12)
        )
    return bool(a == b)
