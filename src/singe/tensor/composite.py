"""Recording a function of several primitives as one named op, with those as its body."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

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
            if not all(_can_be_operand(x, trace) for x in operands):
                return function(*args)

            def body(inner: tracing.Trace, inputs: list[Node]) -> list[Node]:
                tensors = iter(_tensors(inner, inputs))
                result = function(*(next(tensors) if isinstance(x, Tensor) else x for x in args))
                return dispatch.locate(name, result if isinstance(result, tuple) else [result])[1]

            settings = tuple(... if isinstance(x, Tensor) else x for x in args)
            nodes = trace.call(name, settings, dispatch.locate(name, operands)[1], body, function)
            results = _tensors(trace, nodes)
            return tuple(results) if len(results) > 1 else results[0]

        return run

    return decorate


def _can_be_operand(x: Tensor, trace: tracing.Trace) -> bool:
    """A rounded float argument may be computed again in float64, which takes its primitives."""
    if x._node is not None or type(x) is RuntimeFloat or x.device != trace.device:
        return False
    return precision.thread.recipes is None or precision.thread.recipes.of(x) is None


def _tensors(trace: tracing.Trace, nodes: list[Node]) -> list[Tensor]:
    return [dispatch.traced(trace, node) for node in nodes]
