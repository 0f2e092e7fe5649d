"""`scan` and `while_loop`. Uncompiled they are Python loops, which make the same checks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from singe.core import dtypes
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.core.ids import ParamId
from singe.graph import tracing
from singe.tensor import checks, dispatch, tape
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, stacking
from singe.transforms.bodies import effects, items
from singe.transforms.bodies.body import Body, current_trace
from singe.transforms.bodies.carry import LoopCarry
from singe.transforms.bodies.interpreting import in_a_trace
from singe.transforms.bodies.leaves import Leaves, Mismatch, device_of, rebuilt, strong
from singe.transforms.bodies.scanning import TracedLoop
from singe.transforms.cond import predicate, require_callable

C = TypeVar("C")


def scan(
    f: Callable[[C, Any], tuple[C, Any]],
    init: C,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[C, Any]:
    """Loop `carry, y = f(carry, x)` over the first axis of `xs`; return the carry and stacked ys.

    The carry, `xs` and `y` are any nesting of tensors and modules. Without `xs`, give `length`, and
    `x` is None. With `reverse` the last item comes first, and each `y` stays in its item's place.
    Under `jit`, `f` is compiled once and the loop runs in native code.
    """
    require_callable("scan", f)
    device = device_of([init, xs])
    sequences = Leaves(xs, "xs", device)
    axes = dict.fromkeys(range(len(sequences.tensors)), 0)
    if sequences.weak:
        raise ArgumentTypeError(
            f"scan: {sequences.label(min(sequences.weak))} is a number, but xs holds tensors with "
            "an item in each row. Make one with singe.tensor(values)."
        )
    stated = None if length is None else checks.size("scan", "length", length, least=0)
    count = items.common_size("scan", sequences, axes, stated)
    if count is None:
        raise ArgumentError("scan: xs holds no tensor, so give the number of steps as length.")

    def step(carry: C, x: Any) -> tuple[C, Any]:
        pair = f(carry, x)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ArgumentTypeError(
                f"scan: f must return a pair (carry, y), got {type(pair).__name__}. If there is "
                "no y, return (carry, None)."
            )
        return pair

    carry = LoopCarry("scan", init, device)
    # An item of a parameter, and the shape of an empty stack, exist only in a trace.
    if tracing.thread.trace is None and count and all(type(x) is Tensor for x in sequences.tensors):
        return _scan_in_python(step, carry, sequences, count, reverse)
    return in_a_trace("scan", lambda: _scan(step, carry, sequences, count, reverse), [init, xs])


def _scan_in_python(
    step: Callable[..., Any], carry: LoopCarry, sequences: Leaves, count: int, reverse: bool
) -> tuple[Any, Any]:
    columns, order = list(map(stacking.unstack, sequences.tensors)), -1 if reverse else 1
    rows = _Rows(device_of([carry.tensors, sequences.tensors]))
    for time in range(count)[::order]:
        returned, y = step(carry.value, sequences.rebuild([column[time] for column in columns]))
        rows.append(y, may_retype=carry.was_retyped)
        carry.take(returned)
    ys = items.with_whole_updates(rows.stacked(order), {}, reverse=reverse)
    return carry.result(carry.tensors), ys


class _Rows:
    """The ys of a Python loop."""

    _MISMATCH = Mismatch("scan", "in one step", "in another", "Each step must give a like y.")

    def __init__(self, device: str | None) -> None:
        self._device = device
        self._first: Leaves | None = None
        self._rows: list[list[Tensor]] = []

    def append(self, y: Any, *, may_retype: bool) -> None:
        """A y `may_retype` the earlier ones if a number in the carry has just met its type."""
        first, rows = self._first, self._rows
        if first and (row := first.quick_match(y, rows[-1])) is not None:
            rows.append([x._alias() for x in row])
            return
        leaves = Leaves(y, "y", self._device)
        self._first = first = first or leaves
        # New objects, since a later step may donate its own.
        results = [x if n in leaves.weak else x._alias() for n, x in enumerate(leaves.tensors)]
        row = [results[n] for n in first.places_in(leaves, self._MISMATCH)]
        for n, (old, new) in enumerate(zip(rows[-1], row, strict=True) if rows else ()):
            require = self._MISMATCH.require_shape if may_retype else self._MISMATCH.require_alike
            require(first.label(n), strong(old), strong(new))
        rows.append(row)

    def stacked(self, order: int) -> Any:
        first, stacks = self._first, []
        assert first is not None
        for n, column in enumerate(zip(*self._rows, strict=True)):
            dtype = strong(column[-1]).dtype
            stack = stacking.stack([strong(x, dtype) for x in column[::order]])
            stacks.append(rebuilt(first.tensors[n], stack) if n in first.held else stack)
        return first.rebuild(stacks)


def _scan(
    step: Callable[..., Any], carry: LoopCarry, sequences: Leaves, count: int, reverse: bool
) -> tuple[Any, Any]:
    axes = dict.fromkeys(range(len(sequences.tensors)), 0)

    def traced_step(body: Body, value: Any) -> tuple[Any, Any]:
        x, scanned = items.stand_ins(body, sequences, axes)
        has_failed = effects.earlier_failure(body)
        returned, y = body.call(step, value, x)
        return returned, (scanned, has_failed, body.call(Leaves, y, "y"))

    traced = carry.trace(traced_step)
    body, (scanned, has_failed, ys) = traced.body, traced.other
    rows = body.call(ys.strong_results)
    loop = TracedLoop(body, list(traced.carries.values()), scanned, list(rows), count, reverse)
    loop.has_failed = has_failed
    own_axes = items.axes_by_key(sequences, axes)
    results = _run(loop, own_axes)
    first = len(traced.carries)
    stacks = ys.rebuild(list(map(rebuilt, rows, results[first:])))
    stacks = items.with_whole_updates(stacks, own_axes, reverse=reverse)
    return carry.after_loop(traced, results[:first]), stacks


def while_loop(
    cond: Callable[[C], Any], body: Callable[[C], C], init: C, *, max_steps: int | None = None
) -> C:
    """Repeat `carry = body(carry)` while `cond(carry)` is true, and return the carry.

    With `max_steps` the loop is differentiable, and raises if `cond` still holds after that many
    steps. Under `jit` it runs in native code, and Ctrl-C ends it.
    """
    require_callable("while_loop", cond, body)
    if max_steps is not None:
        max_steps = checks.size("while_loop", "max_steps", max_steps, least=0)
    device = device_of([init])
    carry = LoopCarry("while_loop", init, device)

    def holds(value: C) -> Tensor:
        return predicate("while_loop", "what cond returns", cond(value), device)

    def too_long(steps: int) -> Exception:
        return ArgumentError(f"while_loop: cond still holds after max_steps={steps} steps.")

    result: C
    if tracing.thread.trace is not None:
        result = _while_loop(holds, body, carry, max_steps, too_long)
        return result
    for steps in itertools.count():
        if not holds(carry.value):
            break
        if steps == max_steps:
            raise too_long(steps)
        carry.take(body(carry.value))
    result = carry.result(carry.tensors)
    return result


def _while_loop(
    holds: Callable[[Any], Tensor],
    step: Callable[[Any], Any],
    carry: LoopCarry,
    max_steps: int | None,
    too_long: Callable[[int], Exception],
) -> Any:
    go = effects.unless_failed(holds(carry.value))
    traced = carry.trace(lambda body, value: (body.call(step, value), None))
    body, following = traced.body, list(carry.leaves.tensors)
    for place, own in traced.carries.items():
        following[place] = own.following
    loop = TracedLoop(body, [], [], [], max_steps, stops=True)
    loop.carry(go, body.input((), go.dtype), body.call(holds, carry.leaves.rebuild(following)))
    steps = body.input((), dtypes.int64)
    loop.carry(creation.zeros((), dtype=dtypes.int64), steps, body.call(steps.__add__, 1))
    loop.carries += traced.carries.values()
    go, steps, *results = _run(loop, {})
    if max_steps is not None:
        dispatch.require(go, steps, too_long)
    return carry.after_loop(traced, results)


def _run(loop: TracedLoop, own_axes: Mapping[ParamId | None, int]) -> list[Tensor]:
    """The results of a user's loop, with its checks, draws and state updates made outside it."""
    body, trace, carries, stacks = loop.body, current_trace(), len(loop.carries), len(loop.stacked)
    carried, stacked = _add_updates(loop, own_axes)
    failures, reported = loop.carry_failures()
    position = None
    if body.trace.has_drawn:
        effects.share_seed(body)
        inner = dispatch.traced(body.trace, body.trace.stream_inputs[1])
        start, following = map(effects.stream_position, (trace, body.trace))
        position = loop.carry(start, inner, following)

    results = loop.run()
    if failures.errors:
        failures.report(*results[reported])
    if position is not None:
        if loop.may_not_run or body.trace.has_moved_stream:
            trace.move_stream(results[position]._data)
        else:
            trace.draws += loop.length * body.trace.draws
    rows = results[len(loop.carries) :]
    updates = [
        (update.with_tensors(terms), found)
        for terms, own in ((iter(results[carries:]), carried), (iter(rows[stacks:]), stacked))
        for update, found in own
    ]
    return tape.with_shared_updates(results[:carries] + rows[:stacks], updates)


def _add_updates(
    loop: TracedLoop, own_axes: Mapping[ParamId | None, int]
) -> tuple[effects.Carried, effects.Carried]:
    """Add carries for the updates of shared state, and stacks for those of each item's own.

    As in Python, the last step's update counts only if a result that carries it is used.
    """
    body, first, count = loop.body, len(loop.carries), len(loop.outputs)
    updates = body.call(effects.one_for_each_state, effects.updates_of(body, loop.outputs))
    sources = [loop.sources([n]) for n in range(count if updates else 0)]
    carried, stacked = effects.Carried(), effects.Carried()
    for update, found in updates:
        earlier = {n for n in range(count) if sources[n] & found or (n >= first and n in found)}
        if update.key in own_axes:
            loop.stacked += update.tensors()
            stacked.append((update, found | earlier))
        elif update.counts_rows and found == earlier:
            items.carry_counts(loop, update)
            carried.append((update, found))
        else:
            last = items.input_like(body, update)
            items.carry_update(loop, last)
            items.carry_tensors(loop, last, update)
            carried += (update, earlier), (update, found)
    return carried, stacked
