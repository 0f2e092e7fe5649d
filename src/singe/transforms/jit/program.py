"""A traced computation from flat inputs to flat outputs: running it, and differentiating it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.core.backend import Storage
from singe.core.ids import ParamId
from singe.graph import interpreter, tracing
from singe.graph.control_flow import copied
from singe.graph.executable import CompilingBackend, Executable
from singe.graph.free_sizes import SizeGuard, shape_at
from singe.graph.node import Node, Source
from singe.graph.rewrite import resized
from singe.graph.sizes import Point, is_static, value_at, variable
from singe.graph.tracing import Trace
from singe.graph.verify import verify
from singe.tensor import dispatch, shims, tape
from singe.tensor.autodiff import engine, used_rows
from singe.tensor.base import Tensor
from singe.tensor.random import stream
from singe.tensor.random.stream import RandomState
from singe.tensor.tape import JointNode, PartialGradients, TapeNode
from singe.transforms.jit.guards.watcher import Watcher

NO_DRAWS = RandomState(0, 0)
PROGRAMS_KEPT = 64


class Program:
    """Computes `outputs` from `inputs`. An output may also be an input, or not traced at all."""

    def __init__(
        self,
        trace: Trace,
        inputs: Sequence[Node],
        outputs: Sequence[Any],
        *,
        repeats: bool = False,
        weights: Sequence[int] = (),
    ) -> None:
        """A program that `repeats` the draws of another leaves the random stream alone.

        `weights` are as `CompilingBackend.compile` takes them. Constants count as such too.
        """
        self.backend = trace.target
        self._is_interpreted = trace.is_interpreted
        self._draws, self.has_drawn = trace.draws, trace.has_drawn
        self._moves_stream = trace.has_moved_stream and not repeats
        outputs = [*outputs, trace.stream[1]] if self._moves_stream else outputs
        nodes = [output for output in outputs if isinstance(output, Node)]
        self._untraced = [output for output in outputs if not isinstance(output, Node)]
        computed = tuple(dict.fromkeys(node for node in nodes if not isinstance(node.op, Source)))
        graph = trace.graph(inputs, nodes)
        self._graph = dataclasses.replace(graph, outputs=computed)
        self._assumptions = known = trace.assumptions
        self.size_guards: Sequence[SizeGuard] = tuple(known.guards) if known else ()
        self._has_free_axes = bool(known) and self._resolve_sizes()
        self._constants = [node.attrs.values for node in graph.constants]
        self._input_count = len(graph.arguments)
        self._weights = [*weights, *range(len(graph.inputs), self._input_count)]
        self._last_used: tuple[Point, Executable] | None = None

        places = {node: place for place, node in enumerate(graph.arguments + computed)}
        untraced = iter(range(len(places), len(places) + len(self._untraced)))
        picks = [places[x] if isinstance(x, Node) else next(untraced) for x in outputs]
        self._runs, self.passed_through = _runs(picks), frozenset(picks)
        self._needs_picking = picks != [places[node] for node in computed] or self._moves_stream

    def _resolve_sizes(self) -> bool:
        """Give sizes that were found equal one form, and return whether any is still free."""
        known = self._assumptions
        assert known is not None
        if any(guard.relation is operator.eq for guard in self.size_guards):
            self._graph = resized(self._graph, known.resolved)
            verify(self._graph)  # a transform may have built nodes from two forms of one size
        return not is_static(*(known.resolved(variable(name)) for name in known.point))

    def broken_guard(self, point: Point) -> SizeGuard | None:
        return next((guard for guard in self.size_guards if not guard.holds_at(point)), None)

    def executable_at(self, point: Point | None) -> Executable:
        if not point or not self._has_free_axes:
            return self.executable
        last = self._last_used
        if last is None or last[0] != point:
            last = self._last_used = dict(point), self._family(point)
        return last[1]

    @functools.cached_property
    def _family(self) -> Callable[[Point], Executable]:
        assert isinstance(self.backend, CompilingBackend)
        return self.backend.compile_family(self._graph, self._weights)

    @functools.cached_property
    def executable(self) -> Executable:
        if self._is_interpreted:
            return interpreter.Interpreter(interpreter.prepared(self._graph), self.backend)
        assert isinstance(self.backend, CompilingBackend)
        return self.backend.compile(self._graph, self._weights)

    def reserve_draws(self) -> RandomState:
        return stream.advance(self._draws) if self.has_drawn else NO_DRAWS

    def run(
        self,
        values: list[Storage],
        donated: Sequence[int],
        state: RandomState,
        point: Point | None = None,
    ) -> list[Any]:
        """The outputs' storage. `values` grows, since a copy would keep donated memory in use."""
        if (known := self._assumptions) is None:
            outputs = self.executable(self.complete(values, state), donated)
        else:
            outer = known.running.point  # a callback may be calling its own program
            executable, known.running.point = self.executable_at(point), point
            try:
                outputs = executable(self.complete(values, state), donated)
            finally:
                known.running.point = outer
        return self._pick(values[: self._input_count] + outputs) if self._needs_picking else outputs

    def _error_at(self, point: Point, error: Callable[[int], Exception], witness: int) -> Exception:
        """A check's error, whose message has the sizes of one call."""
        assert self._assumptions is not None
        self._assumptions.running.point = point
        try:
            return error(witness)
        finally:
            self._assumptions.running.point = None

    def run_in_trace(
        self, given: Sequence[Tensor], state: RandomState, point: Point | None
    ) -> list[Any]:
        """As `run`, but the graph joins the trace that is recording, and gives tensors."""
        trace, graph = tracing.thread.trace, self._graph
        assert trace is not None
        if point is not None:
            graph = resized(graph, functools.partial(value_at, point))
        rest = zip(self.complete([], state), graph.arguments[len(given) :], strict=True)
        tensors = [*given, *(Tensor._of(self.backend, x, n.shape, n.dtype) for x, n in rest)]
        operands = dispatch.nodes_of("backward", tensors)
        roots = [*graph.outputs, *(node for check in graph.checks for node in check[:2])]
        new = dict(
            zip(
                roots, copied(roots, dict(zip(graph.arguments, operands, strict=True))), strict=True
            )
        )
        for failed, witness, error in graph.checks:
            own = error if point is None else functools.partial(self._error_at, point, error)
            trace.check(new[failed], new[witness], own)
        nodes = [*operands, *(new[y] for y in graph.outputs)]
        return self._pick([dispatch.traced(trace, node) for node in nodes])

    def complete(self, values: list[Storage], state: RandomState) -> list[Storage]:
        """Append the executable's other inputs to the arguments' values."""
        if self.has_drawn:
            values += [self.backend.from_numpy(np.array(number, np.int64)) for number in state]
        values += self._constants
        return values

    def overwritten_by(self, values: list[Storage]) -> list[Any] | None:
        """After `run` was interrupted: its outputs, if it had begun to reuse donated memory."""
        return self._pick(list(values)) if len(values) > self._input_count else None

    def _pick(self, everything: list[Storage]) -> list[Any]:
        everything += self._untraced
        outputs = []
        for run in self._runs:
            outputs += everything[run]
        if self._moves_stream:
            position = int(self.backend.to_numpy(outputs.pop()))
            stream.set_state(RandomState(stream.state().seed, position + self._draws))
        return outputs


def _runs(places: Sequence[int]) -> list[slice]:
    """Slices that pick these places. A model's values are mostly one, which is copied at once."""
    groups = itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0])
    runs = ([place for _, place in run] for _, run in groups)
    return [slice(run[0], run[-1] + 1) for run in runs]


class _Pullback(NamedTuple):
    program: Program
    derivative: Derivative | None
    reached: list[int]
    is_current: Callable[[], bool]
    """A custom gradient is the user's code, and what it read may have changed."""


class Derivative:
    """Lets gradients flow through a program, by a second program that recomputes what it needs.

    That one comes from the same trace, and is differentiable in the same way.
    """

    def __init__(
        self,
        trace: Trace,
        born: int,
        inputs: Sequence[Tensor],
        outputs: Mapping[int, Tensor],
        is_known: Callable[[ParamId], bool],
        *,
        repeats: bool = False,
    ) -> None:
        """`outputs` are the tracked ones, by position. Tape nodes before `born` were captured.

        The function may have made new leaves for ids that the caller knows, as `train()` and
        `map` do.
        """
        self._is_known = is_known
        self._trace = trace
        self._born = born
        self._repeats = repeats
        self._inputs = inputs
        self._outputs = outputs
        self._pullbacks: dict[Any, list[_Pullback]] = {}
        """Those under one key differ in their guards on the free sizes."""
        self._assumed = trace.assumptions.snapshot() if trace.assumptions else ()
        positions = {x._node: position for position, x in enumerate(inputs) if x._node}
        roots = [y._node for y in outputs.values() if y._node]

        def is_end(node: TapeNode) -> bool:
            is_leaf = node.key is not None and is_known(node.key) and not node.parents
            return node in positions or node.serial < born or is_leaf

        self._nodes = engine.reachable(roots, is_end)
        self._is_higher_order = any(n.is_higher_order and not is_end(n) for n in self._nodes)
        self._ends = list(filter(is_end, self._nodes))
        self._positions = [positions.get(node) for node in self._ends]
        self._updates = [] if repeats else engine.carried_updates(outputs, is_end)
        self.update_terms = [x for update, _ in self._updates for x in update.tensors()]

    def attach(
        self,
        inputs: Sequence[Tensor],
        outputs: list[Any],
        state: RandomState,
        renamed: Mapping[ParamId, ParamId],
        point: Point | None = None,
    ) -> None:
        """Replace the storage of each tracked output by a tensor that leads back to `inputs`.

        The outputs end with the values of `update_terms`, which are taken off.
        """

        as_tensor = functools.partial(self._as_tensor, point)

        def rule(grads: PartialGradients, create_graph: bool) -> list[Tensor | None]:
            used = tuple(sorted(grads))
            program, derivative, reached, _ = self._pullback(used, create_graph, point)
            given = [*inputs, *(grads[position] for position in used)]
            if tracing.thread.trace is None:
                results = program.run([x._data for x in given], (), state, point)
            else:
                results = program.run_in_trace(given, state, point)
            if derivative is not None:
                derivative.attach(given, results, state, renamed, point)
            shares: list[Tensor | None] = [None] * len(self._ends)
            for end, result in zip(reached, results, strict=True):
                shares[end] = as_tensor(result, self._ends[end])
            return shares

        parents = [
            self._outer_node(node, inputs, renamed, point)
            if position is None
            else inputs[position]._node
            for node, position in zip(self._ends, self._positions, strict=True)
        ]
        joint = JointNode(next(iter(self._outputs.values())), parents, rule)
        joint.is_higher_order = self._is_higher_order
        joint.dense_keys = tuple  # each output answers for its own history
        for position, y in self._outputs.items():
            outputs[position] = joint.output(position, as_tensor(outputs[position], y))
            outputs[position]._node.dense_keys = functools.partial(
                self._dense_keys, y, parents, renamed
            )
        count = len(outputs) - len(self.update_terms)
        terms = map(as_tensor, outputs[count:], self.update_terms)
        updates = (
            (update.with_tensors(terms)._replace(key=renamed.get(update.key, update.key)), found)
            for update, found in self._updates
        )
        outputs[:] = tape.with_shared_updates(outputs[:count], updates)
        for position, y in self._outputs.items():
            if type(y) is Tensor and y._metadata()[0] is not None:
                outputs[position] = outputs[position].require_grad()

    def _dense_keys(
        self, y: Tensor, parents: Sequence[TapeNode | None], renamed: Mapping[ParamId, ParamId]
    ) -> set[ParamId | None]:
        outer, roots = dict(zip(self._ends, parents, strict=True)), [y._node] if y._node else []
        nodes = engine.reachable(roots, outer.__contains__)
        reached = {node: outer[node] for node in nodes if node in outer}
        inside = (node for node in nodes if node not in outer)
        # Only a forward pass hands on the rows that it has used.
        dense = reached if self._repeats else roots
        return used_rows.dense_keys_of_call(inside, dense, reached, renamed)

    def _outer_node(
        self,
        end: TapeNode,
        inputs: Sequence[Tensor],
        renamed: Mapping[ParamId, ParamId],
        point: Point | None,
    ) -> TapeNode:
        """The caller's tape node for an end of the traced tape that belongs to no input."""
        if end.serial < self._born or end.key is None or end.key not in renamed:
            return end
        traced = self._trace.lifted(end.values)
        pairs = zip(self._inputs, inputs, strict=True)
        values = next((x._data for like, x in pairs if like._data is traced), object())
        return tape.leaf(self._as_tensor(point, values, end), renamed[end.key])

    def _as_tensor(
        self, point: Point | None, value: Storage | Tensor, like: Tensor | TapeNode
    ) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return Tensor._of(self._trace.target, value, shape_at(point, like.shape), like.dtype)

    def _pullback(
        self, used: tuple[int, ...], create_graph: bool, point: Point | None
    ) -> _Pullback:
        others = []
        for known in self._pullbacks.get((used, create_graph), ()):
            if point is not None and known.program.broken_guard(point):
                others.append(known)
            elif known.is_current():
                return known
        new = None
        if point is not None:  # if that raises, the exact sizes give the result or the real error
            with contextlib.suppress(Exception), self._resumed(point, pins=False):
                new = self._traced_pullback(used, create_graph)
        if new is None:
            with self._resumed(point, pins=True) if point else self._trace.extended():
                new = self._traced_pullback(used, create_graph)
        self._pullbacks[used, create_graph] = [new, *others][:PROGRAMS_KEPT]
        return new

    @contextlib.contextmanager
    def _resumed(self, point: Point, *, pins: bool) -> Iterator[None]:
        """Let the trace go on at the sizes of another call."""
        known = self._trace.assumptions
        assert known is not None
        with (
            known.reopened(self._assumed, point),
            shims.keeping_sizes_free(),
            self._trace.extended(),
        ):
            for name in point if pins else ():
                known.pin(variable(name))
            yield

    def _traced_pullback(self, used: tuple[int, ...], create_graph: bool) -> _Pullback:
        trace, outputs = self._trace, [self._outputs[position] for position in used]
        grads = [dispatch.traced(trace, trace.input(y.shape, y.dtype)) for y in outputs]
        if create_graph:
            grads = [grad._on_tape(tape.leaf(grad, ParamId.fresh())) for grad in grads]
        seeds = [(y._node, grad) for y, grad in zip(outputs, grads, strict=True) if y._node]
        watcher, args = Watcher(), (self._nodes, seeds, self._ends, create_graph)
        with trace.recording():
            found = watcher.call(engine.propagate, args, {"through_targets": False})
        reached = [end for end, node in enumerate(self._ends) if node in found]
        shares = [found[self._ends[end]] for end in reached]
        inputs = [*self._inputs, *grads]
        storages = [x._data for x in inputs], [g._data for g in shares]
        tracked = {position: g for position, g in enumerate(shares) if g.tracked}
        derivative = (
            Derivative(trace, self._born, inputs, tracked, self._is_known, repeats=True)
            if tracked
            else None
        )
        program = Program(trace, *storages, repeats=True)
        return _Pullback(program, derivative, reached, watcher.unchanged())
