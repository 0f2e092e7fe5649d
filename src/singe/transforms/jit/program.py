"""A traced computation from flat inputs to flat outputs: running it, and differentiating it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.core.backend import Storage
from singe.core.ids import ParamId
from singe.graph import interpreter, tracing
from singe.graph.control_flow import copied
from singe.graph.executable import CompilingBackend, Executable
from singe.graph.node import Node, Source
from singe.graph.tracing import Trace
from singe.tensor import dispatch, tape
from singe.tensor.autodiff import engine
from singe.tensor.base import Tensor
from singe.tensor.random import stream
from singe.tensor.random.stream import RandomState
from singe.tensor.tape import JointNode, PartialGradients, TapeNode
from singe.transforms.jit.guards.watcher import Watcher

NO_DRAWS = RandomState(0, 0)


class Program:
    """Computes `outputs` from `inputs`. An output may also be an input, or not traced at all."""

    def __init__(
        self, trace: Trace, inputs: Sequence[Node], outputs: Sequence[Any], *, repeats: bool = False
    ) -> None:
        """A program that `repeats` the draws of another leaves the random stream alone."""
        self.backend = trace.target
        self._is_interpreted = trace.is_interpreted
        self._draws, self._has_drawn = trace.draws, trace.has_drawn
        self._moves_stream = trace.has_moved_stream and not repeats
        outputs = [*outputs, trace.stream[1]] if self._moves_stream else outputs
        nodes = [output for output in outputs if isinstance(output, Node)]
        self._untraced = [output for output in outputs if not isinstance(output, Node)]
        computed = tuple(dict.fromkeys(node for node in nodes if not isinstance(node.op, Source)))
        graph = trace.graph(inputs, nodes)
        self._graph = dataclasses.replace(graph, outputs=computed)
        self._constants = [node.attrs.values for node in graph.constants]
        self._input_count = len(graph.arguments)

        places = {node: place for place, node in enumerate(graph.arguments + computed)}
        untraced = iter(range(len(places), len(places) + len(self._untraced)))
        self._picks = [places[x] if isinstance(x, Node) else next(untraced) for x in outputs]
        self.passed_through = frozenset(self._picks)

    @functools.cached_property
    def executable(self) -> Executable:
        if self._is_interpreted:
            return interpreter.Interpreter(interpreter.prepared(self._graph), self.backend)
        assert isinstance(self.backend, CompilingBackend)
        return self.backend.compile(self._graph)

    def reserve_draws(self) -> RandomState:
        return stream.advance(self._draws) if self._has_drawn else NO_DRAWS

    def run(self, values: list[Storage], donated: Sequence[int], state: RandomState) -> list[Any]:
        """The outputs' storage. `values` grows, since a copy would keep donated memory in use."""
        outputs = self.executable(self.complete(values, state), donated)
        return self._pick(values[: self._input_count] + outputs)

    def run_in_trace(self, given: Sequence[Tensor], state: RandomState) -> list[Any]:
        """As `run`, but the graph joins the trace that is recording, and gives tensors."""
        trace, graph = tracing.thread.trace, self._graph
        assert trace is not None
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
            trace.check(new[failed], new[witness], error)
        nodes = [*operands, *(new[y] for y in graph.outputs)]
        return self._pick([dispatch.traced(trace, node) for node in nodes])

    def complete(self, values: list[Storage], state: RandomState) -> list[Storage]:
        """Append the executable's other inputs to the arguments' values."""
        if self._has_drawn:
            values += [self.backend.from_numpy(np.array(number, np.int64)) for number in state]
        values += self._constants
        return values

    def overwritten_by(self, values: list[Storage]) -> list[Any] | None:
        """After `run` was interrupted: its outputs, if it had begun to reuse donated memory."""
        return self._pick(list(values)) if len(values) > self._input_count else None

    def _pick(self, everything: list[Storage]) -> list[Any]:
        everything += self._untraced
        outputs = list(map(everything.__getitem__, self._picks))
        if self._moves_stream:
            position = int(self.backend.to_numpy(outputs.pop()))
            stream.set_state(RandomState(stream.state().seed, position + self._draws))
        return outputs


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
        self._inputs = inputs
        self._outputs = outputs
        self._pullbacks: dict[Any, _Pullback] = {}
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
    ) -> None:
        """Replace the storage of each tracked output by a tensor that leads back to `inputs`.

        The outputs end with the values of `update_terms`, which are taken off.
        """

        def rule(grads: PartialGradients, create_graph: bool) -> list[Tensor | None]:
            used = tuple(sorted(grads))
            program, derivative, reached, _ = self._pullback(used, create_graph)
            given = [*inputs, *(grads[position] for position in used)]
            if tracing.thread.trace is None:
                results = program.run([x._data for x in given], (), state)
            else:
                results = program.run_in_trace(given, state)
            if derivative is not None:
                derivative.attach(given, results, state, renamed)
            shares: list[Tensor | None] = [None] * len(self._ends)
            for end, result in zip(reached, results, strict=True):
                shares[end] = self._as_tensor(result, self._ends[end])
            return shares

        parents = [
            self._outer_node(node, inputs, renamed) if position is None else inputs[position]._node
            for node, position in zip(self._ends, self._positions, strict=True)
        ]
        joint = JointNode(next(iter(self._outputs.values())), parents, rule)
        joint.is_higher_order = self._is_higher_order
        for position, y in self._outputs.items():
            outputs[position] = joint.output(position, self._as_tensor(outputs[position], y))
        count = len(outputs) - len(self.update_terms)
        terms = map(self._as_tensor, outputs[count:], self.update_terms)
        updates = (
            (update.with_tensors(terms)._replace(key=renamed.get(update.key, update.key)), found)
            for update, found in self._updates
        )
        outputs[:] = tape.with_shared_updates(outputs[:count], updates)
        for position, y in self._outputs.items():
            if type(y) is Tensor and y._metadata()[0] is not None:
                outputs[position] = outputs[position].require_grad()

    def _outer_node(
        self, end: TapeNode, inputs: Sequence[Tensor], renamed: Mapping[ParamId, ParamId]
    ) -> TapeNode:
        """The caller's tape node for an end of the traced tape that belongs to no input."""
        if end.serial < self._born or end.key is None or end.key not in renamed:
            return end
        traced = self._trace.lifted(end.values)
        pairs = zip(self._inputs, inputs, strict=True)
        values = next((x._data for like, x in pairs if like._data is traced), object())
        return tape.leaf(self._as_tensor(values, end), renamed[end.key])

    def _as_tensor(self, value: Storage | Tensor, like: Tensor | TapeNode) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return Tensor._of(self._trace.target, value, like.shape, like.dtype)

    def _pullback(self, used: tuple[int, ...], create_graph: bool) -> _Pullback:
        known = self._pullbacks.get((used, create_graph))
        if known is None or not known.is_current():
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
            known = _Pullback(program, derivative, reached, watcher.unchanged())
            self._pullbacks[used, create_graph] = known
        return known
