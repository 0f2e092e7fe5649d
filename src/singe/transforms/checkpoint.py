"""`checkpoint`, which trades a second forward pass for the memory of intermediate values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from singe.tensor import tape
from singe.transforms.bodies import effects
from singe.transforms.bodies.body import Body, current_trace
from singe.transforms.bodies.inlining import Inlined
from singe.transforms.bodies.interpreting import in_a_trace
from singe.transforms.bodies.leaves import Leaves, rebuilt
from singe.transforms.cond import require_callable

F = TypeVar("F", bound=Callable[..., Any])


def checkpoint(f: F) -> F:
    """`f`, with its intermediate values computed again for the backward pass instead of kept.

    Results, random draws and gradients are the same. A module stays a module of its class, with
    the same paths. `f` is traced, so it can't read a tensor's values.
    """
    require_callable("checkpoint", f)
    if hasattr(type(f), "_checkpointed"):
        return cast(F, cast(Any, f)._checkpointed())

    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(_traced, functools.partial(f, *args, **kwargs))
        return in_a_trace("checkpoint", call, [args, kwargs, getattr(f, "__self__", None)])

    return cast(F, recomputed)


def _traced(function: Callable[[], Any]) -> Any:
    trace, body = current_trace(), Body("checkpoint")
    leaves = body.call(lambda: Leaves(function(), "result", numbers=False))
    outputs = leaves.results()
    updates = effects.updates_of(body, outputs)
    extras = [x for update, _ in updates for x in update.tensors()]
    if body.trace.has_drawn:
        effects.share_stream(body)
        extras.append(effects.stream_position(body.trace))
    results = Inlined(body, outputs + extras).run()
    if body.trace.has_moved_stream:
        trace.move_stream(results[-1]._data)
    else:
        trace.draws += body.trace.draws
    terms = iter(results[len(outputs) :])
    carried = [(update.with_tensors(terms), found) for update, found in updates]
    results = tape.with_shared_updates(results[: len(outputs)], carried)
    return leaves.rebuild(list(map(rebuilt, outputs, results)))
