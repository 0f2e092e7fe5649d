"""What a body does besides computing, as values: checks, random draws and state updates."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from singe.core import dtypes, tree
from singe.core.ids import ParamId
from singe.graph.tracing import Trace
from singe.tensor import dispatch
from singe.tensor.autodiff import engine
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Tensor
from singe.tensor.ops import arithmetic, creation, logic
from singe.tensor.ops.along_axis import ItemError, require_none
from singe.tensor.tape import StateUpdate
from singe.transforms.bodies.body import Body, current_trace
from singe.transforms.bodies.leaves import has_history

Carried = list[tuple[StateUpdate, set[int]]]
"""Each update, with the positions of the outputs that carry it."""


# Checks.


class Failures(NamedTuple):
    """The checks of one or more bodies. A body reports the first that fails, and its witness."""

    errors: list[Callable[[int], Exception]]

    def outputs_of(self, body: Body) -> list[Tensor]:
        """Take over a body's checks. The code is 0, or one more than the number of the error."""
        trace = body.trace
        checks = [check for check in trace.take_checks() if check.error is not _reported_earlier]
        numbered = list(enumerate(checks, len(self.errors) + 1))
        self.errors.extend(check.error for check in checks)
        with trace.recording():
            code = witness = creation.zeros((), dtype=dtypes.int64)
            for number, check in reversed(numbered):
                failed, value = (dispatch.traced(trace, x).reshape(()) for x in check[:2])
                code = logic.where(failed, number, code)
                witness = logic.where(failed, value.astype(dtypes.int64), witness)
        return [code, witness]

    def report(self, code: Tensor, witness: Tensor) -> None:
        """Make the checks again outside, from a body's outputs."""
        for number, error in enumerate(self.errors, 1):
            if code.ndim and isinstance(error, ItemError):
                error.require_none(code == number, witness)
            else:
                require_none(code == number, witness, error)


def earlier_failure(body: Body) -> Tensor:
    """An input for whether an earlier iteration has failed, which `unless_failed` then heeds."""
    failed = body.input((), dtypes.bool_)
    body.trace.check(failed._data, failed._data, _reported_earlier)
    return failed


def _reported_earlier(_: int) -> Exception:
    return AssertionError("the loop raises the error of the iteration that failed")


def unless_failed(go: Tensor) -> Tensor:
    """False after a check has failed, since a loop may never end on the wrong values."""
    for trace, check in current_trace().enclosing_checks():
        go = go & ~dispatch.traced(trace, check.failed).reshape(())
    return go


# Random draws.


def stream_position(trace: Trace) -> Tensor:
    with trace.recording():
        return dispatch.traced(trace, trace.stream[1]) + trace.draws


def share_seed(body: Body) -> None:
    trace = current_trace()
    body.bound(dispatch.traced(trace, trace.stream[0]), body.trace.stream_inputs[0])


def share_stream(body: Body) -> None:
    """Let a body that runs at most once draw from where the enclosing trace has got to."""
    share_seed(body)
    body.bound(stream_position(current_trace()), body.trace.stream_inputs[1])


# State updates.


def updates_of(body: Body, outputs: Sequence[Tensor]) -> Carried:
    """Each update of an average gets a count of its terms."""
    tracked = {position: y for position, y in enumerate(outputs) if has_history(y)}
    with body.trace.recording():
        return [(counted(u), found) for u, found in engine.carried_updates(tracked, body.is_end)]


def counted(update: StateUpdate) -> StateUpdate:
    if update.averages and update.terms is None:
        return update._replace(terms=creation.ones_like(update.scale))
    return update


def one_for_each_state(updates: Iterable[tuple[StateUpdate, set[int]]]) -> Carried:
    by_key: dict[ParamId, Carried] = {}
    for pair in updates:
        by_key.setdefault(pair[0].key, []).append(pair)
    return [
        (functools.reduce(composed, [u for u, _ in own]), set().union(*(found for _, found in own)))
        for own in by_key.values()
    ]


def with_merged_updates(value: Any) -> Any:
    """The value with one update for each state in its `Gradients`, so that sums keep their form."""

    def change(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, Gradients) or not leaf._updates:
            return leaf
        merged = one_for_each_state((counted(update), set[int]()) for update in leaf._updates)
        return Gradients(leaf._grads, tuple(update for update, _ in merged))

    return tree.map_leaves(value, change, tree.Branch)


def neutral(like: StateUpdate) -> StateUpdate:
    """The update that changes nothing."""
    numbers = zip(like.tensors(), (1, 0, 0), strict=False)
    return like.with_tensors(
        creation.full(x.shape, number, dtype=x.dtype, device=x.device) for x, number in numbers
    )


def composed(first: StateUpdate, second: StateUpdate) -> StateUpdate:
    """One update that does what these do in turn."""
    if first.counts_rows:
        return first._replace(add=first.add + second.add)
    if first.terms is None or second.terms is None:
        add = second.scale * first.add + second.add
        return first._replace(scale=second.scale * first.scale, add=add)
    terms = first.terms + second.terms
    share = second.terms / arithmetic.maximum(terms, 1)
    pairs = zip(first.tensors()[:2], second.tensors(), strict=False)
    return first.with_tensors(iter([*(a + share * (b - a) for a, b in pairs), terms]))
