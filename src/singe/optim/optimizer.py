"""`Optimizer`: a rule with its state, applied to each parameter of a model."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from singe.config import Config
from singe.core import dtypes, tree
from singe.core.callsite import returns_new_value, warn
from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    GradientError,
    ImmutableError,
    ShapeError,
)
from singe.core.frozen import FrozenDict
from singe.core.ids import ParamId
from singe.core.keywords import needs_arguments
from singe.graph import tracing
from singe.module import Module, Param
from singe.module.modes import Mode
from singe.module.traversal import members, rewrite, state_changer
from singe.optim import groups, sparse
from singe.optim.groups import Group
from singe.optim.rule import Rate, Rule
from singe.tensor import checks, dispatch
from singe.tensor.autodiff import free_graph, used_rows
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion, creation, norms
from singe.transforms.jit.flatten import Flattenable, attributes_of

M = TypeVar("M", bound=Module)

_LEAVES = (Tensor, type(None))  # naming them only makes a walk quicker

_PYTORCH_HINTS = {
    "zero_grad": "model, optimizer = optimizer.step(model, loss.backward()): "
    "each backward returns new gradients",
    "param_groups": "the rule's groups= for settings, and a schedule or step(lr=...) for the rate",
    "add_param_group": "optimizer = optimizer.sync(model), and the rule's groups= for settings",
    "state_dict": "singe.to_record(optimizer)",
    "load_state_dict": "optimizer = singe.from_record(record, like=optimizer)",
}


class Entry(NamedTuple):
    """The optimizer's state for one parameter."""

    id: ParamId
    step: Tensor
    state: Any


class Optimizer(Flattenable):
    """An immutable optimizer, made by `rule.init(model)`."""

    rule: Rule
    """The settings that it was made from, or that were loaded with it."""
    updates: Tensor
    """The number of finished steps, which is the schedule's input."""
    state: FrozenDict[str, Entry]
    """Keyed by parameter path, for records and groups. `step` finds an entry by its id."""
    _ties: FrozenDict[str, tuple[str, ...]]
    """All the paths of each tied parameter, keyed by its first path."""
    _has_static_floats = False

    def __init__(self) -> None:
        raise ArgumentTypeError("make an optimizer from a rule: optim.Adam().init(model).")

    @classmethod
    def _start(cls, rule: Rule, model: Module) -> Self:
        _require_module("init", model)
        device = next((param.device for param in model.parameters().values()), None)
        updates = creation.zeros((), dtype=dtypes.int64, device=device)
        return cls._join(FrozenDict(), {"rule": rule, "updates": updates, "state": {}}).sync(model)

    @returns_new_value("optimizer = optimizer.sync(model)")
    def sync(self, model: Module) -> Self:
        """A copy with state for exactly the model's trainable parameters. Old state is kept."""
        _require_module("sync", model)
        paths = _paths_of_parameters(model)
        # A pattern may match frozen parameters, which can be unfrozen later.
        groups.check_patterns(self.rule, [path for tied in paths.values() for path in tied])
        known = {entry.id: path for path, entry in self.state.items()}
        places: dict[ParamId, str] = {}
        state = {}
        for path, param in model.parameters().items():
            if param.frozen:
                continue
            if places.setdefault(param.id, path) != path:
                raise ArgumentError(
                    f"init: {places[param.id]} and {path} are two parameters with one id. Give one "
                    "of them its own with .clone(), or .freeze() the one that isn't trained."
                )
            rule = groups.group_of(self.rule, paths[path]).rule
            state[path] = self._entry_for(param, rule, known.get(param.id))
        ties = FrozenDict({path: tied for path, tied in paths.items() if len(tied) > 1})
        return self._join(ties, {"rule": self.rule, "updates": self.updates, "state": state})

    @returns_new_value("model, optimizer = optimizer.step(model, grads)")
    @needs_arguments("model, optimizer = optimizer.step(model, loss.backward())")
    def step(self, model: M, grads: Gradients, lr: Operand | None = None) -> tuple[M, Self]:
        """Apply one update, and return the new model and the new optimizer.

        The model's running state is updated too. `lr` overrides the rule's rate or schedule. A
        parameter without a gradient is left unchanged.
        """
        return tracing.unwatched(lambda: self._step(model, grads, lr), self.rule)

    def _step(
        self,
        model: M,
        grads: Gradients,
        lr: Operand | None,
        adjust: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[M, Self]:
        """`adjust` changes every group's rate, even that of a group with its own."""
        _require_module("step", model)
        if not isinstance(grads, Gradients):
            raise ArgumentTypeError(f"step: expected loss.backward(), got {type(grads).__name__}.")
        if isinstance(lr, Tensor):
            dispatch.require(~(lr >= 0).all(), self.updates.to(lr.device), _negative_rate)
        elif lr is not None:
            checks.between("step", "lr", lr, 0, math.inf)
        own = self._gradients_of(model, grads)
        counts = grads._row_counts()
        if self.rule.clip_norm is not None:
            measured = used_rows.measured(own, counts)
            clipped = norms.clipped(list(own.values()), self.rule.clip_norm, measured)
            own = dict(zip(own, clipped, strict=True))
        finished = self.updates.to(next(iter(own.values())).device)
        rates = _Rates(finished)

        places = {entry.id: path for path, entry in self.state.items()}
        state = dict(self.state)
        advance, outer = state_changer(grads._updates), tracing.origin()

        def change(path: str, x: Tensor, _: Mode) -> Tensor:
            if not isinstance(x, Param) or x.frozen or x.id not in own:
                return advance(x)
            tracing.attribute(path.rpartition(".")[0] or type(model).__name__, "update")
            place = places[x.id]
            group, grad = self._group_at(place), own[x.id]
            rate = rates.beside(grad, group.rule.lr if lr is None or group.has_own_lr else lr)
            rate = rate if group.lr_scale == 1 else rate * group.lr_scale
            rate = rate if adjust is None else adjust(rate)
            values, state[place] = _update(
                group.rule, path, x, grad, counts.get(x.id), state[place], rate
            )
            tracing.attribute(*outer)
            return x._with_values(values)

        stepped = rewrite(model, change)
        children = {"rule": self.rule, "updates": finished + 1, "state": state}
        following = self._join(self._ties, children)
        recent = attributes_of(self).get("_recent_losses", ())
        attributes_of(following)["_recent_losses"] = free_graph.after_update(recent, grads._losses)
        return stepped, following

    def _group_at(self, path: str) -> Group:
        if not self.rule.groups:
            return Group(self.rule)
        return groups.group_of(self.rule, self._ties.get(path, (path,)))

    def _entry_for(self, param: Param, rule: Rule, old_path: str | None) -> Entry:
        """The parameter's existing entry, or a new one if its shape or group needs other state."""
        state = rule.init_state(conversion.widen(param.detach()))
        if old_path is not None and _outline(self.state[old_path].state) == _outline(state):
            return self.state[old_path]
        return Entry(param.id, creation.zeros((), dtype=dtypes.int64, device=param.device), state)

    def _gradients_of(self, model: Module, grads: Gradients) -> dict[ParamId, Tensor]:
        """The trainable parameters' gradients, on the device and in the dtype of each update."""
        known = {entry.id for entry in self.state.values()}
        trainable = {path: x for path, x in model.parameters().items() if not x.frozen}
        if unknown := [path for path, param in trainable.items() if param.id not in known]:
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise GradientError(
                f"step: the optimizer has no state for {unknown[0]}{more}. Make it from this model "
                "with rule.init(model), or call optimizer.sync(model) after unfreeze or replace."
            )
        if any(grad._node is not None for grad in grads._grads.values()):
            warn(
                "step: these gradients come from create_graph, but a step cuts their history. To "
                "differentiate through an update, use model.with_params. Otherwise step on "
                "grads.map(singe.Tensor.detach)."
            )
        own = {
            param.id: conversion.astype(
                _untracked_on(param.device, grads[param.id]), dtypes.widened(param.dtype)
            )
            for param in trainable.values()
            if param.id in grads
        }
        if not own:
            raise GradientError(
                "step: none of the gradients belongs to a trainable parameter of this model. "
                "Compute the loss with the model that is stepped."
            )
        return own

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise ImmutableError("an optimizer cannot be changed. For another rate, use step(lr=...).")

    def _missing(self, name: str) -> Exception:
        if name in _PYTORCH_HINTS:
            return ImmutableError(f"there is no {name}. Use {_PYTORCH_HINTS[name]}.")
        return super()._missing(name)

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        return self._ties, {"rule": self.rule, "updates": self.updates, "state": self.state}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        self: Self = Flattenable.__new__(cls)
        attributes_of(self).update(children, state=FrozenDict(children["state"]), _ties=fixed)
        return self

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        """If its model was copied earlier in the same call, switch to the copy's new ids."""
        state = {path: e._replace(id=memo.get(e.id, e.id)) for path, e in self.state.items()}
        return self._join(self._ties, {**self._split()[1], "state": state})

    def __repr__(self) -> str:
        return f"Optimizer({self.rule!r}, {len(self.state)} parameters)"


class _Rates:
    """The rates of one step. Each schedule is evaluated once, however many parameters use it."""

    def __init__(self, finished: Tensor) -> None:
        self._scheduled = functools.cache(lambda schedule: schedule(finished))

    def beside(self, grad: Tensor, rate: Operand | Rate) -> Tensor:
        if type(rate) is float and tracing.thread.trace is None:
            return dispatch.constant(grad._backend, rate, grad.dtype)
        number = self._scheduled(rate) if isinstance(rate, Config) else rate
        lr = creation.tensor(number, grad.dtype, grad.device)
        if lr.ndim:
            raise ShapeError(f"step: lr must be one number, got shape {lr.shape}.")
        return lr


def _update(
    rule: Rule,
    path: str,
    param: Param,
    grad: Tensor,
    counts: Tensor | None,
    entry: Entry,
    lr: Tensor,
) -> tuple[Tensor, Entry]:
    """`counts` has the uses of each row, if the gradient is sparse."""
    if grad.shape != param.shape:
        raise ShapeError(f"step: {path} has shape {param.shape}, its gradient {grad.shape}.")

    def beside_param(_: str, leaf: Any) -> Any:
        return _untracked_on(param.device, leaf) if isinstance(leaf, Tensor) else leaf

    state = tree.map_leaves(entry.state, beside_param, _LEAVES)
    step = _untracked_on(param.device, entry.step) + 1
    update = functools.partial(_checked_update, rule, path, lr, step)
    if counts is None:
        values, state = update(param.detach(), grad, state)
    else:
        sparse.require_elementwise(rule, path, param)
        counts = _untracked_on(param.device, counts)
        values, state = sparse.update_rows(update, param.detach(), grad, state, counts)
    return values, Entry(entry.id, step, state)


def _checked_update(
    rule: Rule, path: str, lr: Tensor, step: Tensor, param: Tensor, grad: Tensor, state: Any
) -> tuple[Tensor, Any]:
    outline = _outline(state)
    # Half-precision parameters are updated in float32, with float32 state.
    result = rule.update(conversion.widen(param), grad, state, lr=lr, step=step)
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[0], Tensor):
        raise ArgumentTypeError(f"step: {type(rule).__name__}.update must return (param, state).")
    values, state = result
    if values.shape != param.shape:
        raise ShapeError(f"step: the rule gave {path} shape {values.shape}, not {param.shape}.")
    _check_state(type(rule).__name__, outline, state)
    return conversion.astype(values, param.dtype), state


def _untracked_on(device: str, x: Tensor) -> Tensor:
    return x.detach() if x.device == device else conversion.to_device(x.detach(), device)


def _check_state(name: str, before: list[tuple[str, object]], after: Any) -> None:
    """The state must keep its structure, since checkpoints are loaded into the initial state."""
    leaves = list(tree.walk(after, _LEAVES))
    if before != [(place, getattr(leaf, "shape", None)) for place, leaf in leaves]:
        raise ArgumentError(
            f"step: {name}.update must return state of the form that init_state gives, with "
            f"tensors of the same shapes: {before} became {_outline(after)}."
        )
    for _, leaf in leaves:
        if leaf is not None and not isinstance(leaf, Tensor):
            raise ArgumentTypeError(
                f"step: the state of {name} holds a {type(leaf).__name__}. Keep numbers in tensors."
            )


def _negative_rate(updates: int) -> Exception:
    return ArgumentError(f"step: lr is negative or NaN, after {updates} updates.")


def _paths_of_parameters(model: Module) -> dict[str, tuple[str, ...]]:
    """All the paths of each parameter, keyed by its first path."""
    found = collections.defaultdict(list)
    for path, member in members(model):
        if isinstance(member, Param):
            found[id(member)].append(path)
    return {paths[0]: tuple(paths) for paths in found.values()}


def _outline(state: Any) -> list[tuple[str, object]]:
    return [(path, getattr(leaf, "shape", None)) for path, leaf in tree.walk(state, _LEAVES)]


def _require_module(name: str, model: object) -> None:
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"{name}: expected the model itself, got {type(model).__name__}.")
