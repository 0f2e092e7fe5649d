"""Recording a function of several primitives as one named op, with those as its body."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from singe.core import dtypes
from singe.core.ops import Composite
from singe.graph import tracing
from singe.graph.node import Node
from singe.tensor import dispatch, precision
from singe.tensor.base import RuntimeFloat, Tensor

P = ParamSpec("P")
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...])


def composite(name: Composite) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function whose positional arguments are tensors and plain settings.

    It must depend on nothing else, and return a tensor or a tuple of several.
    The tape follows primitives, so a call with a tracked operand is recorded as its body. An op
    that has a gradient rule of its own detaches its operands first, and so always keeps its name.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            if (trace := tracing.thread.trace) is None:
                return function(*args)
            operands = [x for x in args if isinstance(x, Tensor)]
            if not _can_be_operands(operands, trace):
                return function(*args)

            def body(inner: tracing.Trace, inputs: list[Node]) -> list[Node]:
                return dispatch.locate(name, _called(function, args, *_tensors(inner, inputs)))[1]

            settings = tuple(... if isinstance(x, Tensor) else x for x in args)
            nodes = trace.call(name, settings, dispatch.locate(name, operands)[1], body, function)
            results = _tensors(trace, nodes)
            if (recipes := precision.thread.recipes) is not None:
                recipes.note_call(functools.partial(_called, function, args), operands, results)
            return tuple(results) if len(results) > 1 else results[0]

        return run

    return decorate


def _can_be_operands(operands: Sequence[Tensor], trace: tracing.Trace) -> bool:
    """A rounded float argument that meets float64 is computed again, outside any body."""
    if any(x.tracked or type(x) is RuntimeFloat or x.device != trace.device for x in operands):
        return False
    recipes = precision.thread.recipes
    is_wide = any(x.dtype is dtypes.float64 for x in operands)
    return recipes is None or not is_wide or not any(map(recipes.of, operands))


def _called(function: Callable[..., Any], args: Sequence[Any], *operands: Tensor) -> list[Tensor]:
    """The function's results with other tensors among its arguments."""
    remaining = iter(operands)
    result = function(*(next(remaining) if isinstance(x, Tensor) else x for x in args))
    return list(result) if isinstance(result, tuple) else [result]


def _tensors(trace: tracing.Trace, nodes: list[Node]) -> list[Tensor]:
    return [dispatch.traced(trace, node) for node in nodes]
