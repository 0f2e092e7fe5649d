"""A function traced in a nested trace, with its part of the tape.

The body's ops are ordinary tensor ops, so its gradient is traced by entering the same trace again
and applying the rules on its tape. That gives another body, which can be differentiated in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from singe.core.dtypes import DType
from singe.core.errors import TraceError
from singe.core.ids import ParamId
from singe.core.ops import Shape
from singe.graph import tracing
from singe.graph.control_flow import Binding
from singe.graph.node import Node, Source, ancestors
from singe.tensor import dispatch, tape
from singe.tensor.autodiff import engine, used_rows
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.tape import CustomNode, CutHistory, JointNode, PartialGradients, TapeNode
from singe.transforms.bodies.leaves import has_history, rebuilt

R = TypeVar("R")
Rule = Callable[[PartialGradients, bool], Mapping[TapeNode, Tensor]]
"""From the gradients of a transform's results to those of the ends of its bodies' tapes."""


class Input(NamedTuple):
    """An operand of a transform, and the body's input that gets it, or a row of it."""

    outer: Tensor
    inner: Tensor


def current_trace() -> tracing.Trace:
    assert tracing.thread.trace is not None
    return tracing.thread.trace


def results_in_trace(nodes: Iterable[Node]) -> list[Tensor]:
    return [dispatch.traced(current_trace(), node) for node in nodes]


class Body:
    def __init__(self, name: str) -> None:
        self.name = name
        self.trace = current_trace().nested(name)
        self.born = tape.next_serial()
        self.fresh: set[ParamId] = set()
        """The ids that the function made."""
        self._bound: dict[Node, Tensor] = {}
        self._ends: dict[TapeNode, TapeNode | None] = {}
        """The inputs' tape nodes. A bound input has the node of its outer tensor."""
        self._by_key: dict[ParamId, TapeNode] = {}

    def call(self, function: Callable[..., R], *args: Any, **kwargs: Any) -> R:
        with self.trace.recording(), ParamId._noting_fresh() as fresh:
            result = function(*args, **kwargs)
        self.fresh |= fresh
        return result

    # Inputs.

    def input(self, shape: Shape, dtype: DType, *, tracked: bool = False) -> Tensor:
        x = dispatch.traced(self.trace, self.trace.input(shape, dtype))
        if tracked:
            x._node = TapeNode(x)
            self._ends[x._node] = None
        return x

    def bound(self, outer: Tensor, node: Node | None = None) -> Tensor:
        """An input that is `outer` in every run of the body."""
        if node is None:
            x = self.input(outer.shape, outer.dtype, tracked=outer.tracked)
        else:
            x = dispatch.traced(self.trace, node)
        self._bound[x._data] = outer
        if x._node is not None:
            self._ends[x._node] = outer._node
        return x

    def stand_in(
        self, like: Tensor, shape: Shape, cut: str | None, behind: Container[Any] | None = None
    ) -> tuple[Tensor, Tensor]:
        """A tensor of this kind for the function, and the plain input beneath it.

        With `cut`, the values have a history, and that is the reason why the body can't see it.
        """
        values, (key, settings) = self.input(shape, like.dtype), like._metadata()
        is_leaf = key is not None and not (like._node and like._node.parents)
        if cut is None or is_leaf:
            x = like._from_metadata(values, key, settings) if is_leaf else rebuilt(like, values)
            values = values._on_tape(x._node)
        else:
            x = values = values._on_tape(CutHistory(values, cut, self.born, behind))
            if like._holds_history:
                x = rebuilt(like, values)
            elif key is not None:
                x = values._on_tape(tape.leaf(values, key, tape.identity_edges(values)))
        if values._node is not None:
            self._ends[values._node] = None
            if key is not None:
                self._by_key[key] = values._node
        return x, values

    # The graph.

    def nodes(self, tensors: Sequence[Tensor]) -> list[Node]:
        with self.trace.recording():
            return dispatch.nodes_of(self.name, tensors)

    def zeros_like(self, x: Tensor | TapeNode) -> Tensor:
        """Made in the body, since a gradient may be taken in a trace that the body can't see."""
        return self.call(creation.zeros, x.shape, dtype=x.dtype)

    def captured(self, roots: Sequence[Node], given: Iterable[Node] = ()) -> list[Binding]:
        """The other inputs that the roots read, with their nodes in the trace that is recording."""
        known, captures, parent = set(given), self.trace.captures(), self.trace.parent
        insides = [x for x in ancestors(roots) if x.op is Source.INPUT and x not in known]
        outer = [
            self._bound[x] if x in self._bound else dispatch.traced(parent, captures[x])
            for x in insides
        ]
        return list(map(Binding, dispatch.nodes_of(self.name, outer), insides))

    # The tape.

    def is_end(self, node: TapeNode) -> bool:
        if node.serial < self.born or node in self._ends:
            return True
        if node.key is None or node.key in self.fresh or node.parents:
            return False
        # A new leaf for a known parameter, as `train()` and `astype` make.
        stand_in = self._by_key.get(node.key)
        if stand_in is None or stand_in.shape != node.shape:  # an item has the id of its stack
            return True
        node.edges.append(tape.Edge(stand_in, lambda grad: grad, []))
        return False

    def history(self, outputs: Iterable[Tensor]) -> list[TapeNode]:
        return engine.reachable([y._node for y in outputs if y._node], self.is_end)

    def pullback(
        self, seeds: Iterable[tuple[Tensor, Tensor]], create_graph: bool
    ) -> dict[TapeNode, Tensor]:
        """The gradient at each end of the tape, given that of some outputs."""
        pairs = [(y._node, grad) for y, grad in seeds if y._node]
        nodes = engine.reachable([node for node, _ in pairs], self.is_end)
        trace, ends = self.trace, list(filter(self.is_end, nodes))
        before = trace.stream, trace.draws
        with trace.recording():
            found = engine.propagate(nodes, pairs, ends, create_graph, through_targets=False)
        if (trace.stream, trace.draws) != before:
            raise TraceError(
                f"{self.name}: a custom gradient draws random numbers in its pullback. Draw them "
                "in the function itself."
            )
        return {end: found[end] for end in ends if end in found}

    def parent_of(self, end: TapeNode) -> TapeNode | None:
        """Where the gradient of an end goes that is the same tensor in every run of the body."""
        return self._ends.get(end, end)


def on_tape(
    results: list[Tensor],
    sides: Iterable[tuple[Body, Sequence[Tensor]]],
    operands: Iterable[Input],
    rule: Rule,
) -> list[Tensor]:
    """Track each result for which any of the bodies has an output with a history."""
    outer = {x.inner._node: x.outer._node for x in operands}
    positions, parents, inside = set[int](), dict[TapeNode, TapeNode | None](), list[TapeNode]()
    roots: list[TapeNode] = []
    for body, outputs in sides:
        tracked = {position: y for position, y in enumerate(outputs) if has_history(y)}
        roots += (y._node for y in tracked.values() if y._node)
        positions.update(tracked)
        for node in body.history(tracked.values()):
            if body.is_end(node):
                parents[node] = outer[node] if node in outer else body.parent_of(node)
            else:
                inside.append(node)
    if not positions:
        return results

    def joint_rule(grads: PartialGradients, create_graph: bool) -> list[Tensor | None]:
        return list(map(rule(grads, create_graph).get, parents))

    kind = CustomNode if CustomNode in map(type, inside) else JointNode
    joint = kind(results[0], list(parents.values()), joint_rule)
    # Only a forward pass hands on the rows that it has used.
    dense = [*parents] if engine.thread.is_propagating else roots
    joint.dense_keys = functools.partial(used_rows.dense_keys_of_call, inside, dense, parents)
    joint.is_higher_order = any(node.is_higher_order for node in inside)
    return [joint.output(n, y) if n in positions else y for n, y in enumerate(results)]
