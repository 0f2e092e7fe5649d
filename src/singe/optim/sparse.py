"""Applies an elementwise rule to the rows of a table that a batch has used."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from singe.backends import devices
from singe.core import dtypes, tree
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, TraceError
from singe.core.ops import ELEMENTWISE, Op, Shape
from singe.graph import tracing
from singe.graph.rewrite import inline_calls
from singe.optim.rule import Rule
from singe.tensor import dispatch
from singe.tensor.autodiff import used_rows
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, logic

Update = Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]
"""From a parameter, its gradient and its state to the new parameter and state."""


def update_rows(
    update: Update, param: Tensor, grad: Tensor, state: Any, counts: Tensor
) -> tuple[Tensor, Any]:
    """State of another shape than the table's, such as a counter, is updated whole."""
    index = used_rows.candidates(counts)

    def rows(x: Tensor) -> Tensor:
        return x if index is None else along_axis.gather(x, index, 0)

    old = {place: x for place, x in tree.walk((param, state)) if _is_like(x, param)}
    given = {place: rows(x) for place, x in old.items()}
    is_used = rows(counts) != 0

    def merged(place: str, new: Any) -> Any:
        if place not in old:
            return new
        new = logic.where(is_used, new, given[place])
        whole = old[place].astype(new.dtype)
        return new if index is None else along_axis.scatter(whole, index, new, 0)

    values, kept = tree.map_leaves((param, state), given.get)
    result: tuple[Tensor, Any] = tree.map_leaves(update(values, rows(grad), kept), merged)
    return result


def require_elementwise(rule: Rule, path: str, param: Tensor) -> None:
    dtype = dtypes.widened(param.dtype)
    if not _is_elementwise(rule._with_lr(0.0), param.device, param.shape, dtype):
        raise ArgumentError(
            f"step: {path} has a sparse gradient, which needs an elementwise rule, and "
            f"{type(rule).__name__} is not one. Leave out sparse=True, or give the table other "
            f"settings: with Muon, groups={{{path!r}: {{'adamw': True}}}}."
        )


@functools.lru_cache(maxsize=64)
def _is_elementwise(rule: Rule, device: str, shape: Shape, dtype: DType) -> bool:
    """A rule that reads values cannot be traced, and is taken at its word."""
    backend = devices.backend_of(device)
    trace, sources = tracing.Trace(backend), []

    def stand_in(_: str, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        sources.append(trace.input(x.shape, x.dtype))
        return dispatch.traced(trace, sources[-1])

    with contextlib.suppress(TraceError), trace.recording():
        table, scalar = (dispatch.constant(backend, 0, dtype, own) for own in (shape, ()))
        given = table, table, rule.init_state(table), scalar, scalar.astype(dtypes.int64)
        param, grad, state, lr, step = tree.map_leaves(given, stand_in)
        result = rule.update(param, grad, state, lr=lr, step=step)
        outputs = [x for _, x in tree.walk(result) if isinstance(x, Tensor)]
        graph = inline_calls(trace.graph(sources, dispatch.nodes_of("step", outputs)))
        varying = {x for x in sources if x.size != 1}
        if any(x.shape != shape for x in varying):
            return False
        for node in graph.nodes():
            if not varying.isdisjoint(node.inputs):
                keeps_places = node.op in ELEMENTWISE or node.op in (Op.RESHAPE, Op.BROADCAST)
                if not keeps_places or node.shape != shape:
                    return False
                varying.add(node)
    return True


def _is_like(x: object, param: Tensor) -> bool:
    return isinstance(x, Tensor) and x.shape == param.shape
