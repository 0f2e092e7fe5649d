"""What `scan` and `vmap` share: giving a body one item of each operand, and stacking results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from singe.core import tree
from singe.core.errors import ShapeError
from singe.core.ids import ParamId
from singe.graph.free_sizes import same
from singe.graph.residuals import accumulated
from singe.tensor import dispatch
from singe.tensor.autodiff import engine, used_rows
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Tensor
from singe.tensor.ops import manipulation, movement
from singe.tensor.tape import StateUpdate
from singe.transforms.bodies import effects
from singe.transforms.bodies.body import Body, Input
from singe.transforms.bodies.interpreting import in_a_trace
from singe.transforms.bodies.leaves import Leaves
from singe.transforms.bodies.scanning import TracedLoop

Axes = Mapping[int, int]
"""By its place among the leaves, the axis along which each tensor is taken apart."""


def common_size(name: str, leaves: Leaves, axes: Axes, stated: Any = None) -> Any:
    """The number of items, which is None if nothing says it. Shared leaves are broadcast to it."""
    size, first = stated, None
    for place, axis in axes.items():
        x, label = leaves.tensors[place], leaves.label(place)
        if not -x.ndim <= axis < x.ndim:
            raise ShapeError(f"{name}: {label} has shape {x.shape}, and so no axis {axis}.")
        if size is None:
            size, first = x.shape[axis], (label, axis)
        elif leaves.is_shareable(place) and same((x.shape[axis],), (1,)):
            shape = list(x.shape)
            shape[axis] = size
            leaves.tensors[place] = movement.broadcast_to(x, tuple(shape))
        elif x.shape[axis] != size:
            # Only now, since writing out a free size pins it.
            source = (
                f"{first[0]} has {size} along axis {first[1]}" if first else f"length is {size}"
            )
            raise ShapeError(
                f"{name}: {label} has {x.shape[axis]} items along axis {axis}, but {source}."
            )
    return size


def stand_ins(body: Body, leaves: Leaves, axes: Axes) -> tuple[Any, list[Input]]:
    """The nested value with one item in the place of each of those tensors, and the inputs."""
    given, inputs = list(leaves.tensors), []
    for place, axis in axes.items():
        x, cut, behind = leaves.tensors[place], None, None
        if x._node is not None:
            cut = (
                f"inside {body.name}, gradients cannot reach what {leaves.label(place)} was "
                "computed from. Compute it inside the function, or detach() it."
            )
            behind = {key for node in engine.reachable(x._node.parents) if (key := node.key)}
        outer = manipulation.moveaxis(x, axis, 0)
        given[place], inner = body.stand_in(x, outer.shape[1:], cut, behind)
        if outer._node and outer._node is not x._node and _key_of(inner) == _key_of(x):
            outer._node.dense_keys = tuple  # the body says how it uses its item
        inputs.append(Input(outer, inner))
    return leaves.rebuild(given), inputs


def _key_of(x: Tensor) -> ParamId | None:
    return x._node.key if x._node else None


def axes_by_key(leaves: Leaves, axes: Axes) -> dict[ParamId | None, int]:
    return {leaves.tensors[place]._metadata()[0]: axis for place, axis in axes.items()}


def of_all_items(
    stacked: StateUpdate, axes: Mapping[ParamId | None, int], *, reverse: bool = False
) -> StateUpdate:
    """One update for those of all the items. State that they share gets them in turn."""
    if stacked.key in axes:
        moved = (manipulation.moveaxis(x, 0, axes[stacked.key]) for x in stacked.tensors())
        return stacked.with_tensors(moved)
    if stacked.counts_rows:
        return used_rows.as_update(stacked.key, stacked.add.sum(axis=0))
    stacks = stacked.tensors()

    def total() -> list[Tensor]:
        body = Body("scan")
        rows = [Input(x, body.input(x.shape[1:], x.dtype)) for x in stacks]
        loop = TracedLoop(body, [], rows, [], stacks[0].shape[0], reverse)
        carry_update(loop, stacked.with_tensors(x.inner for x in rows))
        return loop.run()

    return stacked.with_tensors(iter(in_a_trace("scan", total, stacks)))


def input_like(body: Body, update: StateUpdate) -> StateUpdate:
    return update.with_tensors(body.input(x.shape, x.dtype) for x in update.tensors())


def carry_update(loop: TracedLoop, update: StateUpdate) -> None:
    """Let a loop compose the updates of its iterations."""
    so_far = input_like(loop.body, update)
    carry_tensors(loop, so_far, loop.body.call(effects.composed, so_far, update))


def carry_counts(loop: TracedLoop, update: StateUpdate) -> None:
    """As `carry_update` for counts of rows, of which an iteration then touches only its own."""
    so_far = input_like(loop.body, update)
    total = accumulated(so_far.add._data, loop.body.nodes([update.add])[0])
    carry_tensors(loop, so_far, so_far._replace(add=dispatch.traced(loop.body.trace, total)))


def carry_tensors(loop: TracedLoop, inner: StateUpdate, following: StateUpdate) -> None:
    stages = effects.neutral(inner), inner, following
    for carry in zip(*(stage.tensors() for stage in stages), strict=True):
        loop.carry(*carry)


def with_whole_updates(
    stacked: Any, axes: Mapping[ParamId | None, int], *, reverse: bool = False
) -> Any:
    """Stacked results, in which `Gradients` hold updates that fit the state."""

    def change(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, Gradients) or not leaf._updates:
            return leaf
        updates = (of_all_items(update, axes, reverse=reverse) for update in leaf._updates)
        return Gradients(leaf._grads, tuple(updates))

    return tree.map_leaves(effects.with_merged_updates(stacked), change, tree.Branch)
