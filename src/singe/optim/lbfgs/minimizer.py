"""`LBFGS`: its settings, and the iterations until one of its reasons to stop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, NamedTuple, NoReturn

import numpy as np

from singe.config import Config
from singe.core.callsite import returns_new_value, user_line
from singe.core.errors import ArgumentError, ArgumentTypeError, TraceError
from singe.graph import tracing
from singe.module import Module
from singe.module.traversal import M
from singe.optim.lbfgs.history import History
from singe.optim.lbfgs.line_search import LineSearch
from singe.optim.lbfgs.objective import Evaluation, Objective, with_running_state
from singe.tensor import checks, pytorch_hints
from singe.tensor.base import Tensor

_USAGE = "model, result = optim.LBFGS().minimize(loss_fn, model)"
_PATIENCE = 20
"""After this many iterations with no new low in the loss or the gradient, only noise is left."""


class LBFGSResult(NamedTuple):
    """How `LBFGS.minimize` ended. `loss` is that of the returned model.

    `converged` says whether that model's gradient is within `tolerance_grad`, `evaluations`
    counts the calls of the loss, and `message` gives the reason for stopping.
    """

    loss: float
    iterations: int
    converged: bool
    evaluations: int
    message: str


class LBFGS(Config):
    """The limited-memory BFGS method with a strong Wolfe line search, for a loss over all the data.

    It keeps the last `history_size` steps. It has converged when no element of the gradient
    exceeds `tolerance_grad` in magnitude, and stops after `max_iter` iterations at the latest.
    """

    max_iter: int = 1000
    history_size: int = 100
    tolerance_grad: float = 1e-7

    def __post_init__(self) -> None:
        checks.integer("LBFGS", "max_iter", self.max_iter, least=0)
        checks.integer("LBFGS", "history_size", self.history_size, least=1)
        checks.between("LBFGS", "tolerance_grad", self.tolerance_grad, 0, math.inf)

    @returns_new_value(_USAGE)
    def minimize(self, loss_fn: Callable[[M], Tensor], model: M) -> tuple[M, LBFGSResult]:
        """The model with the trainable parameters that minimize `loss_fn(model)`, and a report.

        `loss_fn` is compiled. The returned model's loss is never above the given one's. After
        Ctrl-C or an error, the exception has the progress so far as its `model` and `result`.
        """
        if not isinstance(model, Module) or not callable(loss_fn):
            raise ArgumentTypeError(
                f"minimize: expected a function and a module, got {type(loss_fn).__name__} and "
                f"{type(model).__name__}. Hold the unknowns in an nn.Module, each as an nn.Param."
            )
        if (trace := tracing.thread.trace) is not None:
            raise TraceError(
                f"{trace.name}: {user_line()} calls minimize, which decides its steps in Python. "
                "Call it outside: it compiles the loss by itself."
            )
        descent = _Descent(self, Objective(loss_fn, model), model)
        try:
            with np.errstate(all="ignore"):  # a trial step may overflow, and is then shortened
                return descent.outcome(descent.run())
        except BaseException as error:
            model, result = descent.outcome("It was interrupted.")
            vars(error).update(model=model, result=result)
            if result.iterations:
                error.add_note("The best model so far is this exception's .model.")
            raise

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            absent = f"'LBFGS' object has no attribute {name!r}"
            if name in ("init", "step"):
                raise pytorch_hints.PyTorchHintError(f"{absent}. Use {_USAGE}.")
            raise AttributeError(absent)


class _Descent(Generic[M]):
    """The state of one call of `minimize`."""

    def __init__(self, settings: LBFGS, objective: Objective[M], model: M) -> None:
        self._settings, self._objective = settings, objective
        self._iterations = 0
        self._best: tuple[Evaluation | None, M] = None, model
        """The evaluation to return, and a model with the running state that goes with it."""

    def run(self) -> str:
        """Iterate, and give the reason for stopping."""
        settings, (_, model) = self._settings, self._best
        here = best = first = self._objective.evaluate(self._objective.start())
        if not first.is_finite:
            what = "gradient of the given model's loss is not finite"
            if not math.isfinite(first.loss):
                what = f"loss of the given model is {first.loss}"
            raise ArgumentError(f"minimize: the {what}. Check the data and the parameters.")
        self._best = first, model
        capacity = min(settings.history_size, settings.max_iter)
        no_history = functools.partial(History, capacity, here.x.size, self._objective.dtype)
        history = no_history()
        search, flattest, last_gain = LineSearch(self._objective), here.steepness, 0
        while not self._has_converged(here):
            if self._iterations == settings.max_iter:
                return "It reached max_iter."
            ceiling = min(best.loss + best.noise, first.loss)
            found = search.along(here, history.direction(here.gradient), ceiling)
            if found is None and history:
                history = no_history()
                continue
            if found is None or self._iterations - last_gain == _PATIENCE:
                cause = f" A longer step failed: {search.failure}" if search.failure else ""
                return f"No step lowers the loss any further.{cause}"
            history.add(found.x - here.x, found.gradient - here.gradient)
            here, model = found, with_running_state(model, found)
            self._iterations += 1
            if here.loss < best.loss or here.steepness < flattest:
                flattest, last_gain = min(flattest, here.steepness), self._iterations
            if here.loss <= best.loss or self._has_converged(here):
                best, self._best = here, (here, model)
        return "The gradient is within tolerance_grad."

    def outcome(self, message: str) -> tuple[M, LBFGSResult]:
        best, model = self._best
        if best is None:
            return model, LBFGSResult(math.nan, 0, False, 0, message)
        converged, evaluations = self._has_converged(best), self._objective.evaluations
        result = LBFGSResult(best.loss, self._iterations, converged, evaluations, message)
        return self._objective.with_values(model, best.x), result

    def _has_converged(self, at: Evaluation) -> bool:
        return at.steepness <= self._settings.tolerance_grad
