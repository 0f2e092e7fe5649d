"""The backward pass over the tape."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from singe.core.callsite import warn
from singe.core.errors import ArgumentTypeError, GradientError, ShapeError
from singe.core.ids import ParamId
from singe.core.keywords import explain_keywords
from singe.graph import tracing
from singe.graph.free_sizes import same
from singe.tensor import checks, dispatch, tape
from singe.tensor.autodiff import free_graph, used_rows
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, creation, movement, reduction, slice_gradients
from singe.tensor.tape import (
    CustomNode,
    CutHistory,
    LostHistory,
    PartialGradients,
    StateUpdate,
    TapeNode,
    Zero,
)


class _BackwardState(threading.local):
    backward_calls = 0
    """Counts calls without `create_graph`. After one, a compiled function untracks results."""
    is_differentiating = False
    """Set inside `jvp` and `jacobian`, where every gradient must be differentiable."""
    is_propagating = False
    """Set while gradient rules run."""


thread = _BackwardState()


def backward(y: Tensor, grad: Tensor | None, create_graph: bool) -> Gradients:
    create_graph |= thread.is_differentiating
    root, seed = _start("backward", y, grad, create_graph)
    nodes = reachable([root])
    leaves = [node for node in nodes if node.key is not None]
    if cuts := [node for node in nodes if type(node) is CutHistory]:
        leaves = _unhidden(root, leaves, cuts)
    _require_history("backward", nodes)
    if any(node.key is None and node.values is not None for node in nodes):
        warn(
            "backward: an argument of this compiled function was computed from tracked tensors, "
            "which get no gradient through it. Compute it inside the function, or detach() it."
        )
    if not leaves:
        raise _untracked("backward")
    found = propagate(nodes, [(root, seed)], leaves, create_graph)
    if create_graph:
        own = {node.key: node for node in leaves}
        grads = {key: _differentiable(g, own[key], nodes) for key, g in _by_key(found).items()}
        return Gradients(grads, _updates_for(nodes, root))
    thread.backward_calls += 1
    return Gradients(_by_key(found), _updates_for(nodes, root), free_graph.losses_among(nodes))


@explain_keywords
def grad(y: Tensor, x: Tensor, *, create_graph: bool = False) -> Tensor:
    """The derivative of the one-element `y` with respect to the tracked tensor `x`.

    With `create_graph` the result can be differentiated again.
    """
    if isinstance(x, list | tuple | dict):
        raise ArgumentTypeError("grad: x is one tensor. For several, use y.backward()[x] for each.")
    checks.tensors("grad", y, x)
    create_graph |= thread.is_differentiating
    root, seed = _start("grad", y, None, create_graph)
    target = x._node
    if target is None:
        raise GradientError("grad: x is not tracked. Compute y from x.require_grad().")
    nodes = reachable([root])
    copies = [n for n in nodes if n is target or (n.key is not None and n.key == target.key)]
    for node in nodes:
        if type(node) is CutHistory and node.hides(target):
            raise GradientError(f"grad: {node.reason}")
    # x may be in a history that jit cut off
    if type(x) is not Tensor and type(target) is not LostHistory:
        _require_history("grad", nodes)
    found = propagate(nodes, [(root, seed)], copies, create_graph)
    if found:
        result = found[target] if target.key is None else _by_key(found)[target.key]
    elif any(node.is_higher_order and node.key is None for node in nodes):
        result = creation.zeros_like(x)  # y came from a gradient, which may not depend on x
    else:
        raise GradientError("grad: y was not computed from x.")
    return _differentiable(result, target, nodes) if create_graph else result


def _differentiable(grad: Tensor, target: TapeNode, nodes: list[TapeNode]) -> Tensor:
    """Put a gradient on the tape, even if it is constant or doesn't depend on `target`."""
    sources = [target] if grad.tracked else nodes
    return tape.differentiable_gradient(grad, [n for n in sources if n.values is not None])


def _unhidden(root: TapeNode, leaves: list[TapeNode], cuts: list[CutHistory]) -> list[TapeNode]:
    """The leaves whose whole gradient can be found.

    A history may be cut only behind a tensor that has a gradient of its own to give.
    """
    for node in reachable([root], lambda node: node.key is not None):
        if type(node) is CutHistory and node.behind != set():
            raise GradientError(f"backward: {node.reason}")
    return [leaf for leaf in leaves if not any(cut.hides(leaf) for cut in cuts)]


def _require_history(name: str, nodes: list[TapeNode]) -> None:
    if LostHistory in map(type, nodes):
        raise GradientError(
            f"{name}: this model came from with_params outside a compiled function, and gradients "
            "taken inside one cannot reach what its parameters were computed from. Call "
            "with_params inside the function, or backward outside it. To let the history go, use "
            "model.map(lambda _, p: p.detach())."
        )


def reachable(
    roots: Iterable[TapeNode], is_boundary: Callable[[TapeNode], bool] = lambda _: False
) -> list[TapeNode]:
    """The roots and their ancestors, oldest first. The search stops at boundary nodes."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if node.is_freed:
            raise GradientError(
                "backward: this depends on the loss of an update that is long past, whose history "
                "has been freed. Compute it again, or detach() it."
            )
        for parent in () if is_boundary(node) else node.parents:
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return sorted(seen, key=operator.attrgetter("serial"))


def state_updates(nodes: Iterable[TapeNode]) -> tuple[StateUpdate, ...]:
    return tuple(update for node in nodes for update in node.updates)


def _updates_for(nodes: list[TapeNode], root: TapeNode) -> tuple[StateUpdate, ...]:
    """Without the used rows of a table that has any other use, which makes its gradient dense."""
    updates = state_updates(nodes)
    if not any(update.counts_rows for update in updates):
        return updates
    dense = used_rows.dense_keys(nodes, [root])
    return tuple(x for x in updates if not (x.counts_rows and x.key in dense))


def carried_updates(
    outputs: Mapping[int, Tensor], is_end: Callable[[TapeNode], bool]
) -> list[tuple[StateUpdate, set[int]]]:
    """The state updates on this side of the ends, in order, with the outputs that carry each."""
    roots = {position: y._node for position, y in outputs.items() if y._node}
    nodes = reachable(roots.values(), is_end)
    carriers = {node: set[int]() for node in nodes if node.updates and not is_end(node)}
    for position, root in roots.items() if carriers else ():
        for node in carriers.keys() & reachable([root], is_end):
            carriers[node].add(position)
    return [(update, found) for node, found in carriers.items() for update in node.updates]


def propagate(
    nodes: list[TapeNode],
    seeds: Iterable[tuple[TapeNode, Tensor]],
    targets: Iterable[TapeNode],
    create_graph: bool,
    *,
    through_targets: bool = True,
) -> dict[TapeNode, Tensor]:
    """Backpropagate from the seeds to the targets. `nodes` must be ordered oldest first."""
    walk = functools.partial(_propagate, nodes, seeds, set(targets), create_graph, through_targets)
    outer, thread.is_propagating = thread.is_propagating, True
    autocast = tracing.thread.autocast
    try:
        if tracing.thread.trace is None:
            return walk()
        tracing.thread.trace.note_propagation()
        return tracing.unwatched(walk, [node for node in nodes if type(node) is CustomNode])
    finally:
        thread.is_propagating, tracing.thread.autocast = outer, autocast


def _propagate(
    nodes: list[TapeNode],
    seeds: Iterable[tuple[TapeNode, Tensor]],
    ends: set[TapeNode],
    create_graph: bool,
    through_targets: bool,
) -> dict[TapeNode, Tensor]:
    useful = set(ends)
    for node in nodes:
        if not useful.isdisjoint(node.parents):
            useful.add(node)

    pending: dict[TapeNode, Any] = {}
    for node, seed in seeds:
        _accumulate(pending, node, seed)
    slices: dict[TapeNode, list[slice_gradients.SliceGradient]] = {}
    zeros: dict[TapeNode, Zero] = {}
    found, outer, is_traced = {}, tracing.origin(), tracing.thread.trace is not None
    for node in reversed(nodes):
        if is_traced:
            tracing.attribute(node.layer, "backward")
        if node in slices:
            _accumulate(pending, node, slice_gradients.total(slices.pop(node), node.shape))
        total = pending.pop(node, None)
        if total is None:
            if zero := zeros.get(node):
                if node in ends:
                    found[node] = creation.zeros(node.shape, dtype=node.dtype, device=zero.device)
                if through_targets or node not in ends:
                    zeros.update(dict.fromkeys(node.parents, zero))
            continue
        if node in ends:
            found[node] = total
        if through_targets or node not in ends:
            tracing.thread.autocast = node.autocast
            for parent, gradient in node.backward(total, useful.__contains__, create_graph):
                if isinstance(gradient, slice_gradients.SliceGradient):
                    slices.setdefault(parent, []).append(gradient)
                elif type(gradient) is Zero:
                    zeros[parent] = gradient
                else:
                    _accumulate(pending, parent, gradient)
    tracing.attribute(*outer)
    return found


def _accumulate(pending: dict[TapeNode, Any], node: TapeNode, gradient: Any) -> None:
    if isinstance(gradient, PartialGradients):
        pending.setdefault(node, PartialGradients()).update(gradient)
        return
    if not same(gradient._shape, node.shape):
        # The one place where broadcasts are undone.
        whole = gradient._shape
        sizes = checks.padded(node.shape, len(whole))
        axes = [axis for axis, size in enumerate(sizes) if not same(size, whole[axis])]
        gradient = movement.reshaped(reduction.sum(gradient, axis=axes), node.shape)
    if gradient._dtype is not node.dtype:
        gradient = conversion.astype(gradient, node.dtype)
    pending[node] = pending[node] + gradient if node in pending else gradient


def _by_key(found: dict[TapeNode, Tensor]) -> dict[ParamId, Tensor]:
    totals: dict[ParamId, Tensor] = {}
    values: dict[ParamId, int] = {}
    for node, gradient in reversed(found.items()):
        assert node.key is not None
        identity = tracing.identity(node.values)
        if values.setdefault(node.key, identity) != identity:
            raise GradientError(
                f"backward: two different values of one parameter, of shape {node.shape}, were "
                "used. Call .valid() on the copy that isn't being trained (a target network), "
                "or .clone() to give it ids of its own."
            )
        totals[node.key] = totals[node.key] + gradient if node.key in totals else gradient
    return totals


def _start(
    name: str, y: Tensor, grad: Tensor | None, create_graph: bool
) -> tuple[TapeNode, Tensor]:
    if y._node is None:
        raise _untracked(name)
    if grad is None:
        if y.size != 1:
            raise ShapeError(
                f"{name}: the result has shape {y.shape}, not one element. "
                "Reduce it with .sum() or .mean(), or call y.backward(grad)."
            )
        return y._node, creation.ones_like(y)
    checks.tensors(name, grad)
    dispatch.locate(name, (y, grad))
    if grad.shape != y.shape:
        raise ShapeError(f"{name}: grad has shape {grad.shape}, but the result has {y.shape}.")
    return y._node, grad if create_graph else grad.detach()


def _untracked(name: str) -> GradientError:
    return GradientError(
        f"{name}: nothing that this tensor came from is tracked. Use a model in training mode "
        "(not .valid() or frozen), or x.require_grad(). A compiled function that calls backward "
        "returns untracked results."
    )
