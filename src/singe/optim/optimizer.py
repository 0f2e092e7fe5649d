"""`Optimizer`: a rule with its state, and the walk that applies it to a model."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from singe.core import dtypes, tree
from singe.core.callsite import returns_new_value
from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    GradientError,
    ImmutableError,
    ShapeError,
)
from singe.core.frozen import FrozenDict
from singe.core.ids import ParamId
from singe.module import Module, Param
from singe.module.modes import Mode
from singe.module.traversal import rewrite, state_changer
from singe.optim.rule import Rule
from singe.tensor import checks, conversion, creation
from singe.tensor.base import Operand, Tensor
from singe.tensor.gradients import Gradients
from singe.tensor.jit.packing import Packable, attributes_of

M = TypeVar("M", bound=Module)


class Entry(NamedTuple):
    """What is kept for one parameter."""

    id: ParamId
    step: Tensor
    state: Any


class Optimizer(Packable):
    """An immutable optimizer, made by `rule.init(model)`."""

    rule: Rule
    state: FrozenDict[str, Entry]
    """By the parameter's path, for records. Steps find an entry by its id."""
    _floats_pick_program = False

    def __init__(self) -> None:
        raise ArgumentTypeError("make an optimizer from a rule: optim.Adam().init(model).")

    @returns_new_value("optimizer = optimizer.sync(model)")
    def sync(self, model: Module) -> Self:
        """With state for exactly the model's trainable parameters. Existing state is kept."""
        _require_module("init", model)
        known = {entry.id: entry for entry in self.state.values()}
        paths: dict[ParamId, str] = {}
        state = {}
        for path, param in model.parameters().items():
            if param.frozen:
                continue
            if paths.setdefault(param.id, path) != path:
                raise ArgumentError(
                    f"init: {paths[param.id]} and {path} are two parameters with one id. Give one "
                    "of them its own with .clone(), or .freeze() the one that isn't trained."
                )
            state[path] = known.get(param.id) or self._fresh_entry(param)
        return self._join(None, {"rule": self.rule, "state": state})

    @returns_new_value("model, optimizer = optimizer.step(model, grads)")
    def step(self, model: M, grads: Gradients, lr: Operand | None = None) -> tuple[M, Self]:
        """The model after one update, with its running state advanced, and the next optimizer.

        `lr` overrides the rule's rate. A parameter without a gradient stays as it is.
        """
        _require_module("step", model)
        if not isinstance(grads, Gradients):
            raise ArgumentTypeError(f"step: expected loss.backward(), got {type(grads).__name__}.")
        rate: Operand = self.rule.lr if lr is None else lr
        if not isinstance(rate, Tensor):
            checks.between("step", "lr", rate, 0, math.inf)
        elif rate.ndim:
            raise ShapeError(f"step: lr must be one number, got shape {rate.shape}.")
        self._check(model, grads)

        places = {entry.id: path for path, entry in self.state.items()}
        state = dict(self.state)
        advance = state_changer(grads._updates)

        def change(path: str, x: Tensor, _: Mode) -> Tensor:
            if not isinstance(x, Param) or x.frozen or x not in grads:
                return advance(x)
            place = places[x.id]
            values, state[place] = self._update(path, x, grads[x], state[place], rate)
            return x._with_values(values)

        return rewrite(model, change), self._join(None, {"rule": self.rule, "state": state})

    def _fresh_entry(self, param: Param) -> Entry:
        step = creation.zeros((), dtype=dtypes.int64, device=param.device)
        return Entry(param.id, step, self.rule.init_state(conversion.widen(param.detach())))

    def _update(
        self, path: str, param: Param, grad: Tensor, entry: Entry, rate: Operand
    ) -> tuple[Tensor, Entry]:
        if grad.shape != param.shape:
            raise ShapeError(f"step: {path} has shape {param.shape}, its gradient {grad.shape}.")

        def beside_param(_: str, leaf: Any) -> Any:
            return leaf.detach().to(param.device) if isinstance(leaf, Tensor) else leaf

        # Half-precision parameters are updated in float32, with float32 state.
        values = conversion.widen(param.detach())
        grad, step, state = tree.map_leaves((grad, entry.step, entry.state), beside_param)
        lr = creation.tensor(rate, values.dtype, param.device)
        step = step + 1
        values, state = self.rule.update(values, grad.astype(values.dtype), state, lr=lr, step=step)
        if values.shape != param.shape:
            raise ShapeError(f"step: the rule gave {path} shape {values.shape}, not {param.shape}.")
        return values.astype(param.dtype), Entry(entry.id, step, state)

    def _check(self, model: Module, grads: Gradients) -> None:
        known = {entry.id for entry in self.state.values()}
        trainable = {path: x for path, x in model.parameters().items() if not x.frozen}
        if unknown := [path for path, param in trainable.items() if param.id not in known]:
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise GradientError(
                f"step: the optimizer has no state for {unknown[0]}{more}. Make it from this model "
                "with rule.init(model), or call optimizer.sync(model) after unfreeze or replace."
            )
        if not any(param in grads for param in trainable.values()):
            raise GradientError(
                "step: none of the gradients belongs to a trainable parameter of this model. "
                "Compute the loss with the model that is stepped."
            )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise ImmutableError("an optimizer cannot be changed. For another rate, use step(lr=...).")

    def _missing(self, name: str) -> Exception:
        if name == "zero_grad":
            return ImmutableError(
                "there is no zero_grad: each loss.backward() returns new gradients. "
                "Use model, optimizer = optimizer.step(model, loss.backward())."
            )
        return super()._missing(name)

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        return None, {"rule": self.rule, "state": self.state}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        self: Self = Packable.__new__(cls)
        attributes_of(self).update(rule=children["rule"], state=FrozenDict(children["state"]))
        return self

    def __repr__(self) -> str:
        return f"Optimizer({self.rule!r}, {len(self.state)} parameters)"


def _require_module(name: str, model: object) -> None:
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"{name}: expected the model itself, got {type(model).__name__}.")
