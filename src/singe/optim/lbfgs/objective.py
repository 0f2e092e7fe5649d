"""A model's loss as a function of one float64 vector, which holds its trainable parameters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError, GradientError, ShapeError
from singe.module import Module, Param
from singe.module.traversal import M, rewrite, state_changer
from singe.tensor.base import Tensor, adopt
from singe.tensor.ops import creation, movement, typeinfo
from singe.tensor.random import stream
from singe.tensor.tape import StateUpdate
from singe.transforms.jit.function import jit
from singe.transforms.jit.static import Static

_LOSSES_KEPT = 8


class Evaluation(NamedTuple):
    """The loss and its gradient at `x`."""

    x: Array
    loss: float
    gradient: Array
    steepness: float
    """The gradient's largest magnitude."""
    noise: float
    """How far rounding may have moved the loss."""
    updates: tuple[StateUpdate, ...]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.steepness)


class Objective(Generic[M]):
    """One fixed function: every evaluation has the same random draws and running state."""

    def __init__(self, loss_fn: Callable[[M], Tensor], model: M) -> None:
        self.evaluations = 0
        self._model = model
        self._layout = list(_layout(model))
        if not self._layout:
            raise GradientError(
                "minimize: the model has no trainable parameters. Undo freeze() with unfreeze(), "
                "and valid() with train(). To turn off dropout, use with_mode(training=False)."
            )
        self.dtype = dtypes.widened(typeinfo.result_type(*(p for _, p, _ in self._layout)))
        """float32, or float64 if any parameter is."""
        self._device = self._layout[0][1].device
        self._rounded = [(s, p.dtype) for _, p, s in self._layout if p.dtype is not dtypes.float64]
        self._program = _program(Static(loss_fn))
        self._before_draws = self._after_draws = stream.state()

    def start(self) -> Array:
        x = np.concatenate([p.numpy().astype(np.float64).ravel() for _, p, _ in self._layout])
        for path, _, span in self._layout:
            if not np.isfinite(x[span]).all():
                raise ArgumentError(
                    f"minimize: {path} holds NaN or infinity. If that is meant, freeze it."
                )
        return x

    def moved(self, x: Array, step: Array) -> Array:
        """x + step, rounded as the parameters will be, so that gradients belong to this point."""
        x = x + step
        for span, dtype in self._rounded:
            x[span] = x[span].astype(dtype.numpy)
        return x

    def evaluate(self, x: Array) -> Evaluation:
        self.evaluations += 1
        stream.set_state(self._before_draws)
        try:
            loss, flat, updates = self._program(self._model, adopt(x, self._device))
            self._after_draws = stream.state()
        finally:
            stream.set_state(self._after_draws)  # one that failed may have drawn less
        value, gradient = loss.item(), flat.numpy()
        # A loss has many steps, so allow for the last third of its digits to be wrong.
        noise = abs(value) * typeinfo.finfo(loss).eps ** (2 / 3)
        return Evaluation(x, value, gradient, float(abs(gradient).max(initial=0)), noise, updates)

    def with_values(self, model: M, x: Array) -> M:
        values = {
            path: adopt(x[span].astype(param.dtype.numpy).reshape(param.shape), param.device)
            for path, param, span in self._layout
        }
        return model.map(lambda path, param: values.get(path, param.detach()))


def with_running_state(model: M, evaluation: Evaluation) -> M:
    """The model with its running state updated, as by a training step."""
    if not evaluation.updates:
        return model
    advance = state_changer(evaluation.updates)
    return rewrite(model, lambda _, x, mode: advance(x))


def _layout(model: Module) -> Iterator[tuple[str, Param, slice]]:
    """Each trainable parameter, with its path and its place in the vector."""
    start = 0
    for path, param in model.parameters().items():
        if param.tracked and not param.frozen:
            yield path, param, slice(start, start + param.size)
            start += param.size


@functools.lru_cache(maxsize=_LOSSES_KEPT)
def _program(loss_fn: Static) -> Callable[..., tuple[Tensor, Tensor, tuple[StateUpdate, ...]]]:
    """One for each loss, so that minimizing many different ones causes no warning."""
    return jit(functools.partial(_loss_and_gradient, loss_fn.value))


def _loss_and_gradient(
    loss_fn: Callable[[Any], Tensor], model: Module, x: Tensor
) -> tuple[Tensor, Tensor, tuple[StateUpdate, ...]]:
    # The copy's parameters have new ids, so the loss may also use the original, as a constant.
    values = {path: x[span].reshape(p.shape).astype(p.dtype) for path, p, span in _layout(model)}
    model = model.with_params(values)
    loss = loss_fn(model)
    if not isinstance(loss, Tensor):
        raise ArgumentTypeError(
            f"minimize: loss_fn must return one tensor, got {type(loss).__name__}."
        )
    if loss.size != 1:
        raise ShapeError(f"minimize: the loss has shape {loss.shape}. Reduce it to one number.")
    params = [param for _, param, _ in _layout(model)]
    if not loss.tracked or not any(map((grads := loss.backward()).__contains__, params)):
        raise GradientError(
            "minimize: the loss was not computed from any trainable parameter of the model that "
            "loss_fn is given. Use its argument, not a model from outside."
        )
    parts = [grads[param] if param in grads else creation.zeros_like(param) for param in params]
    flat = movement.concat([part.astype(dtypes.float64) for part in parts], axis=None)
    return loss.detach(), flat, tuple(u for u in grads._updates if not u.counts_rows)
