"""A function traced for one kind of call: from packed arguments to a nested result."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from singe.core import dtypes, tree
from singe.core.backend import Backend, Storage
from singe.core.errors import TraceError
from singe.core.ids import ParamId
from singe.graph.free_sizes import Assumptions, shape_at
from singe.graph.node import Node
from singe.graph.sizes import Point
from singe.graph.tracing import Trace, WrongGuess
from singe.tensor import dispatch, precision, tape
from singe.tensor.autodiff import engine
from singe.tensor.base import RuntimeFloat, Tensor
from singe.tensor.random import stream
from singe.tensor.random.stream import RandomState
from singe.transforms.jit.alias_guards import AliasGuards
from singe.transforms.jit.captured import Captured
from singe.transforms.jit.donation import Donation
from singe.transforms.jit.flatten import (
    FlatForm,
    Flattenable,
    Flattener,
    Mark,
    TensorToken,
    Unflattener,
    has_free_sizes,
    token_at,
    value_ids,
    value_tokens,
)
from singe.transforms.jit.guards.watcher import Watcher
from singe.transforms.jit.program import NO_DRAWS, Derivative, Program

_POINTS_KEPT = 1024


class NeedsExactSizes(Exception):
    """A trace with free axes cannot serve other calls."""


class _Inputs:
    """The traced stand-ins for a call's run-time values."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tensors: list[Tensor] = []

    def add(self, token: TensorToken, value: Storage, key: ParamId | None) -> Tensor:
        node = self.trace.input(token.shape, token.dtype)
        self.trace.originals[node] = id(value)
        adopt = self.trace.target.from_numpy
        self.trace.examples[node] = lambda: adopt(value) if token.device is None else value
        values = dispatch.traced(self.trace, node)
        self.tensors.append(token.type._from_metadata(values, key, token.settings))
        if token.device is None and token.dtype is dtypes.float64:  # a NumPy array
            return precision.rounded_from(values, values.astype(dtypes.default_float()))
        return self.tensors[-1]

    def add_float(self, value: float) -> Tensor:
        node = self.trace.input((), dtypes.float64)
        self.trace.examples[node] = lambda: self.trace.target.from_numpy(np.asarray(value))
        self.tensors.append(RuntimeFloat._of(self.trace, node, (), dtypes.float64))
        return self.tensors[-1]


class _TracingUnflattener(Unflattener):
    def __init__(self, inputs: _Inputs, *flat: Any) -> None:
        super().__init__(*flat)
        self._inputs = inputs

    def flattenable(self, flat: FlatForm) -> Flattenable:
        structure, values, ids = flat
        result: Flattenable = _TracingUnflattener(
            self._inputs, structure.tokens, values, ids
        ).next()
        return result

    def tensor(self, token: TensorToken, value: Storage, key: ParamId | None) -> Tensor:
        return self._inputs.add(token, value, key)

    def number(self, value: float) -> Tensor:
        return self._inputs.add_float(value)


def _untraced_ids(result: Flattener, inputs: Container[int]) -> list[ParamId]:
    """The parameter ids in a result's parts that hold constants. `inputs` has storage `id`s."""
    ids: list[ParamId] = []
    for holder in result.holders.values():
        part = Flattener()
        part.add(holder)
        if not all(isinstance(value, Node | float) or id(value) in inputs for value in part.values):
            ids += part.ids
    return ids


def _flattened_result(value: Any, known: Assumptions | None) -> Flattener:
    result, pins = Flattener(untrack=True), known.pins if known else 0
    result.add(value)
    if known:
        # Hashing pins a size that is part of a key or of a static value, such as a slice.
        hash(tuple(token.keys for token in result.tokens if type(token) is tree.Form))
        if known.pins != pins:
            raise NeedsExactSizes("its result holds a size inside a key, a slice or an array")
    return result


class Specialization:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Flattener,
        count: int,
        keywords: Sequence[str],
        backend: Backend,
        watcher: Watcher,
        free: tuple[Sequence[Any], Assumptions] | None = None,
    ) -> None:
        """Trace a call on stand-ins for `arguments`, of which `count` are positional.

        As by `accept`, what the function captured is added to them. `free` has their tokens with
        variables for the free sizes. Without it, the program serves only the present sizes.
        """
        trace, born = Trace(backend), tape.next_serial()
        tokens, trace.assumptions = free or (arguments.tokens, None)
        self._exact_point = None if free else arguments.point
        inputs = _Inputs(trace)
        backward_calls = engine.thread.backward_calls
        with trace.recording(), precision.traced_call(), ParamId._noting_fresh() as fresh:
            flat = tokens, arguments.values, arguments.ids, arguments.objects
            unflattener = _TracingUnflattener(inputs, *flat)
            args = tuple(unflattener.next() for _ in range(count))
            kwargs = {name: unflattener.next() for name in keywords}
            try:
                returned = watcher.call(function, args, kwargs)
            finally:
                trace.examples.clear()  # or donated memory would stay in use
            result = _flattened_result(returned, trace.assumptions)
        loose = {place: y for place, y in result.holders.items() if isinstance(y, Tensor)}
        if any(isinstance(y._backend, Trace) and y._backend is not trace for y in loose.values()):
            raise TraceError("jit: the result holds a tensor that escaped from another trace.")

        hides_values = watcher.add_results(result)
        if free and hides_values:
            raise NeedsExactSizes("its result holds an object that jit cannot look into")
        self.guards, found, self.unrepeatable = watcher.guards()
        """If not None: the reason why this program cannot be reused."""
        self.captured = Captured(found, arguments.ids, trace, pins_all=hides_values)
        self.captured.append_to(arguments, found)
        traced, nodes = self.captured.take_inputs()
        inputs.tensors += traced
        constants = {key: data for key, data in trace.captured.items() if id(data) not in nodes}
        self.alias_guards = AliasGuards(
            arguments, inputs.tensors, constants, _untraced_ids(result, nodes)
        )
        self._tokens = result.tokens
        self._free_tokens = [n for n, x in enumerate(result.tokens) if free and has_free_sizes(x)]
        self._points: dict[tuple[int, ...], list[Any] | None] = {}
        """The result's tokens at recent sizes of the free axes, or None where a guard fails."""
        self._traced_ids = list(arguments.ids)
        self._result_ids = result.ids
        self._fresh_ids = [key for key in dict.fromkeys(result.ids) if key in fresh]
        self._last_ids: tuple[list[ParamId], list[ParamId]] | None = None
        self._last_donated: tuple[Sequence[int], list[int]] = (), []
        given = value_tokens(arguments.tokens)
        self.float_inputs = [place for place, token in enumerate(given) if token is Mark.FLOAT]
        self.host_inputs = [
            place
            for place, token in enumerate(given)
            if not isinstance(token, TensorToken) or token.device is None
        ]
        self.float_outputs = [
            place
            for place, token in enumerate(value_tokens(result.tokens))
            if token is Mark.FLOAT and isinstance(result.values[place], Node)
        ]

        outputs = [nodes.get(id(value), value) for value in result.values]
        tracked = {place: y for place, y in loose.items() if y._holds_history}
        if engine.thread.backward_calls == backward_calls:
            tracked |= {place: y for place, y in loose.items() if y.tracked and type(y) is Tensor}
        self._derivative = None
        self._inputs = inputs.tensors if tracked else []  # they keep the whole trace alive
        if tracked:
            is_known = set(arguments.ids).__contains__
            self._derivative = Derivative(trace, born, inputs.tensors, tracked, is_known)
            outputs += [x._data for x in self._derivative.update_terms]
        trains = engine.thread.backward_calls != backward_calls
        weights = self._weights(arguments, inputs.tensors, result, outputs, trains=trains)
        self.program = Program(trace, [x._data for x in inputs.tensors], outputs, weights=weights)

    def _weights(
        self,
        arguments: Flattener,
        inputs: Sequence[Tensor],
        result: Flattener,
        outputs: Sequence[Any],
        *,
        trains: bool,
    ) -> list[int]:
        """The inputs that belong to modules, but for those that this function trains or updates."""
        tokens, places = [*arguments.tokens, *self.captured.tokens], self.captured.places
        described = list(zip(value_tokens(tokens), value_ids(tokens, arguments.ids), strict=True))
        start = len(inputs) - len(places)
        described[start:] = [described[start + place] for place in places]
        given = {id(x._data) for x in inputs}
        returned = zip(value_ids(result.tokens, result.ids), outputs, strict=False)
        updated = {key for key, y in returned if key is not None and id(y) not in given}
        return [
            place
            for place, (x, (token, key)) in enumerate(zip(inputs, described, strict=True))
            if isinstance(token, TensorToken) and token.type is not Tensor
            if key not in updated and not (trains and x._node is not None)
        ]

    @property
    def is_simple(self) -> bool:
        """Whether a call's result follows from its outputs and its arguments' ids alone."""
        return not self._derivative and not self._fresh_ids

    def accept(self, arguments: Flattener) -> bool:
        """Whether the guards pass. If so, the captured values are added to `arguments`."""
        if arguments.point is not None and self._tokens_at(arguments.point) is None:
            return False
        found = self.guards.check(arguments.objects)
        if isinstance(found, int):
            return False
        count, ids = len(arguments.values), arguments.ids
        fits = not found or self.captured.append_to(arguments, found)
        if fits and self.alias_guards.hold_for(arguments.values, arguments.ids):
            return True
        arguments.drop_captured(count, ids)
        return False

    def _tokens_at(self, point: Point) -> list[Any] | None:
        key = tuple(point.values())
        try:
            return self._points[key]
        except KeyError:
            tokens = None
        if self._exact_point in (None, point) and not self.program.broken_guard(point):
            tokens = list(self._tokens)
            for place in self._free_tokens:
                tokens[place] = token_at(point, tokens[place])
        if len(self._points) >= _POINTS_KEPT:
            self._points = {}
        self._points[key] = tokens
        return tokens

    def changed_read(self, arguments: Flattener) -> str | None:
        """The name of something that the trace read, and that is different now."""
        found = self.guards.check(arguments.objects)
        if isinstance(found, int):
            return self.guards.name(found)
        trial = Flattener()
        trial.ids = arguments.ids
        if found and not self.captured.append_to(trial, found):
            return " or ".join(self.guards.input_names[:3])
        return None

    def __call__(self, arguments: Flattener, donated: Sequence[int]) -> Any:
        program, values = self.program, self._on_device(arguments.values)
        inputs = self._real_inputs(arguments) if self._derivative else ()
        reusable, donation = self.reusable(donated), Donation.of(arguments, donated)
        state = program.reserve_draws()
        try:
            donation.take()
            outputs = program.run(values, reusable, state, arguments.point)
            return self._result(arguments, outputs, inputs, state)
        except BaseException as error:
            self.recover(error, arguments, donation, state, inputs)
            raise

    def recover(
        self,
        error: BaseException,
        arguments: Flattener,
        donation: Donation,
        state: RandomState,
        inputs: Sequence[Tensor] = (),
    ) -> None:
        """A failed check, or Ctrl-C, must not cost the caller a model."""
        values = arguments.values
        if isinstance(error, WrongGuess):
            error.program = self
            if state is not NO_DRAWS:
                stream.set_state(state)
        if not donation.tensors and not donation.flattenables:
            return
        if (outputs := self.program.overwritten_by(values)) is not None:
            donation.salvage(self._result(arguments, outputs, inputs, state))
            return
        for place in self.float_inputs:
            values[place] = float(self.program.backend.to_numpy(values[place]))
        donation.undo()

    def profile(self, arguments: Flattener, donated: Sequence[int]) -> str:
        values = self.program.complete(self._on_device(arguments.values), NO_DRAWS)
        return self.program.executable_at(arguments.point).profile(values, self.reusable(donated))

    def _on_device(self, values: list[Any]) -> list[Storage]:
        for place in self.host_inputs:
            values[place] = self.program.backend.from_numpy(np.asarray(values[place]))
        return values

    def reusable(self, donated: Sequence[int]) -> list[int]:
        last = self._last_donated
        if last[0] is not donated and last[0] != donated:
            kept = self.program.passed_through
            last = self._last_donated = donated, [place for place in donated if place not in kept]
        return last[1]

    def _result(
        self, arguments: Flattener, outputs: list[Any], inputs: Sequence[Tensor], state: RandomState
    ) -> Any:
        for place in self.float_outputs:
            outputs[place] = float(self.program.backend.to_numpy(outputs[place]))
        point = None if self._exact_point else arguments.point
        if self._derivative:
            self._derivative.attach(inputs, outputs, state, self._renaming(arguments.ids), point)
        tokens = self.tokens_of_result(arguments.point)
        return Unflattener(tokens, outputs, self.ids_of_result(arguments.ids)).next()

    def tokens_of_result(self, point: Point | None) -> Sequence[Any]:
        return self._tokens if point is None or self._exact_point else self._tokens_at(point) or ()

    def ids_of_result(self, given: list[ParamId]) -> list[ParamId]:
        last = self._last_ids
        if last is None or last[0] != given or self._fresh_ids:
            renamed = self._renaming(given) | {key: ParamId.fresh() for key in self._fresh_ids}
            last = self._last_ids = given, [renamed.get(key, key) for key in self._result_ids]
        return last[1]

    def _renaming(self, given: list[ParamId]) -> dict[ParamId, ParamId]:
        return dict(zip(self._traced_ids, given, strict=True))

    def _real_inputs(self, arguments: Flattener) -> list[Tensor]:
        """The call's values as tensors on the caller's tape."""
        renamed = self._renaming(arguments.ids)
        inputs = []
        for place, (like, value) in enumerate(zip(self._inputs, arguments.values, strict=True)):
            x = Tensor._of(
                self.program.backend, value, shape_at(arguments.point, like.shape), like.dtype
            )
            holder = arguments.holders.get(place)
            if isinstance(holder, Tensor):
                x = x._on_tape(holder._node)
            elif like._node is not None and like._node.key is not None:
                x = x._on_tape(tape.leaf(x, renamed[like._node.key]))
            inputs.append(x)
        return inputs
