"""The backend that computes nothing and records a graph."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from singe.core import dtypes
from singe.core.backend import Array, Backend, Storage
from singe.core.callsite import user_line
from singe.core.dtypes import DType
from singe.core.errors import TraceError
from singe.core.ids import ParamId
from singe.core.ops import Op, Rounding, Shape, StridedSlice, Window
from singe.graph.control_flow import input_like, results_of
from singe.graph.free_sizes import (
    SQRT,
    Assumptions,
    FreeFloat,
    FreeSize,
    is_empty,
    is_free,
    pinned,
    symbolic,
)
from singe.graph.host_calls import host_node
from singe.graph.node import (
    NOWHERE,
    Check,
    Constant,
    Graph,
    HostCall,
    Nested,
    Node,
    Origin,
    Source,
    SubgraphCall,
)
from singe.graph.sizes import map_sizes

R = TypeVar("R")

MAX_NODES = 200_000

_FLOAT_OPS: dict[Any, Op] = {
    operator.add: Op.ADD,
    operator.sub: Op.SUBTRACT,
    operator.mul: Op.MULTIPLY,
    operator.truediv: Op.DIVIDE,
    operator.pow: Op.POW,
    abs: Op.ABS,
    SQRT: Op.SQRT,
}


class WrongGuess(Exception):
    """A value that the trace took from its own call is different in this one."""

    def __init__(self, line: str, _witness: int) -> None:
        self.line = line
        self.program: object = None


class _Thread(threading.local):
    trace: Trace | None = None
    home: Backend | None = None
    """Where a function under `jit` that runs uncompiled makes tensors, as its trace would."""
    pause: Callable[[Callable[[], Any], Any], Any] | None = None
    """Set while `jit` watches what the traced code reads."""
    autocast: Rounding | None = None
    """It changes what is recorded, so whatever reuses a trace must compare it."""


thread = _Thread()
"""While `thread.trace` is set, it records every op of this thread on its device."""


def origin() -> Origin:
    return NOWHERE if thread.trace is None else thread.trace.origin


def attribute(layer: str, activity: str, line: str = "") -> None:
    """Set the origin of the ops that follow, if they are being traced."""
    if thread.trace is not None:
        thread.trace.origin = Origin(layer, activity, line)


def unwatched(function: Callable[[], R], uses: object) -> R:
    """Call `function`. That is faster if nothing in `uses` leads to code that `jit` must watch."""
    result: R = function() if thread.pause is None else thread.pause(function, uses)
    return result


def identity(storage: Storage) -> int:
    """Equal for one set of values, whether they are traced or not."""
    if thread.trace is not None and isinstance(storage, Node):
        return thread.trace.originals.get(storage, id(storage))
    return id(storage)


class _TracedBody(NamedTuple):
    attrs: SubgraphCall
    captured: list[Node]
    """The outer nodes for the body's last inputs."""
    results: list[Node]
    checks: list[Check]
    nodes: int


class Trace:
    """Stands in for the backend `target`. Its storage is graph nodes."""

    is_export = False

    def __init__(self, target: Backend, name: str = "jit") -> None:
        self.target = target
        self.device = target.device
        self.name = name
        """The transform that is tracing, for messages."""
        self.is_interpreted = False
        """Whether its graphs run op by op, since nobody asked to compile them."""
        self.assumptions: Assumptions | None = None
        """Set if any axis is free."""
        self.draws = 0
        """How many there have been since the position in `stream`."""
        self.originals: dict[Node, int] = {}
        """For each argument's node, the `id` of the storage that it stands in for."""
        self.examples: dict[Node, Callable[[], Storage]] = {}
        """Gives each argument's values in the call that is being traced, if there is one."""
        self.captured: dict[ParamId, Storage] = {}
        """The parameters and state among the constants."""
        self.inspected: set[int] = set()
        """The `id`s of the storage whose values Python has read."""
        self.has_propagated = False
        """Whether any gradient has been computed."""
        self.origin = NOWHERE
        self.makes_modules_valid = False
        """Whether a module that is called from outside any other runs as its `valid()`."""
        self.layer_names: dict[int, tuple[str, object]] = {}
        """By `id`, the path of each module that has been met, and the module, to keep its id."""
        self.on_exit: list[Callable[[], None]] = []
        """Each is called once, when the outermost function has been traced."""
        self._nodes = 0
        self._bodies: dict[Hashable, _TracedBody] = {}
        self.stream_inputs = (self.input((), dtypes.int64), self.input((), dtypes.int64))
        self._stream: tuple[Node, Node] | None = self.stream_inputs
        # A nested trace has its own of these three, and shares all the rest.
        self._parent: Trace | None = None
        self._checks: list[Check] = []
        self._lifted: dict[int, tuple[Node, Storage]] = {}
        """By its `id`, the node for each value from outside, and the value, to keep its id."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        outer, thread.trace = thread.trace, self
        try:
            yield
        finally:
            thread.trace = outer
            while self.on_exit and (outer is None or outer.on_exit is not self.on_exit):
                self.on_exit.pop()()

    def graph(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
        """If anything was drawn, the random stream follows the inputs."""
        inputs = (*inputs, *(self.stream_inputs if self.has_drawn else ()))
        graph = Graph(inputs, tuple(outputs), tuple(self._checks))
        if all(node.op is Source.INPUT for node, _ in self._lifted.values()):
            return graph
        constants = (node for node in graph.nodes() if node.op is Source.CONSTANT)
        return dataclasses.replace(graph, constants=tuple(constants))

    def input(self, shape: Shape, dtype: DType) -> Node:
        return Node(Source.INPUT, (), symbolic(shape), dtype)

    def shape_of(self, node: Node) -> Shape:
        """As a tensor has it."""
        known = self.assumptions
        return node.shape if known is None else tuple(map(known.size, node.shape))

    def nested(self, name: str) -> Trace:
        """A trace for the body of a transform, which must give it a random stream as inputs."""
        inner = self._inner()
        inner.name, inner.draws = name, 0
        inner._stream = inner.stream_inputs = tuple(map(input_like, self.stream_inputs))  # type: ignore[assignment]
        return inner

    def _inner(self) -> Trace:
        inner = copy.copy(self)
        inner._parent, inner._checks, inner._lifted, inner._stream = self, [], {}, None
        return inner

    @property
    def parent(self) -> Trace:
        assert self._parent is not None
        return self._parent

    def captures(self) -> dict[Node, Node]:
        """For each input that a nested trace has added, its node in the parent."""
        return dict(self._lifted.values())

    def take_checks(self) -> list[Check]:
        taken, self._checks = self._checks, []
        return taken

    def enclosing_checks(self) -> list[tuple[Trace, Check]]:
        """Those that this trace and the ones around it have recorded so far."""
        outer = [] if self._parent is None else self._parent.enclosing_checks()
        return outer + [(self, check) for check in self._checks]

    def note_propagation(self) -> None:
        self.has_propagated = True
        if self._parent is not None:
            self._parent.note_propagation()

    @property
    def stream(self) -> Sequence[Node]:
        """The seed, and a position in its stream."""
        if self._stream is not None:
            return self._stream
        return [self.lift(node, (), node.dtype, self.parent) for node in self.parent.stream]

    def move_stream(self, position: Node) -> None:
        """Go on from a position that is known only when the program runs."""
        self._stream, self.draws = (self.stream[0], position), 0

    @property
    def has_moved_stream(self) -> bool:
        return self._stream is not self.stream_inputs

    @property
    def has_drawn(self) -> bool:
        return bool(self.draws) or self.has_moved_stream

    def lift(self, storage: Storage, shape: Shape, dtype: DType, owner: Backend) -> Node:
        """The node for a value that belongs to the target or to an enclosing trace.

        The outermost trace makes it a constant. A nested one captures it as a further input.
        """
        if isinstance(storage, Node) and storage.op is Op.FULL:  # any graph can hold it
            return storage
        if self._parent is not None and self._parent is not owner:
            storage = self._parent.lift(storage, shape, dtype, owner)
        if id(storage) not in self._lifted:
            node = self.input(shape, dtype)
            if self._parent is None:
                node = Node(Source.CONSTANT, (), node.shape, dtype, Constant(storage), self.origin)
            self._lifted[id(storage)] = node, storage
        return self._lifted[id(storage)][0]

    def lift_as_input(self, storage: Storage, shape: Shape, dtype: DType) -> Node:
        """Make a value an input after all, before any graph has been taken from this trace."""
        node = self.lift(storage, shape, dtype, self.target)
        node.op, node.attrs = Source.INPUT, None
        return node

    def lifted(self, storage: Storage) -> Storage:
        """The node that `lift` gave for this storage, or else the storage itself."""
        return self._lifted.get(id(storage), [storage])[0]

    def call(
        self,
        name: str,
        settings: tuple[Any, ...],
        operands: Sequence[Node],
        body: Callable[[Trace, list[Node]], list[Node]],
        key: Hashable,
    ) -> list[Node]:
        """Record `body` as one node, and return a node for each of its results.

        Calls with one `key` and equal settings share a sub-graph, if it needs only its operands.
        """
        if self.assumptions:
            if FreeFloat in map(type, settings):  # only nodes can hold it
                return body(self, list(operands))
            settings = symbolic(map_sizes(settings, FreeFloat.pinned, FreeFloat))
        key = key, repr(settings), thread.autocast, *[(x.shape, x.dtype) for x in operands]
        if (traced := self._bodies.get(key)) is None:
            traced = self._trace_body(name, settings, operands, body)
            if not traced.captured:
                self._bodies[key] = traced
        attrs, origin = traced.attrs, self.origin
        self._count(traced.nodes)
        outside = dict(zip(attrs.body.inputs, [*operands, *traced.captured], strict=True))
        call = None
        for position, y in enumerate(attrs.body.outputs):
            if call is None:
                node = call = Node(
                    Nested.CALL, (*outside.values(),), y.shape, y.dtype, attrs, origin
                )
            else:
                node = Node(Nested.RESULT, (call,), y.shape, y.dtype, position, origin)
            outside[y] = node
        for failed, witness, error in traced.checks:
            self.check(outside[failed], outside[witness], error)
        return [outside[y] for y in traced.results]

    def _trace_body(
        self,
        name: str,
        settings: tuple[Any, ...],
        operands: Sequence[Node],
        body: Callable[[Trace, list[Node]], list[Node]],
    ) -> _TracedBody:
        inner = self._inner()
        inputs = [inner.input(x.shape, x.dtype) for x in operands]
        with inner.recording():
            results = body(inner, list(inputs))
        self.draws = inner.draws

        captured = inner.captures()
        inputs += captured
        # A check's operands become results too, so that it runs even if nothing else is needed.
        checked = [node for check in inner._checks for node in (check.failed, check.witness)]
        outputs = dict.fromkeys(y for y in (*results, *checked) if y.op is not Source.INPUT)
        attrs = SubgraphCall(name, settings, Graph(tuple(inputs), tuple(outputs)))
        nodes = inner._nodes - self._nodes
        return _TracedBody(attrs, list(captured.values()), results, inner._checks, nodes)

    @contextlib.contextmanager
    def extended(self) -> Iterator[None]:
        """For one of several graphs that go on from here, each with its own checks and guards."""
        checks = list(self._checks)
        self._bodies.clear()
        try:
            yield
        finally:
            self._checks = checks

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise TraceError(
                f"jit: the graph passed {MAX_NODES:,} ops at {user_line()}. Python loops are "
                "unrolled: use singe.scan, or compile the body of the loop and call that."
            )

    def run(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: DType, attrs: Any) -> Node:
        if thread.trace is not self:
            self.require_recording()
        self._count(1)
        if self.assumptions:
            self._guard(op, inputs, shape, attrs)
        if is_free(attrs) and op is Op.FULL:
            return self._free_number(attrs, shape, dtype)
        if self.assumptions or FreeSize in map(type, shape):
            shape, attrs = symbolic((shape, attrs))
        return Node(op, tuple(inputs), shape, dtype, attrs, self.origin)

    def call_host(self, call: HostCall, inputs: Sequence[Node]) -> list[Node]:
        """Record a host call, and return a node for each of its results."""
        self._count(1)
        return results_of(host_node(symbolic(call), inputs, self.origin))

    def _guard(self, op: Op, inputs: Sequence[Node], shape: Shape, attrs: Any) -> None:
        """Pin the settings that a graph needs as plain ints, and tell empty axes from others."""
        for size in shape:
            is_empty(size)
        fixed: Any = attrs.steps if type(attrs) is StridedSlice else ()
        if type(attrs) is Window:
            with_kernel = {Op.CONV_WEIGHT_GRAD: shape, Op.UNFOLD: shape}.get(op)
            kernel = (with_kernel or self.shape_of(inputs[-1]))[-len(attrs.stride) :]
            fixed = attrs, kernel
        map_sizes(fixed, pinned, FreeSize)

    def _free_number(self, number: Any, shape: Shape, dtype: DType) -> Node:
        """A graph holds a free size only as an int64 scalar, so the rest is computed from that."""
        if type(number) is FreeFloat:
            operands = [
                self.run(Op.FULL, (), (), dtypes.float64, x if is_free(x) else float(x))
                for x in number.operands
            ]
            node = self.run(_FLOAT_OPS[number.function], operands, (), dtypes.float64, None)
        else:
            node = self.run(Op.FULL, (), (), dtypes.int64, number.polynomial)
        if node.dtype is not dtype:
            node = self.run(Op.CAST, [node], (), dtype, None)
        return self.run(Op.BROADCAST, [node], shape, dtype, None) if shape else node

    def from_numpy(self, array: Array) -> Node:
        dtype = dtypes.from_numpy(array.dtype)
        if array.size == 1:
            return self.run(Op.FULL, (), array.shape, dtype, array.item())
        return self.lift(self.target.from_numpy(array), array.shape, dtype, self.target)

    def to_numpy(self, storage: Node) -> Array:
        self.require_recording()
        advice = "Return the tensor and read it outside, or choose with singe.where or singe.cond."
        if self.name == "jit":
            advice += " For a float argument, name it in jit(static=...)."
        raise TraceError(
            f"{self.name}: {user_line()} reads a tensor's values, which don't exist while the "
            f"function is being traced. {advice}"
        )

    def check(self, failed: Node, witness: Node, error: Callable[[int], Exception]) -> None:
        self._checks.append(Check(failed, witness, error))

    def require_recording(self) -> None:
        current = thread.trace
        while current is not self and current is not None:
            current = current._parent
        if current is None:
            kind = "compiled" if self.name == "jit" else "traced"
            raise TraceError(
                f"{self.name}: {user_line()} uses a tensor that escaped from a {kind} function, "
                "and so has no values. Return it from that function instead of storing it."
            )
