"""Running a traced graph one primitive at a time."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from singe.core import dtypes
from singe.core.backend import Array, Storage
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape, StridedSlice
from singe.graph.building import elementwise, full
from singe.graph.control_flow import all_nodes, bodies_of, has_value, is_control, map_bodies
from singe.graph.host_calls import run_on_host
from singe.graph.node import Check, Graph, Loop, Nested, Node, Source
from singe.graph.rewrite import inline_calls, transform
from singe.graph.simplify import merged, simplified

INDEXED = frozenset({Op.GATHER, Op.SCATTER, Op.SCATTER_ADD})


class Primitives(Protocol):
    """The part of a backend that the interpreter uses."""

    device: str

    def run(
        self, op: Op, inputs: Sequence[Storage], shape: Shape, dtype: DType, attrs: Any
    ) -> Storage: ...

    def from_numpy(self, array: Array) -> Storage: ...

    def to_numpy(self, storage: Storage) -> Array: ...

    def check(
        self, failed: Storage, witness: Storage, error: Callable[[int], Exception]
    ) -> None: ...


class _Step(NamedTuple):
    action: Node | Check
    last_uses: tuple[Node, ...]


def prepared(graph: Graph, *, is_part: bool = False) -> Graph:
    """The graph as the interpreter runs it. A part of another lacks the checks of its indices."""
    graph = simplified(merged(inline_calls(graph)))
    return _with_clamped_indices(graph) if graph.checks or is_part else graph


def reads_values(graph: Graph) -> bool:
    """Whether the host must wait for the device, to choose the next op or to compute it."""
    return any(
        x.op in (Nested.BRANCH, Nested.HOST)
        or (x.op is Nested.LOOP and (x.attrs.stops or x.attrs.is_counted))
        for x in all_nodes(graph)
    )


class Interpreter:
    """An executable that runs each node through a backend. It never overwrites an input."""

    def __init__(self, graph: Graph, backend: Primitives) -> None:
        """The graph has been `prepared`."""
        self._backend = backend
        self._inputs = graph.arguments
        self._outputs = graph.outputs
        self._steps = _with_last_uses(_schedule(graph), {*graph.arguments, *graph.outputs})
        self._bodies = {
            node: [Interpreter(body, backend) for body in bodies_of(node)]
            for node, _ in self._steps
            if isinstance(node, Node) and is_control(node)
        }

    def __call__(self, inputs: list[Storage], donated: Sequence[int] = ()) -> list[Storage]:
        backend, values = self._backend, dict(zip(self._inputs, inputs, strict=True))
        for action, last_uses in self._steps:
            if isinstance(action, Check):
                backend.check(values[action.failed], values[action.witness], action.error)
            else:
                values[action] = self._value(action, [values[x] for x in action.inputs])
            for node in last_uses:
                del values[node]
        return [values[node] for node in self._outputs]

    def _value(self, node: Node, operands: list[Storage]) -> Storage:
        match node.op:
            case Op.BARRIER:
                return operands[0]
            case Nested.RESULT:
                return operands[0][node.attrs]
            case Nested.HOST:
                arrays = run_on_host(node.attrs, list(map(self._backend.to_numpy, operands)))
                return list(map(self._backend.from_numpy, arrays))
            case Nested.BRANCH:
                return self._bodies[node][not self._backend.to_numpy(operands[0])](operands[1:])
            case Nested.LOOP:
                return self._loop(node.attrs, self._bodies[node][0], operands)
        return self._backend.run(Op(node.op), operands, node.shape, node.dtype, node.attrs)

    def _loop(self, loop: Loop, body: Interpreter, operands: list[Storage]) -> list[Storage]:
        backend, first, end = self._backend, loop.carries, loop.carries + loop.scanned
        count: Any = int(backend.to_numpy(operands.pop())) if loop.is_counted else loop.length
        times = itertools.count() if count is None else range(count)[:: -1 if loop.reverse else 1]
        carries, rows = operands[:first], []
        for time in times:
            if loop.stops and not backend.to_numpy(carries[0]):
                break
            sequences = zip(operands[first:end], loop.body.inputs[first:end], strict=True)
            results = body([*carries, *(self._row(*x, time) for x in sequences), *operands[end:]])
            carries = results[:first]
            rows += [results[first:]] if results[first:] else []
        rows = rows[::-1] if loop.reverse else rows
        return carries + [
            self._stack([row[n] for row in rows], like, loop.length)
            for n, like in enumerate(loop.body.outputs[first:])
        ]

    def _row(self, sequence: Storage, like: Node, time: int) -> Storage:
        run, rank = self._backend.run, len(like.shape)
        region = StridedSlice((time, *[0] * rank), (1,) * (rank + 1))
        slab = run(Op.SLICE, [sequence], (1, *like.shape), like.dtype, region)
        return run(Op.RESHAPE, [slab], like.shape, like.dtype, None)

    def _stack(self, rows: list[Storage], like: Node, length: Any) -> Storage:
        run, shape, dtype = self._backend.run, like.shape, like.dtype
        slabs = [run(Op.RESHAPE, [row], (1, *shape), dtype, None) for row in rows]
        slabs.append(run(Op.FULL, [], (length - len(rows), *shape), dtype, 0))
        return run(Op.CONCAT, slabs, (length, *shape), dtype, 0)

    def profile(self, inputs: list[Storage], donated: Sequence[int]) -> str:
        return "PyTorch runs this device's kernels: time them with torch.profiler."

    def explain(self) -> str:
        lines: list[str] = []
        live = peak = ops = 0
        for number, (action, last_uses) in enumerate(self._steps):
            if isinstance(action, Check):
                lines.append(f"{number:4} check")
            else:
                kind = f"{action.dtype}{list(action.shape)}" if has_value(action) else action.attrs
                lines.append(f"{number:4} {action.op}: {kind}")
                ops += 1
                live += total_bytes([action])
            peak = max(peak, live)
            live -= total_bytes(last_uses)
        header = [
            f"{ops} ops, run one at a time on {self._backend.device!r}",
            f"memory: inputs {amount(total_bytes(self._inputs))}, "
            f"results {amount(total_bytes(self._outputs))}, "
            f"about {amount(peak)} at once besides the inputs, counting views as copies",
        ]
        return "\n".join(header + lines)


def _with_clamped_indices(graph: Graph) -> Graph:
    """A bad index is used before its check raises in a loop, under `vmap` and in a CUDA graph.

    On a GPU it would trip an assert, which no later call survives.
    """

    def change(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Source):
            return node
        if node.op in INDEXED:
            last = operands[0].shape[node.attrs] - 1
            for op, limit in ((Op.MAXIMUM, 0), (Op.MINIMUM, last)):
                operands[1] = elementwise(op, operands[1], full(limit, dtypes.int64))
        attrs = map_bodies(node, _with_clamped_indices)
        return Node(node.op, tuple(operands), node.shape, node.dtype, attrs, node.origin)

    return transform(graph, change)


def _schedule(graph: Graph) -> list[Node | Check]:
    """The nodes that are needed, in the order of tracing, with the checks among them.

    A check makes the host wait for the device, so it is put off until an index is about to be used.
    The check of an index was traced before its use, and so is mostly ready by then.
    """
    actions: list[Node | Check] = []
    waiting = collections.deque(sorted(graph.checks, key=_ready_after))
    given = set(graph.arguments)
    for node in graph.nodes():
        while node.op in INDEXED and waiting and _ready_after(waiting[0]) < node.serial:
            actions.append(waiting.popleft())
        if node not in given:
            actions.append(node)
    return [*actions, *waiting]


def _ready_after(check: Check) -> int:
    return max(check.failed.serial, check.witness.serial)


def _with_last_uses(actions: list[Node | Check], kept: set[Node]) -> list[_Step]:
    steps, needed_later = [], set(kept)
    for action in reversed(actions):
        operands = (action.failed, action.witness) if isinstance(action, Check) else action.inputs
        steps.append(_Step(action, tuple(set(operands) - needed_later)))
        needed_later.update(operands)
    return steps[::-1]


def total_bytes(nodes: Iterable[Node]) -> int:
    return sum(node.size * node.dtype.itemsize for node in nodes)


def amount(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
