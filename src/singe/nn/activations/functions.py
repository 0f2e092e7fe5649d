"""Activations. Each keeps its input's shape, but for `glu`, and passes a NaN on."""

import math
from collections.abc import Callable

from singe.core.errors import ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Composite, Op
from singe.nn import arguments
from singe.nn.weights import along_channels, check_types
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.composite import composite
from singe.tensor.ops import conversion, functions, logic, movement, promotion
from singe.tensor.tape import taped, wrt

# The constants with which SELU keeps mean 0 and variance 1 (Klambauer et al., 2017).
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805
_CUBIC = 0.044715
GELU_APPROXIMATIONS = ("none", "tanh")


@explain_keywords
def relu(input: Tensor) -> Tensor:
    """max(input, 0). The gradient at 0 is 0, and NaN stays NaN."""
    checks.tensors("relu", input)
    x, zero = promotion.numeric("relu", input, 0)
    y = promotion.binary(Op.MAXIMUM, x, zero)
    # From the result, which the next layer keeps anyway, so that the input can be freed.
    return taped(y, wrt(x, lambda grad, y: logic.where(y <= 0, 0, grad), y))


@explain_keywords
def leaky_relu(input: Tensor, negative_slope: Operand = 0.01) -> Tensor:
    """The input where it is positive, and `negative_slope` times it elsewhere."""
    x = _widened("leaky_relu", input)
    slope = arguments.number("leaky_relu", "negative_slope", negative_slope)
    return logic.where(x > 0, x, x * slope).astype(input.dtype)


@explain_keywords
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel of [batch, channels, ...]."""
    check_types("prelu", input, weight)
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.size not in (1, channels):
        raise ShapeError(
            f"prelu: an input of shape {input.shape} takes one slope, or one for each of its "
            f"{channels} channels, got shape {weight.shape}."
        )
    x = conversion.widen(input)
    slope = weight.reshape(()) if weight.size == 1 else along_channels(weight, x)
    return (x * logic.where(x > 0, 1, conversion.widen(slope))).astype(input.dtype)


@explain_keywords
def elu(input: Tensor, alpha: Operand = 1.0) -> Tensor:
    """The input where it is positive, and alpha * (exp(input) - 1) elsewhere."""
    x = _widened("elu", input)
    return _exponential(x, arguments.number("elu", "alpha", alpha), x).astype(input.dtype)


@explain_keywords
def celu(input: Tensor, alpha: Operand = 1.0) -> Tensor:
    """The input where it is positive, and alpha * (exp(input / alpha) - 1) elsewhere."""
    x = _widened("celu", input)
    alpha = arguments.nonzero("celu", "alpha", alpha)
    return _exponential(x, alpha, x / alpha).astype(input.dtype)


@explain_keywords
def selu(input: Tensor) -> Tensor:
    """`elu`, scaled so that it keeps mean 0 and variance 1."""
    x = _widened("selu", input)
    return (_SELU_SCALE * _exponential(x, _SELU_ALPHA, x)).astype(input.dtype)


@explain_keywords
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """The input times the normal distribution function of it, exact or by "tanh"."""
    x = _widened("gelu", input)
    if arguments.choice("gelu", "approximate", approximate, GELU_APPROXIMATIONS) == "tanh":
        return _with_slope(_gelu_tanh, _gelu_tanh_slope, x).astype(input.dtype)
    return _with_slope(_gelu, _gelu_slope, x).astype(input.dtype)


@composite(Composite.GELU)
def _gelu(x: Tensor) -> Tensor:
    return x * _normal_cdf(x)


def _gelu_slope(x: Tensor) -> Tensor:
    return _normal_cdf(x) + x * (functions.exp(-0.5 * x * x) * (1 / math.sqrt(math.tau)))


@composite(Composite.GELU_TANH)
def _gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + _tanh_of_cubic(x))


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    tanh = _tanh_of_cubic(x)
    # In this order, since 1 - tanh^2 is 0 long before a power of x overflows.
    fading = 0.5 * math.sqrt(2 / math.pi) * (1 - tanh * tanh) * x
    return 0.5 * (1 + tanh) + fading + fading * x * x * (3 * _CUBIC)


def _tanh_of_cubic(x: Tensor) -> Tensor:
    return functions.tanh(math.sqrt(2 / math.pi) * (x + _CUBIC * x * x * x))


@explain_keywords
def silu(input: Tensor) -> Tensor:
    """input * sigmoid(input)."""
    x = _widened("silu", input)
    return _with_slope(lambda x: x * functions.sigmoid(x), _silu_slope, x).astype(input.dtype)


def _silu_slope(x: Tensor) -> Tensor:
    gate = functions.sigmoid(x)
    return gate + x * (gate * (1 - gate))


@explain_keywords
def mish(input: Tensor) -> Tensor:
    """input * tanh(softplus(input))."""
    x = _widened("mish", input)
    y = _with_slope(lambda x: x * functions.tanh(_log_one_plus_exp(x)), _mish_slope, x)
    return y.astype(input.dtype)


def _mish_slope(x: Tensor) -> Tensor:
    gate = functions.tanh(_log_one_plus_exp(x))
    return gate + x * (1 - gate * gate) * functions.sigmoid(x)


@explain_keywords
def softplus(input: Tensor, beta: Operand = 1.0, threshold: Operand = 20.0) -> Tensor:
    """log(1 + exp(beta * input)) / beta, or the input where beta * input exceeds `threshold`."""
    x = _widened("softplus", input)
    beta = arguments.nonzero("softplus", "beta", beta)
    linear = x * beta > arguments.number("softplus", "threshold", threshold)
    return logic.where(linear, x, _log_one_plus_exp(x * beta) / beta).astype(input.dtype)


@explain_keywords
def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-input))."""
    return functions.sigmoid(input)


@explain_keywords
def logsigmoid(input: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, without its underflow."""
    return (-_log_one_plus_exp(-_widened("logsigmoid", input))).astype(input.dtype)


@explain_keywords
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return functions.tanh(input)


@explain_keywords
def hardtanh(input: Tensor, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Tensor:
    """The input held between two bounds. The gradient at a bound is 0."""
    checks.floats("hardtanh", input)
    low = arguments.number("hardtanh", "min_val", min_val)
    least = -math.inf if isinstance(low, Tensor) else low
    return _held(input, low, arguments.number("hardtanh", "max_val", max_val, least))


@explain_keywords
def relu6(input: Tensor) -> Tensor:
    """The input held between 0 and 6."""
    checks.floats("relu6", input)
    return _held(input, 0, 6)


@explain_keywords
def hardsigmoid(input: Tensor) -> Tensor:
    """A straight line from 0 at -3 to 1 at 3, level beyond."""
    return ((_held(_widened("hardsigmoid", input), -3, 3) + 3) / 6).astype(input.dtype)


@explain_keywords
def hardswish(input: Tensor) -> Tensor:
    """input * hardsigmoid(input)."""
    x = _widened("hardswish", input)
    return _with_slope(lambda x: x * hardsigmoid(x), _hardswish_slope, x).astype(input.dtype)


def _hardswish_slope(x: Tensor) -> Tensor:
    return logic.where(abs(x) >= 3, (x > 0).astype(x.dtype), x * (1 / 3) + 0.5)


@explain_keywords
def glu(input: Tensor, axis: int = -1) -> Tensor:
    """The first half of an axis times the sigmoid of its second half."""
    x = _widened("glu", input)
    axis = checks.axis("glu", axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ShapeError(f"glu: axis {axis} of shape {x.shape} cannot be cut in half.")
    values, gates = (movement.narrow(x, axis, start, half) for start in (0, half))
    return (values * functions.sigmoid(gates)).astype(input.dtype)


def _widened(name: str, input: Tensor) -> Tensor:
    checks.floats(name, input)
    return conversion.widen(input)


def _with_slope(
    function: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    """With the derivative as one factor, the backward pass needs only that or only the input."""
    return taped(function(x.detach()), wrt(x, lambda grad, x: grad * slope(x), x))


def _exponential(x: Tensor, alpha: Operand, exponent: Tensor) -> Tensor:
    # An overflow on the side that isn't chosen would turn its zero gradient into NaN.
    return logic.where(x > 0, x, alpha * functions.expm1(logic.where(x > 0, 0, exponent)))


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * functions.erf(x * math.sqrt(0.5))


def _log_one_plus_exp(x: Tensor) -> Tensor:
    values = x.detach()
    y = relu(values) + functions.log1p(functions.exp(-abs(values)))
    # Both terms have a kink at 0, where their own gradients would add up to 0 and not 1/2.
    return taped(y, wrt(x, lambda grad, x: grad * functions.sigmoid(x), x))


def _held(x: Tensor, low: Operand, high: Operand) -> Tensor:
    # The gradient for `x` then needs one mask, and not two.
    is_low = x <= low
    bound = logic.where(is_low, low, promotion.unify("hardtanh", x, high)[1])
    return logic.where(is_low | (x >= high), bound, x)
