"""`vmap`, which applies a function to each item of a batch at once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from singe.core import dtypes, tree
from singe.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from singe.tensor import dispatch, tape
from singe.tensor.autodiff import used_rows
from singe.tensor.base import RuntimeFloat
from singe.tensor.ops import creation, manipulation
from singe.tensor.random import stream
from singe.transforms.bodies import effects, items
from singe.transforms.bodies.body import Body, Input
from singe.transforms.bodies.inlining import Inlined
from singe.transforms.bodies.interpreting import in_a_trace
from singe.transforms.bodies.leaves import Leaves, Path, rebuilt
from singe.transforms.bodies.mapping import TracedMap
from singe.transforms.cond import require_callable


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `f` to each item along an axis, and stacks the results.

    `in_axes` is the axis for all arguments, or a tuple with one for each positional argument. None
    shares an argument among the items, and a nested argument may have axes nested alike. Keyword
    arguments use axis 0. `out_axes` says in the same way where the results have their items.
    Each item has its own random draws.
    """
    require_callable("vmap", f)
    if tree.split(in_axes) and not isinstance(in_axes, tuple | list):
        raise ArgumentTypeError(
            f"vmap: in_axes is an int, None or a tuple with an entry for each argument, not a "
            f"{type(in_axes).__name__}. For one nested argument, use in_axes=(axes,)."
        )
    for role, given in (("in_axes", in_axes), ("out_axes", out_axes)):
        for _, axis in tree.walk(given):
            if axis is not None and (not isinstance(axis, int) or isinstance(axis, bool)):
                raise ArgumentTypeError(f"vmap: {role} holds ints and None, not {axis!r:.60}.")

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(_traced, f, in_axes, out_axes, args, kwargs)
        return in_a_trace("vmap", call, [args, kwargs])

    return mapped


def _traced(
    f: Callable[..., Any],
    in_axes: Any,
    out_axes: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if tree.split(in_axes) and len(in_axes) != len(args):
        raise ArgumentError(
            f"vmap: in_axes has {len(in_axes)} entries, but the call has {len(args)} positional "
            "arguments."
        )
    names = _argument_names(f, len(args), kwargs)
    own = list(in_axes) if tree.split(in_axes) else [in_axes] * len(args)
    arguments = dict(zip(names, args, strict=True)) | kwargs
    wanted = dict(zip(names, own, strict=True)) | dict.fromkeys(kwargs, 0)
    # A shared argument is passed on as it is.
    leaves = Leaves(
        {k: x for k, x in arguments.items() if wanted[k] is not None}, "", numbers=False
    )
    axes = {
        place: axis
        for place, axis in enumerate(_axes("in_axes", wanted, arguments, leaves))
        if axis is not None and type(leaves.tensors[place]) is not RuntimeFloat
    }
    size = items.common_size("vmap", leaves, axes)
    if size is None:
        raise ArgumentError("vmap: no argument is a tensor with an axis to map over.")

    body = Body("vmap")
    given, mapped = items.stand_ins(body, leaves, axes)
    arguments |= given
    returned = body.call(
        f, *(arguments.pop(name) for name in names), **{k: arguments[k] for k in kwargs}
    )
    results = body.call(Leaves, returned, "result")
    outputs = body.call(results.strong_results)
    updates = body.call(effects.one_for_each_state, effects.updates_of(body, outputs))
    if body.trace.has_drawn:
        mapped.append(_own_streams(body, size))
    own_axes = items.axes_by_key(leaves, axes)
    # A shared table's counts of rows are summed, so that they are never held for each item.
    counts = [pair for pair in updates if pair[0].counts_rows and pair[0].key not in own_axes]
    updates = [pair for pair in updates if not pair[0].counts_rows or pair[0].key in own_axes]
    terms = [x for update, _ in updates for x in update.tensors()]
    traced = TracedMap(body, size, mapped, outputs + terms, [update.add for update, _ in counts])
    stacks = traced.run()

    stacked = iter(stacks[len(outputs) :])
    whole = [(items.of_all_items(u.with_tensors(stacked), own_axes), found) for u, found in updates]
    whole += [(used_rows.as_update(u.key, next(stacked)), found) for u, found in counts]
    stacks = tape.with_shared_updates(stacks[: len(outputs)], whole)
    for n, axis in enumerate(_axes("out_axes", out_axes, returned, results)):
        label, rank = results.label(n), stacks[n].ndim
        if axis is None and traced.varies[n]:
            raise ArgumentError(f"vmap: {label} differs between the items, but its axis is None.")
        if axis is not None and not -rank <= axis < rank:
            raise ShapeError(f"vmap: {label} has shape {stacks[n].shape}, and so no axis {axis}.")
        if axis is not None:
            stacks[n] = manipulation.moveaxis(stacks[n], 0, axis)
        else:
            stacks[n] = stacks[n][0] if size else Inlined(body, [outputs[n]]).run()[0]
    return items.with_whole_updates(results.rebuild(list(map(rebuilt, outputs, stacks))), own_axes)


def _own_streams(body: Body, size: int) -> Input:
    """One draw gives each item a seed."""
    words = stream.draw_bits((size, 2), None).astype(dtypes.int64)
    seed, position = body.trace.stream_inputs
    body.bound(creation.zeros((), dtype=dtypes.int64), position)
    return Input((words[:, 0] << 32) ^ words[:, 1], dispatch.traced(body.trace, seed))


def _argument_names(f: Callable[..., Any], count: int, keywords: dict[str, Any]) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except ValueError:  # a builtin
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = [] if keywords.keys() & names[:count] else names
    return [*names, *(f"argument {n}" for n in range(len(names), count))][:count]


def _axes(role: str, axes: Any, value: Any, leaves: Leaves) -> list[int | None]:
    """The axis of each tensor, from axes that are nested as the top of the value is."""
    found: dict[Path, int | None] = {}
    pending: list[tuple[Path, Any, Any]] = [((), axes, value)]
    for path, axis, part in pending:
        if (own := tree.split(axis)) is None:
            found[path] = axis
            continue
        form, children = tree.split(part) or (tree.Form(tuple, ()), ())
        keys = form.keys if isinstance(axis, tuple | list) else own[0].keys
        if set(keys) != set(form.keys) or len(own[1]) != len(keys):
            raise ArgumentError(
                f"vmap: {role} has the entries {own[0].keys} for {leaves.label(path)}, which has "
                f"{form.keys or 'none'}."
            )
        parts = dict(zip(form.keys, children, strict=True))
        pending += [((*path, key), x, parts[key]) for key, x in zip(keys, own[1], strict=True)]
    return [
        next(found[path[:n]] for n in range(len(path) + 1) if path[:n] in found)
        for path in leaves.paths
    ]
