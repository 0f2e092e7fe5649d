"""The affine map that a recurrent layer applies at every time step."""

import itertools
from collections.abc import Callable
from typing import Any

from singe.graph import tracing
from singe.tensor.base import Tensor
from singe.tensor.ops.stacking import stack
from singe.tensor.tape import Edge, JointNode, PartialGradients, taped, wrt


def repeated_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A function [batch, in] -> [batch, out], whose calls share one product for their gradient.

    A traced `scan` arranges that by itself. A Python loop would compute a whole weight gradient at
    each step, so there each call hands its input and its gradient to one tape node.
    """
    parents = [weight._node, None if bias is None else bias._node]
    if tracing.thread.trace is not None or not any(parents):
        return _affine(weight, bias)
    untracked = _affine(weight.detach(), None if bias is None else bias.detach())
    collector, calls = JointNode(weight, parents, _weight_and_bias_gradients), itertools.count()

    def call(x: Tensor) -> Tensor:
        time = next(calls)

        def hand_over(grad: Tensor, x: Tensor) -> Any:
            return PartialGradients({2 * time: grad, 2 * time + 1: x})

        return taped(
            untracked(x.detach()),
            wrt(x, lambda grad, weight: grad @ weight, weight),
            Edge(collector, hand_over, [x]),
        )

    return call


def _affine(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    transposed = weight.mT  # once, outside the loop
    return lambda x: x @ transposed if bias is None else x @ transposed + bias


def _weight_and_bias_gradients(handed: PartialGradients, _: bool) -> tuple[Tensor, Tensor]:
    ordered = [handed[position] for position in sorted(handed)]
    grads, inputs = _rows(ordered[0::2]), _rows(ordered[1::2])
    return grads.mT @ inputs, grads.sum(0)


def _rows(matrices: list[Tensor]) -> Tensor:
    batch, width = matrices[0].shape
    return stack(matrices).reshape(len(matrices) * batch, width)
