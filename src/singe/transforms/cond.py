"""`cond`, which runs one of two functions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from singe.core import dtypes, tree
from singe.core.errors import ArgumentTypeError, DTypeError, ShapeError
from singe.graph import tracing
from singe.graph.control_flow import branch_node, input_like, results_of
from singe.graph.node import Graph
from singe.tensor import dispatch, tape
from singe.tensor.autodiff import engine, used_rows
from singe.tensor.base import RuntimeFloat, Tensor
from singe.tensor.ops import creation
from singe.tensor.tape import PartialGradients, TapeNode
from singe.transforms.bodies import effects
from singe.transforms.bodies.body import Body, current_trace, on_tape, results_in_trace
from singe.transforms.bodies.effects import Failures
from singe.transforms.bodies.interpreting import new_trace
from singe.transforms.bodies.leaves import Leaves, Mismatch, device_of, fits, rebuilt, strong

R = TypeVar("R")

_MISMATCH = Mismatch(
    "cond", "from if_true", "from if_false", "Both must give one structure, shapes and types."
)


def cond(
    pred: Tensor | bool, if_true: Callable[..., R], if_false: Callable[..., R], *operands: Any
) -> R:
    """`if_true(*operands)` if the one-element bool `pred` is true, or else `if_false(*operands)`.

    Both are traced, and must return the same structure, shapes and types. Only the chosen one is
    computed, so the other's NaN or bad index does no harm, in the gradient either.
    """
    require_callable("cond", if_true, if_false)
    test = predicate("cond", "pred", pred, device_of(operands))

    def call(branch: Callable[..., R]) -> Leaves:
        # Each gets lists and dicts of its own, since it may change them.
        own = tree.map_leaves(operands, as_operand, tree.Branch)
        return Leaves(branch(*own), "result", test.device)

    def as_operand(_: str, x: Any) -> Any:
        return creation.tensor(x, device=test.device) if isinstance(x, np.ndarray) else x

    branches = [functools.partial(call, branch) for branch in (if_true, if_false)]
    result: R = (_in_python if tracing.thread.trace is None else _traced)(test, branches)
    return result


def require_callable(name: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise ArgumentTypeError(f"{name}: expected a function, got {type(function).__name__}.")


def predicate(name: str, role: str, value: object, device: str | None) -> Tensor:
    if isinstance(value, bool | np.bool_ | np.ndarray):
        value = creation.tensor(value, device=device)
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(
            f"{name}: {role} must be a bool tensor, got {type(value).__name__}."
        )
    if value.dtype is not dtypes.bool_:
        raise DTypeError(
            f"{name}: {role} must be a bool, got {value.dtype}. Compare it, as x != 0."
        )
    if value.size != 1:
        raise ShapeError(
            f"{name}: {role} must have one element, got shape {value.shape}. Reduce it with "
            ".any() or .all(), or choose for each element with singe.where or singe.vmap."
        )
    return value.reshape(())


def _in_python(test: Tensor, branches: Sequence[Callable[[], Leaves]]) -> Any:
    side = 0 if test else 1
    born = tape.next_serial()
    chosen = other = branches[side]()
    calls = engine.thread.backward_calls
    # The other is traced only to be compared. It need not be traceable, or valid for this data.
    with contextlib.suppress(Exception), new_trace("cond", [test]).recording():
        other = branches[1 - side]()
    engine.thread.backward_calls = calls
    first, second = (other, chosen) if side else (chosen, other)
    places = first.places_in(second, _MISMATCH)
    results = list(chosen.tensors)
    for n, (place, dtype) in enumerate(zip(places, _dtypes(first, second, places), strict=True)):
        own = place if side else n
        if own in chosen.weak:
            results[own] = strong(results[own], dtype)
        if other is not chosen and own not in chosen.held:
            results[own] = _with_zero_gradients(
                results[own], other.tensors[n if side else place], born
            )
    return chosen.rebuild(results)


def _with_zero_gradients(y: Tensor, unchosen: Tensor, born: int) -> Tensor:
    """As in a program, what only the other branch uses gets zeros, and not no gradient."""
    if unchosen is y or unchosen._node is None:
        return y
    history = engine.reachable([unchosen._node], lambda node: node.serial < born)
    zero = tape.Zero(y.device)
    edges = [tape.Edge(x, lambda _: zero, []) for x in history if x.serial < born]
    if not edges:
        return y
    result = tape.taped(y.detach(), *tape.identity_edges(y), *edges)
    assert result._node is not None
    # Likewise, a table that only the other branch looks up is sparse, with no row used.
    inside = [node for node in history if node.serial >= born]
    dense = used_rows.dense_keys(inside, filter(None, (y._node, unchosen._node)))
    result._node.dense_keys = lambda: dense
    result._node.updates = [
        effects.neutral(u) for u in engine.state_updates(inside) if u.counts_rows
    ]
    return result


def _dtypes(first: Leaves, second: Leaves, places: Sequence[int]) -> list[dtypes.DType]:
    """The type of each result, once the branches are known to agree."""
    found = []
    for n, place in enumerate(places):
        a, b = first.tensors[n], second.tensors[place]
        if n in first.weak and fits(a, b.dtype):
            a = b if a.shape == b.shape else a
        elif place in second.weak and fits(b, a.dtype):
            b = a if a.shape == b.shape else b
        _MISMATCH.require_alike(first.label(n), a, b)
        keys = {x._metadata()[0] for x in (a, b)}
        if n in first.held and len(keys) > 1 and any(_is_trained(x) for x in (a, b)):
            raise ArgumentTypeError(
                f"cond: {first.label(n)} is a different parameter in each branch, so its gradient "
                "would have no owner. Call the models inside the branches, or use .valid() copies."
            )
        found.append(dtypes.default_float() if type(a) is type(b) is RuntimeFloat else a.dtype)
    return found


def _is_trained(x: Tensor) -> bool:
    return x.tracked and type(x) is not Tensor and not x._holds_history


def _traced(test: Tensor, branches: Sequence[Callable[[], Leaves]]) -> Any:
    trace, bodies, returned = current_trace(), list[Body](), list[Leaves]()
    for branch in branches:
        bodies.append(Body("cond"))
        returned.append(bodies[-1].call(branch))
    first, second = returned
    places = first.places_in(second, _MISMATCH)
    kinds, others = _dtypes(first, second, places), second.results()
    sides = []
    for body, tensors in zip(bodies, (first.results(), [others[n] for n in places]), strict=True):
        with body.trace.recording():
            typed = (
                x if x.dtype is t and type(x) is not RuntimeFloat else strong(x, t)
                for x, t in zip(tensors, kinds, strict=True)
            )
            sides.append(_Side(body, list(typed)))
    likes = [b if b._holds_history else a for a, b in zip(*(s.outputs for s in sides), strict=True)]

    updates = [(side, pair) for side in sides for pair in effects.updates_of(*side)]
    for side in sides:
        for owner, (update, _) in updates:
            side.outputs.extend((update if owner is side else effects.neutral(update)).tensors())
    is_counted = len({b.trace.draws for b in bodies}) == 1
    is_counted &= not any(body.trace.has_moved_stream for body in bodies)
    for body, outputs in sides:
        if body.trace.has_drawn or not is_counted:
            effects.share_stream(body)
        if not is_counted:
            outputs.append(effects.stream_position(body.trace))

    results = _TracedBranch(test, sides).run()
    if is_counted:
        trace.draws += bodies[0].trace.draws
    else:
        trace.move_stream(results.pop()._data)
    terms = iter(results[len(likes) :])
    carried = [(update.with_tensors(terms), found) for _, (update, found) in updates]
    results = tape.with_shared_updates(results[: len(likes)], carried)
    # What both branches pass on stays itself: two copies of a parameter must hold one value.
    pairs = zip(first.tensors, (second.tensors[n] for n in places), strict=True)
    return first.rebuild(
        [
            a if a is b else rebuilt(like, y)
            for (a, b), like, y in zip(pairs, likes, results, strict=True)
        ]
    )


class _Side(NamedTuple):
    body: Body
    outputs: list[Tensor]


class _TracedBranch(NamedTuple):
    test: Tensor
    sides: list[_Side]

    def run(self) -> list[Tensor]:
        failures = Failures([])
        roots = [body.nodes(failures.outputs_of(body) + outputs) for body, outputs in self.sides]
        captured = [side.body.captured(own) for side, own in zip(self.sides, roots, strict=True)]
        graphs = (
            Graph(
                tuple(
                    x.inside if theirs is own else input_like(x.inside)
                    for theirs in captured
                    for x in theirs
                ),
                tuple(outputs),
            )
            for own, outputs in zip(captured, roots, strict=True)
        )
        (test,) = dispatch.nodes_of("cond", [self.test])
        operands = [x.outside for own in captured for x in own]
        node = branch_node(test, operands, graphs, current_trace().origin)
        code, witness, *results = results_in_trace(results_of(node))
        failures.report(code, witness)
        return on_tape(results, self.sides, [], self._gradients)

    def _gradients(self, grads: PartialGradients, create_graph: bool) -> dict[TapeNode, Tensor]:
        """Each branch of the gradient computes again what it needs of the forward one."""
        found = [
            body.pullback([(outputs[n], body.bound(grads[n])) for n in sorted(grads)], create_graph)
            for body, outputs in self.sides
        ]
        ends = list(found[0] | found[1])
        sides = [
            _Side(body, [own[end] if end in own else body.zeros_like(end) for end in ends])
            for (body, _), own in zip(self.sides, found, strict=True)
        ]
        return dict(zip(ends, _TracedBranch(self.test, sides).run(), strict=True))
