"""What PyTorch code does with autograd itself: custom functions, and `torch.autograd.grad`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionCtx, _is_setup_context_defined
from torch.utils.checkpoint import CheckpointFunction

from singe.core.errors import GradientError
from singe.graph import tracing
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.interception import Interception, current
from singe.interop.pytorch.proxy import OVERRIDES, Proxy, outside, proxy_of
from singe.tensor.autodiff import engine
from singe.tensor.autodiff.custom import custom_gradient
from singe.tensor.base import Tensor
from singe.tensor.ops import creation


class _Context(FunctionCtx):  # type: ignore[misc]
    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    dirty_tensors: tuple[Any, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


def apply(function: Any, args: Any, kwargs: Any, patched: Callable[[], Any]) -> Any:
    """`Function.apply`. Its backward pass runs later, inside `patched()`."""
    running = current.interception
    assert running is not None
    if function is CheckpointFunction:  # it only saves memory
        return args[0](*args[2:])
    inputs = {place: x.cell.read() for place, x in enumerate(args) if isinstance(x, Proxy)}
    context = _Context()
    context.needs_input_grad = tuple(n in inputs and inputs[n].tracked for n in range(len(args)))
    with torch.no_grad():
        if _is_setup_context_defined(function.setup_context):
            result = function.forward(*args, **kwargs)
            function.setup_context(context, args, result)
        else:
            result = function.forward(context, *args, **kwargs)
    outputs = list(result) if isinstance(result, tuple) else [result]
    fixed = set(map(id, context.non_differentiable))
    places = [n for n, y in enumerate(outputs) if isinstance(y, Proxy) and id(y) not in fixed]
    results = [outputs[place].cell.read().detach() for place in places]
    constant = [y.cell.read() if isinstance(y, Proxy) else None for y in outputs]

    def backward(grads: list[Tensor | None]) -> list[Tensor | None]:
        given = dict(zip(places, grads, strict=True))
        with Interception(running.backend).running(), patched(), torch.no_grad():
            upstream = [_gradient_or_zeros(given.get(n), y) for n, y in enumerate(constant)]
            found = function.backward(context, *upstream)
            found = found if isinstance(found, tuple) else (found,)
            return [_reduced(found[place], x) for place, x in inputs.items()]

    def forward(*_inputs: Tensor) -> Any:
        return results, lambda grads: tracing.unwatched(lambda: backward(grads), ())

    forward.__name__ = function.__name__
    if torch.is_grad_enabled():
        results = custom_gradient(forward)(*inputs.values())
    for place, y in zip(places, results, strict=True):
        if any(outputs[place] is x for x in context.dirty_tensors):
            outside(lambda: outputs[place].cell.write(y))  # noqa: B023
        else:
            outputs[place] = proxy_of(y)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _gradient_or_zeros(grad: Tensor | None, output: Tensor | None) -> Any:
    if output is None:
        return None
    return torch.zeros_like(proxy_of(output)) if grad is None else proxy_of(grad)


def _reduced(grad: Any, x: Tensor) -> Tensor | None:
    """PyTorch lets a gradient be broadcast, and of another type."""
    if grad is None or not x.tracked:
        return None
    like = proxy_of(x)
    result: Tensor = grad.sum_to_size(like.shape).to(like.dtype).clone().cell.read()
    return result


def _grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    if is_grads_batched:
        raise UnsupportedError("from_torch: torch.autograd.grad takes no is_grads_batched here.")
    weights = [grad_outputs] if torch.is_tensor(grad_outputs) else grad_outputs
    pairs = zip(outputs, weights or [None] * len(outputs), strict=True)
    with torch.enable_grad():
        seeds = [(y, torch.ones_like(y) if weight is None else weight + 0) for y, weight in pairs]
    roots = [(y.cell.read(), seed.cell.read()) for y, seed in seeds]
    sources = [x.cell.read() for x in inputs]
    if not all(x.tracked for x in (*sources, *(y for y, _ in roots))):
        raise GradientError("torch.autograd.grad: an output or an input does not require grad.")

    def gradients() -> list[Tensor | None]:
        starts = [(y._node, seed) for y, seed in roots if y._node]
        nodes = engine.reachable(node for node, _ in starts)
        found = engine.propagate(nodes, starts, [x._node for x in sources if x._node], create_graph)
        unused = [creation.zeros_like(x) if materialize_grads else None for x in sources]
        return [
            found.get(x._node, zero) for x, zero in zip(sources, unused, strict=True) if x._node
        ]

    grads = outside(gradients)
    if any(grad is None for grad in grads) and not allow_unused:
        raise GradientError("torch.autograd.grad: an input was not used. Set allow_unused=True.")
    return tuple(None if grad is None else proxy_of(grad) for grad in grads)


OVERRIDES[torch.autograd.grad] = _grad
