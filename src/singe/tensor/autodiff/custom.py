"""`custom_gradient`, for functions that define their own gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec, TypeGuard, TypeVar

from singe.core import tree
from singe.core.errors import ArgumentTypeError, GradientError, ShapeError
from singe.tensor.base import RuntimeFloat, Tensor
from singe.tensor.ops import creation
from singe.tensor.tape import CustomNode, PartialGradients, taped, wrt

P = ParamSpec("P")
Output = TypeVar("Output")


def custom_gradient(
    function: Callable[P, tuple[Output, Callable[[Output], Any]]],
) -> Callable[P, Output]:
    """Give a function a custom gradient. It returns `(output, pullback)`; callers get `output`.

    The output is a tensor, or tuples, lists and dicts of them. `pullback(grad)` is given gradients
    nested in the same way, and returns a tuple with a gradient, or None, for each tensor among the
    positional arguments. For one tensor the tuple can be left out. The function sees those tensors
    untracked, and a second derivative through it raises.
    """
    name = getattr(function, "__name__", "custom_gradient")

    @functools.wraps(function)
    def differentiable(*args: P.args, **kwargs: P.kwargs) -> Output:
        untracked: Any = [x.detach() if _is_input(x) else x for x in args]
        result = function(*untracked, **kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
            raise ArgumentTypeError(
                f"{name}: a function with a custom gradient must return (output, pullback)."
            )
        output: Output = _attached(name, args, *result)
        return output

    return differentiable


def _attached(name: str, args: Sequence[Any], output: Any, pullback: Callable[[Any], Any]) -> Any:
    """Put the output on the tape, under one node whose rule calls the pullback."""
    floats = {
        path: y for path, y in tree.walk(output) if isinstance(y, Tensor) and y.dtype.is_float
    }
    if any(y.tracked for y in floats.values()):
        raise GradientError(
            f"{name}: its output comes from a tracked tensor that isn't a positional argument, "
            "which would get no gradient. Pass that tensor as one, or detach() it."
        )
    places = [place for place, x in enumerate(args) if _is_input(x)]
    inputs, count = [args[place]._alias() for place in places], len(args)
    if not floats or not any(x.tracked for x in inputs):
        return output
    positions = {path: position for position, path in enumerate(floats)}

    def refuse(grad: Tensor) -> NoReturn:
        raise GradientError(
            f"{name} has a custom gradient, which cannot be differentiated again. "
            "Write it in plain ops for a second derivative, or for jvp."
        )

    def rule(grads: PartialGradients, create_graph: bool) -> list[Tensor | None]:
        def upstream(path: Any, y: Any) -> Tensor | None:
            if path not in positions:
                return None
            grad = grads.get(positions[path])
            return creation.zeros_like(y) if grad is None else grad.detach()

        returned = pullback(tree.map_leaves(output, upstream))
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(gradients) == count:  # PyTorch's style, with entries for non-tensor arguments too
            gradients = [gradients[place] for place in places]
        _check(name, gradients, inputs)
        sources = [*inputs, *grads.values()] if create_graph else []
        return [
            None
            if gradient is None
            else taped(gradient.detach(), *(wrt(x, refuse) for x in sources))
            for gradient in gradients
        ]

    joint = CustomNode(next(iter(floats.values())), [x._node for x in inputs], rule)
    return tree.map_leaves(
        output, lambda path, y: joint.output(positions[path], y) if path in positions else y
    )


def _is_input(argument: object) -> TypeGuard[Tensor]:
    """Whether the pullback must return its gradient. Floats get none, even under `jit`."""
    return isinstance(argument, Tensor) and not isinstance(argument, RuntimeFloat)


def _check(name: str, gradients: Sequence[Any], inputs: Sequence[Tensor]) -> None:
    if len(gradients) != len(inputs):
        raise GradientError(
            f"{name}: its pullback returned {len(gradients)} gradients for {len(inputs)} tensors. "
            "Return one, or None, for each tensor among the positional arguments."
        )
    for gradient, x in zip(gradients, inputs, strict=True):
        if gradient is not None and not isinstance(gradient, Tensor):
            raise ArgumentTypeError(
                f"{name}: its pullback must return tensors or None, got {type(gradient).__name__}."
            )
        if gradient is not None and gradient.shape != x.shape:
            raise ShapeError(
                f"{name}: its pullback returned a gradient of shape {gradient.shape} for an "
                f"argument of shape {x.shape}."
            )
