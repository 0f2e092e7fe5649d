"""Elementwise activations."""

import math

from singe.core.errors import ArgumentError
from singe.core.ops import Op
from singe.module import Module
from singe.tensor import checks, conversion, functions, logic, operands
from singe.tensor.base import Tensor
from singe.tensor.tape import taped, wrt


def relu(input: Tensor) -> Tensor:
    """max(input, 0). The gradient at 0 is 0, and NaN stays NaN."""
    checks.tensors("relu", input)
    x, zero = operands.numeric("relu", input, 0)
    y = operands.binary(Op.MAXIMUM, x, zero)
    # From the result, which the next layer keeps anyway, so that the input can be freed.
    return taped(y, wrt(x, lambda grad, y: logic.where(y <= 0, 0, grad), y))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """The input times the normal distribution function of it, exact or by "tanh"."""
    checks.floats("gelu", input)
    x = conversion.widen(input)
    if _checked_approximation(approximate) == "tanh":
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
        return (0.5 * x * (1 + functions.tanh(inner))).astype(input.dtype)

    def rule(grad: Tensor, x: Tensor) -> Tensor:
        density = functions.exp(-0.5 * x * x) * (1 / math.sqrt(math.tau))
        return grad * (_normal_cdf(x) + x * density)

    values = x.detach()
    return taped(values * _normal_cdf(values), wrt(x, rule, x)).astype(input.dtype)


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * functions.erf(x * math.sqrt(0.5))


def _checked_approximation(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}.")
    return approximate


class ReLU(Module):
    """`relu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return relu(input)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = _checked_approximation(approximate)

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-input))."""
    checks.floats("sigmoid", input)
    x = conversion.widen(input)
    y = 1 / (1 + functions.exp(-x.detach()))
    return taped(y, wrt(x, lambda grad, y: grad * y * (1 - y), y)).astype(input.dtype)
