"""Helpful errors for unknown keyword arguments, especially PyTorch's names for ours."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

from singe.core.errors import ArgumentTypeError

P = ParamSpec("P")
R = TypeVar("R")

_SPELLINGS = {"dim": ("axis", "axes"), "dims": ("axes", "axis"), "keepdim": ("keepdims",)}
_ADVICE = {
    "requires_grad": "Call .require_grad() on the result.",
    "inplace": "Tensors never change, and singe.jit reuses memory by itself.",
    "out": "Tensors never change: use the result.",
    "batch_first": "Sequences are always batch-first.",
}


def explain_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, so that an unknown keyword's error suggests singe's name."""

    @functools.wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TypeError:
            reject_unknown(function.__name__, function, kwargs)
            _reject_loose_sizes(function, args)
            raise

    return explained


def needs_arguments(advice: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a method that takes no arguments in PyTorch, to give `advice` when it gets none."""

    def decorate(method: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(method)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            if len(args) == 1 and not kwargs:
                raise ArgumentTypeError(f"{method.__name__} needs arguments. Use {advice}.")
            return method(*args, **kwargs)

        return checked

    return decorate


def _reject_loose_sizes(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind < p.KEYWORD_ONLY]
    if positional == ["shape"] and len(args) > 1:
        name = function.__name__
        raise ArgumentTypeError(f"{name}: the shape is one argument: {name}({args}).") from None


def reject_unknown(name: str, function: Callable[..., Any], keywords: Collection[str]) -> None:
    """Raise if the function has no parameter for one of these keywords."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for keyword in keywords:
        if keyword not in parameters:
            spellings = [f"Use {s}=." for s in _SPELLINGS.get(keyword, ()) if s in parameters]
            known = ", ".join(parameter for parameter in parameters if parameter != "self")
            advice = (
                spellings[0] if spellings else _ADVICE.get(keyword, f"It takes: {known or 'none'}.")
            )
            raise ArgumentTypeError(f"{name} has no argument {keyword}=. {advice}") from None
