"""Softmax and its logarithm. Both subtract the maximum first, and compute in at least float32."""

from singe.core.keywords import explain_keywords
from singe.core.ops import Composite
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.composite import composite
from singe.tensor.ops import conversion
from singe.tensor.tape import taped, wrt


@explain_keywords
def softmax(input: Tensor, axis: int = -1) -> Tensor:
    """Probabilities along an axis, in proportion to exp(input)."""
    x = _prepared("softmax", input, axis)

    def rule(grad: Tensor, y: Tensor) -> Tensor:
        return y * (grad - (grad * y).sum(axis, keepdims=True))

    y = _softmax(x.detach(), axis)
    return taped(y, wrt(x, rule, y)).astype(input.dtype)


@explain_keywords
def log_softmax(input: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    x = _prepared("log_softmax", input, axis)

    def rule(grad: Tensor, y: Tensor) -> Tensor:
        return grad - y.exp() * grad.sum(axis, keepdims=True)

    y = _log_softmax(x.detach(), axis)
    return taped(y, wrt(x, rule, y)).astype(input.dtype)


def _prepared(name: str, input: Tensor, axis: int) -> Tensor:
    checks.floats(name, input)
    checks.axis(name, axis, input.ndim)
    return conversion.widen(input)


@composite(Composite.SOFTMAX)
def _softmax(x: Tensor, axis: int) -> Tensor:
    weights = _shifted(x, axis).exp()
    return weights / weights.sum(axis, keepdims=True)


@composite(Composite.LOG_SOFTMAX)
def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _shifted(x, axis)
    return shifted - shifted.exp().sum(axis, keepdims=True).log()


def _shifted(x: Tensor, axis: int) -> Tensor:
    return x - x.max(axis, keepdims=True) if x.size else x
