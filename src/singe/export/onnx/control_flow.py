"""Loops, branches and checks in ONNX."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from singe.core import dtypes
from singe.export.onnx import movement
from singe.export.onnx.builder import OnnxBuilder, Port, Subgraph, Value
from singe.export.onnx.ops import Fused
from singe.graph.node import Branch, Graph, Loop, Nested, Node
from singe.graph.sizes import Size, Sizes, is_at_most

LowerBody = Callable[[Graph, Sequence[Value]], list[Value]]
"""Writes the nodes of a body for these inputs, and returns its outputs."""

_INDEX, _CONDITION = Port((), dtypes.int64), Port((), dtypes.bool_)


def _checked(x: Value, failed: Value, cause: str) -> Value:
    """x, unless the scalar `failed` is true.

    ONNX cannot raise, but an index out of range is an error, and runtimes name the node.
    """
    graph, scope = x.graph, x.graph.scope
    first = graph.sizes([0])
    only_row, index = x.apply("Unsqueeze", first), failed.cast(dtypes.int64) + first
    graph.scope = f"{scope}/{cause}" if scope else cause
    row = only_row.apply("Gather", index, axis=0)
    graph.scope = scope
    return row.apply("Squeeze", first)


def _ports(nodes: Iterable[Node]) -> list[Port]:
    return [Port(node.shape, node.dtype) for node in nodes]


def _branch(
    graph: OnnxBuilder, branch: Branch, operands: list[Value], lower: LowerBody
) -> list[Value]:
    def side(body: Graph) -> Subgraph:
        return graph.subgraph([], lambda _: lower(body, operands[1:]), _ports(body.outputs))

    if_true, if_false = map(side, branch.bodies)
    types = [y.dtype for y in branch.bodies[0].outputs]
    return graph.results("If", operands[:1], types, then_branch=if_true, else_branch=if_false)


def _loop(graph: OnnxBuilder, loop: Loop, operands: list[Value], lower: LowerBody) -> list[Value]:
    """Scan needs a sequence, visits all of it, and in ONNX Runtime takes nothing empty."""
    if loop.length is not None and loop.scanned and not (loop.stops or loop.is_counted):
        passed = (*loop.body.inputs[: loop.carries + loop.scanned], *loop.body.outputs)
        if all(is_at_most(1, size) for x in passed for size in (loop.length, *x.shape)):
            return _as_scan(graph, loop, operands, lower)
    return _as_loop(graph, loop, operands, lower)


def _as_scan(
    graph: OnnxBuilder, loop: Loop, operands: list[Value], lower: LowerBody
) -> list[Value]:
    body, end = loop.body, loop.carries + loop.scanned
    step = graph.subgraph(
        _ports(body.inputs[:end]),
        lambda inputs: lower(body, inputs + operands[end:]),
        _ports(body.outputs),
    )
    counts = {"input": loop.scanned, "output": len(body.outputs) - loop.carries}
    directions = {f"scan_{kind}_directions": [1] * n for kind, n in counts.items() if n}
    settings = {"num_scan_inputs": loop.scanned, **(directions if loop.reverse else {})}
    types = [y.dtype for y in body.outputs]
    return graph.results("Scan", operands[:end], types, body=step, **settings)


def _as_loop(
    graph: OnnxBuilder, loop: Loop, operands: list[Value], lower: LowerBody
) -> list[Value]:
    body, first, end = loop.body, loop.carries, loop.carries + loop.scanned
    count = None if loop.length is None else graph.number(loop.length, dtypes.int64)
    count = operands[-1] if loop.is_counted else count

    def iteration(inputs: list[Value]) -> list[Value]:
        time, goes_on, *carries = inputs
        time = count - 1 - time if count and loop.reverse else time
        rows = [sequence.apply("Gather", time, axis=0) for sequence in operands[first:end]]
        outputs = lower(body, [*carries, *rows, *operands[end : len(body.inputs)]])
        return [outputs[0] if loop.stops else goes_on, *outputs]

    inputs = [_INDEX, _CONDITION, *_ports(body.inputs[:first])]
    step = graph.subgraph(inputs, iteration, [_CONDITION, *_ports(body.outputs)])
    starts = operands[0] if loop.stops else graph.number(True, dtypes.bool_)
    types = [y.dtype for y in body.outputs]
    results = graph.results("Loop", [count, starts, *operands[:first]], types, body=step)
    if loop.length is None:
        return results
    for n, row in enumerate(body.outputs[first:], first):
        results[n] = _whole_stack(loop, results[n], loop.length, row.shape)
    if loop.stops:
        return [_checked(y, results[0], "max_steps_exceeded") for y in results]
    return results


def _whole_stack(loop: Loop, rows: Value, length: Size, row: Sizes) -> Value:
    """From the rows that the iterations gave, in their order."""
    graph, is_ragged = rows.graph, loop.stops or loop.is_counted

    def shape_of(count: Value) -> Value:
        return count.apply("Concat", graph.sizes(row), axis=0) if row else count

    count = graph.raw("Shape", [rows], dtypes.int64, end=1) if is_ragged else graph.sizes([length])
    if is_ragged or not is_at_most(1, length):  # without a row, the runtime must guess their shape
        rows = rows.apply("Reshape", shape_of(count), allowzero=1)
    if loop.reverse:
        rows = movement.flipped(rows)
    if is_ragged:
        missing = shape_of(graph.sizes([length]) - count)
        rows = rows.apply("Concat", graph.number(0, rows.dtype).apply("Expand", missing), axis=0)
    return rows


WITH_BODIES: dict[str, Callable[..., list[Value]]] = {Nested.BRANCH: _branch, Nested.LOOP: _loop}
LOWERINGS: dict[str, Callable[..., Value]] = {
    Fused.CHECKED: lambda node, x, failed: _checked(x, failed, node.attrs)
}
