"""Fuses an elementwise update into one pass over the parameter, even without `jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from singe.graph import tracing
from singe.optim.rule import Rule
from singe.tensor.base import Tensor
from singe.tensor.formulas import Formula, formula

Update = TypeVar("Update", bound=Callable[..., tuple[Tensor, Any]])


def elementwise(update: Update) -> Update:
    """Decorate a rule's `update`. Its state is a tensor, None, or a named tuple of those."""

    @functools.lru_cache(maxsize=64)
    def formula_for(rule: Rule, form: Any) -> Formula:
        def flat(param: Tensor, grad: Tensor, lr: Tensor, step: Tensor, *kept: Tensor) -> Any:
            param, state = update(rule, param, grad, _filled(form, iter(kept)), lr=lr, step=step)
            return param, *_tensors(state)

        return formula(flat)

    @functools.wraps(update)
    def fused(self: Rule, param: Tensor, grad: Tensor, state: Any, *, lr: Any, step: Any) -> Any:
        if tracing.thread.trace is not None:  # under jit, the rule holds its rate as a tensor
            return update(self, param, grad, state, lr=lr, step=step)
        form = _form(state)
        param, *kept = formula_for(self, form)(param, grad, lr, step, *_tensors(state))
        return param, _filled(form, iter(kept))

    return cast(Update, fused)


def _tensors(state: Any) -> list[Tensor]:
    return [x for x in (state if isinstance(state, tuple) else (state,)) if x is not None]


def _form(state: Any) -> Any:
    """The state's structure: whether it is a tensor, or a tuple's class and its fields' forms."""
    return (type(state), *map(_form, state)) if isinstance(state, tuple) else state is not None


def _filled(form: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(form, tuple):
        return form[0]._make([_filled(field, tensors) for field in form[1:]])
    return next(tensors) if form else None
