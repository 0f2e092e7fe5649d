"""Softmax and its logarithm. Both subtract the maximum first, and compute in at least float32."""

from singe.core.keywords import explain_keywords
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion
from singe.tensor.tape import taped, wrt


@explain_keywords
def softmax(input: Tensor, axis: int = -1) -> Tensor:
    """Probabilities along an axis, in proportion to exp(input)."""
    x, shifted = _prepared("softmax", input, axis)

    def rule(grad: Tensor, y: Tensor) -> Tensor:
        return y * (grad - (grad * y).sum(axis, keepdims=True))

    weights = shifted.exp()
    y = weights / weights.sum(axis, keepdims=True)
    return taped(y, wrt(x, rule, y)).astype(input.dtype)


@explain_keywords
def log_softmax(input: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    x, shifted = _prepared("log_softmax", input, axis)

    def rule(grad: Tensor, y: Tensor) -> Tensor:
        return grad - y.exp() * grad.sum(axis, keepdims=True)

    y = shifted - shifted.exp().sum(axis, keepdims=True).log()
    return taped(y, wrt(x, rule, y)).astype(input.dtype)


def _prepared(name: str, input: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The widened input, and its untracked values less their maximum."""
    checks.floats(name, input)
    checks.axis(name, axis, input.ndim)
    x = conversion.widen(input)
    values = x.detach()
    return x, values - values.max(axis, keepdims=True) if values.size else values
