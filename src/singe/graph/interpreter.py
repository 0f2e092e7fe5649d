"""Running a traced graph one primitive at a time."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from singe.core.backend import Storage
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape
from singe.graph.node import Check, Graph, Node
from singe.graph.rewrite import inline_calls

INDEXED = frozenset({Op.GATHER, Op.SCATTER, Op.SCATTER_ADD})


class Primitives(Protocol):
    """The part of a backend that the interpreter uses."""

    device: str

    def run(
        self, op: Op, inputs: Sequence[Storage], shape: Shape, dtype: DType, attrs: Any
    ) -> Storage: ...

    def check(
        self, failed: Storage, witness: Storage, error: Callable[[int], Exception]
    ) -> None: ...


class _Step(NamedTuple):
    action: Node | Check
    last_uses: tuple[Node, ...]


class Interpreter:
    """An executable that runs each node through a backend. It never overwrites an input."""

    def __init__(self, graph: Graph, backend: Primitives) -> None:
        graph = inline_calls(graph)
        self._backend = backend
        self._inputs = graph.arguments
        self._outputs = graph.outputs
        self._steps = _with_last_uses(_schedule(graph), {*graph.arguments, *graph.outputs})

    def __call__(self, inputs: list[Storage], donated: Sequence[int]) -> list[Storage]:
        backend, values = self._backend, dict(zip(self._inputs, inputs, strict=True))
        for action, last_uses in self._steps:
            if isinstance(action, Check):
                backend.check(values[action.failed], values[action.witness], action.error)
            else:
                values[action] = backend.run(
                    Op(action.op),
                    [values[operand] for operand in action.inputs],
                    action.shape,
                    action.dtype,
                    action.attrs,
                )
            for node in last_uses:
                del values[node]
        return [values[node] for node in self._outputs]

    def profile(self, inputs: list[Storage], donated: Sequence[int]) -> str:
        return "PyTorch runs this device's kernels: time them with torch.profiler."

    def explain(self) -> str:
        lines: list[str] = []
        live = peak = ops = 0
        for number, (action, last_uses) in enumerate(self._steps):
            if isinstance(action, Check):
                lines.append(f"{number:4} check")
            else:
                lines.append(f"{number:4} {action.op}: {action.dtype}{list(action.shape)}")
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


def _schedule(graph: Graph) -> list[Node | Check]:
    """The nodes that are needed, in the order of tracing, with the checks among them.

    A check makes the host wait for the device, so it is put off until an index is about to be used.
    The check of an index was traced before its use, and so is ready by then.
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
