"""The tape: the graph that autodiff records, independent of the backend.

A tracked tensor is a backend's values plus a `TapeNode`. Backends never see the tape, and gradient
rules are tensor ops, so the same rules serve every device and are traced like any other code.
Nodes point only at their parents, so a tape is freed with the last of its outputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from singe.core.backend import Storage
from singe.core.errors import DTypeError
from singe.core.ids import ParamId
from singe.graph import tracing

if TYPE_CHECKING:
    from singe.tensor.base import Tensor

_serials = itertools.count()
_new_tuple = tuple.__new__  # a named tuple's own constructor takes three times as long


class StateUpdate(NamedTuple):
    """A pending change of running state to `scale * old + add`."""

    key: ParamId
    scale: Tensor
    add: Tensor
    averages: bool = False
    """Whether this adds a term to a cumulative average, so its weight depends on earlier ones."""
    terms: Tensor | None = None
    """How many terms it adds to the average, if not one. It then holds their mean."""
    counts_rows: bool = False
    """Whether `key` is a table's, and `add` counts the uses of its rows by sparse lookups."""

    def tensors(self) -> list[Tensor]:
        return [self.scale, self.add, *([] if self.terms is None else [self.terms])]

    def with_tensors(self, tensors: Iterator[Tensor]) -> StateUpdate:
        """A copy that takes as many new tensors as it has."""
        scale, add, *terms = (next(tensors) for _ in self.tensors())
        return StateUpdate(
            self.key, scale, add, self.averages, next(iter(terms), None), self.counts_rows
        )


class Edge(NamedTuple):
    """The backward edge to one input, whose gradient is `rule(grad, *saved)`."""

    parent: TapeNode
    rule: Callable[..., Any]
    saved: list[Tensor]


class TapeNode:
    """One tensor's node on the tape. `backward` returns gradients for nodes that have a `key`."""

    __slots__ = (
        "__weakref__",
        "autocast",
        "dense_keys",
        "dtype",
        "edges",
        "is_freed",
        "is_higher_order",
        "key",
        "layer",
        "result",
        "serial",
        "shape",
        "updates",
        "values",
    )

    def __init__(self, of: Tensor, edges: Sequence[Edge] = ()) -> None:
        self.shape = of._shape
        self.dtype = of._dtype
        self.edges = list(edges)
        self.serial = next(_serials)
        self.layer = tracing.origin().layer
        self.autocast = tracing.thread.autocast
        """Its rules run under the same."""
        self.key: ParamId | None = None
        self.values: Storage = None
        """Set with `key`, to tell two copies of one parameter from two different values of it."""
        self.result: Tensor | None = None
        """The node's own untracked values, if a rule saved them."""
        self.updates: Sequence[StateUpdate] = ()
        self.dense_keys: Callable[[], Iterable[ParamId | None]] | None = None
        """Gives the keys that it uses other than by sparse lookups, if not its parents' keys."""
        self.is_freed = False
        self.is_higher_order = False
        """Whether this was made to be differentiated through: a gradient from `create_graph`, or
        a parameter from `with_params`."""

    def free(self) -> None:
        """Drop this node's edges and saved tensors. Backpropagating through it then raises."""
        self.edges, self.updates, self.result, self.is_freed = [], (), None, True
        self.dense_keys = None

    @property
    def parents(self) -> Sequence[TapeNode]:
        return [edge.parent for edge in self.edges]

    def backward(
        self, grad: Any, wanted: Callable[[TapeNode], bool], create_graph: bool
    ) -> list[tuple[TapeNode, Any]]:
        """Apply the gradient rules, and return each wanted parent with its gradient."""
        gradients = []
        for parent, rule, saved in self.edges:
            if wanted(parent):
                if not saved:
                    values = saved
                elif create_graph:
                    values = [x._on_tape(self) if x is self.result else x for x in saved]
                else:
                    values = [x if x._node is None else x.detach() for x in saved]
                gradients.append((parent, rule(grad, *values)))
        return gradients


class LostHistory(TapeNode):
    """A parameter from `with_params` whose history was cut off on entering a compiled function."""

    __slots__ = ()


class CutHistory(TapeNode):
    """Stands in for a tracked tensor in the body of a transform, and hides its history there."""

    __slots__ = ("behind", "born", "reason")

    def __init__(
        self, of: Tensor, reason: str, born: int, behind: Container[ParamId | None] | None = None
    ) -> None:
        """`behind` has the keys in that history. Without it, any node before `born` may be."""
        super().__init__(of)
        self.reason = reason
        self.born = born
        self.behind = behind

    def hides(self, node: TapeNode) -> bool:
        if self.behind is None or node.key is None:
            return node.serial < self.born
        return node.key in self.behind


class Zero(NamedTuple):
    """A symbolic zero gradient, which is propagated without any arithmetic."""

    device: str


class PartialGradients(dict[int, "Tensor"]):
    """The upstream gradient of a `JointNode`: one for each output that was used, by position."""


JointRule = Callable[[PartialGradients, bool], Sequence["Tensor | None"]]


class JointNode(TapeNode):
    """An op with several outputs, whose rule gives all its inputs' gradients at once."""

    __slots__ = ("_inputs", "_rule")

    def __init__(self, of: Tensor, inputs: Sequence[TapeNode | None], rule: JointRule) -> None:
        super().__init__(of)
        self._inputs = inputs
        self._rule = rule

    @property
    def parents(self) -> Sequence[TapeNode]:
        return [node for node in self._inputs if node is not None]

    def backward(
        self, grad: Any, wanted: Callable[[TapeNode], bool], create_graph: bool
    ) -> list[tuple[TapeNode, Any]]:
        pairs = zip(self._inputs, self._rule(grad, create_graph), strict=True)
        return [(node, g) for node, g in pairs if node and g is not None and wanted(node)]

    def output(self, position: int, values: Tensor) -> Tensor:
        def route(grad: Tensor) -> Any:
            return PartialGradients({position: grad})

        return values._on_tape(TapeNode(values, [Edge(self, route, [])]))


class CustomNode(JointNode):
    """A node whose rule calls user code."""

    __slots__ = ()


def next_serial() -> int:
    """A serial number that separates the nodes made so far from all later ones."""
    return next(_serials)


def wrt(x: Tensor, rule: Callable[..., Any], *saved: Tensor) -> Edge | None:
    """Declare that the gradient with respect to `x` is `rule(grad, *saved)`.

    A rule must get its tensors through `saved`, not through its closure, so that they are untracked
    for a first derivative and tracked for a second. It need not undo broadcasting.
    """
    node = x._node
    return None if node is None else _new_tuple(Edge, (node, rule, list(saved)))


def taped(result: Tensor, *edges: Edge | None) -> Tensor:
    """Put an untracked result on the tape, if any of its inputs is tracked."""
    if not any(edges):
        return result
    node = TapeNode(result)
    for edge in filter(None, edges):
        if saved := edge.saved:
            for index, x in enumerate(saved):
                if x is result:
                    node.result = result
                else:
                    saved[index] = x._alias()  # the caller may donate its own object
        node.edges.append(edge)
    return result._on_tape(node)


def leaf(values: Tensor, key: ParamId | None, edges: Sequence[Edge] = ()) -> TapeNode:
    node = TapeNode(values, edges)
    node.key = key
    node.values = values._data
    return node


def require_grad(x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        raise DTypeError(f"require_grad: only floats have gradients, and this tensor is {x.dtype}.")
    if x._node is not None and x._node.key is not None:
        return x._alias()
    return x._on_tape(leaf(x, ParamId.fresh(), identity_edges(x)))


def with_state_update(y: Tensor, update: StateUpdate) -> Tensor:
    """The same values, with a state update that `backward` will find."""
    node = TapeNode(y, identity_edges(y))
    node.updates = (update,)
    return y._on_tape(node)


def with_shared_updates(
    results: Sequence[Tensor], updates: Iterable[tuple[StateUpdate, Collection[int]]]
) -> list[Tensor]:
    """Attach each update to the results at some positions. `backward` finds it only once."""
    results = list(results)
    for update, positions in updates:
        carrier = TapeNode(update.add)
        carrier.updates = (update,)
        for position in positions:
            y = results[position]
            # No gradient goes along the new edge, since no parameter lies behind it.
            edges = [*identity_edges(y), Edge(carrier, lambda grad: grad, [])]
            results[position] = y._on_tape(TapeNode(y, edges))
    return results


def differentiable_gradient(grad: Tensor, leaves: Iterable[TapeNode]) -> Tensor:
    """Put a gradient from `create_graph` on the tape, with a zero edge to each of `leaves`."""
    zero = Zero(grad.device)
    node = TapeNode(grad, identity_edges(grad) + [Edge(x, lambda _: zero, []) for x in leaves])
    node.is_higher_order = True
    if grad._node is None or grad._node.key is None:
        node.dense_keys = tuple
    return grad._on_tape(node)


def has_higher_order_history(x: Tensor) -> bool:
    pending = [] if x._node is None else [x._node]
    seen = set(pending)
    for node in pending:  # breadth first, since the node is usually near
        if node.is_higher_order:
            return True
        pending += (parents := set(node.parents) - seen)
        seen |= parents
    return False


def identity_edges(x: Tensor) -> list[Edge]:
    return [] if x._node is None else [Edge(x._node, lambda grad: grad, [])]
