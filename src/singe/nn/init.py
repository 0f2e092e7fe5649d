"""PyTorch's initialisers, without the underscore.

Each returns new untracked values with the shape, type and device of the tensor that it is given.
Apply them with `model.map(...)`, or wrap the result in an `nn.Param`.
"""

import math
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from singe.core import dtypes
from singe.core.callsite import returns_new_value
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.tensor import checks, pytorch_hints
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic
from singe.tensor.random import sampling

__all__ = [
    "calculate_gain",
    "constant",
    "eye",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_GAINS = {
    **dict.fromkeys(["linear", *_CONVOLUTIONS, "sigmoid"], 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}
_new_values = returns_new_value("nn.Param(values), or model = model.map(fn)")

if not TYPE_CHECKING:  # or type checkers would accept any attribute

    def __getattr__(name: str) -> None:
        advice = "{}, which returns new values for nn.Param(...) or model.map(...)".format
        raise pytorch_hints.missing_in(
            __name__, name, {f"{known}_": advice(known) for known in __all__}
        )


@explain_keywords
def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The recommended gain for a nonlinearity. `param` is leaky_relu's slope."""
    return _gain("calculate_gain", nonlinearity, param)


@_new_values
@explain_keywords
def constant(tensor: Tensor, val: float) -> Tensor:
    """`val` everywhere."""
    checks.tensors("constant", tensor)
    return creation.full_like(tensor, val)


@_new_values
@explain_keywords
def ones(tensor: Tensor) -> Tensor:
    """Ones everywhere."""
    checks.tensors("ones", tensor)
    return creation.ones_like(tensor)


@_new_values
@explain_keywords
def zeros(tensor: Tensor) -> Tensor:
    """Zeros everywhere."""
    checks.tensors("zeros", tensor)
    return creation.zeros_like(tensor)


@_new_values
@explain_keywords
def eye(tensor: Tensor) -> Tensor:
    """A matrix with ones on its diagonal."""
    checks.tensors("eye", tensor)
    if tensor.ndim != 2:
        raise ShapeError(f"eye: shape {tensor.shape} is not a matrix.")
    rows, columns = (creation.positions_along(tensor, axis) for axis in (0, 1))
    return (rows == columns).astype(tensor.dtype)


@_new_values
@explain_keywords
def uniform(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Values drawn uniformly between `a` and `b`."""
    checks.floats("uniform", tensor)
    return sampling.uniform(tensor.shape, a, b, dtype=tensor.dtype, device=tensor.device)


@_new_values
@explain_keywords
def normal(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Normally distributed values."""
    checks.floats("normal", tensor)
    return sampling.normal(tensor.shape, mean, std, dtype=tensor.dtype, device=tensor.device)


@_new_values
@explain_keywords
def trunc_normal(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """Normal values truncated to [a, b]. The bounds are values, not multiples of `std`.

    It uses rejection sampling, so it cannot be compiled.
    """
    name = "trunc_normal"
    checks.floats(name, tensor)
    for role, value in {"mean": mean, "std": std, "a": a, "b": b}.items():
        checks.between(name, role, value, -math.inf, math.inf)
    if not (0 < std < math.inf and a < b and math.isfinite(mean)):
        raise ArgumentError(
            f"{name}: expected a finite mean, std > 0 and a < b, got {mean=}, {std=}, {a=}, {b=}."
        )
    like = creation.zeros_like(tensor, dtype=dtypes.widened(tensor.dtype))
    low, high = (a - mean) / std, (b - mean) / std
    values, done = _truncated_candidates(like, low, high)
    while not done.all():
        more, accepted = _truncated_candidates(like, low, high)
        values, done = logic.where(done, values, more), done | accepted
    values = values * std + mean
    return logic.where(values < a, a, logic.where(values > b, b, values)).astype(tensor.dtype)


def _truncated_candidates(like: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """One round of rejection sampling from the standard normal: values, and which to keep."""
    if NormalDist().cdf(high) - NormalDist().cdf(low) > 0.3:
        values = normal(like)
        return values, (values >= low) & (values <= high)
    # Normal draws would rarely land in a narrow or distant interval, so propose uniform ones.
    peak = min(max(0.0, low), high)
    reach = math.hypot(peak, 6)  # beyond it, the density is under 2e-8 of the peak's
    offsets = uniform(like, max(low, -reach) - peak, min(high, reach) - peak)
    return offsets + peak, uniform(like) < (-offsets * (peak + offsets / 2)).exp()


@_new_values
@explain_keywords
def xavier_uniform(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform, with a variance of gain ** 2 * 2 / (fan_in + fan_out)."""
    bound = math.sqrt(3) * _xavier_std("xavier_uniform", tensor, gain)
    return uniform(tensor, -bound, bound)


@_new_values
@explain_keywords
def xavier_normal(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal, with a variance of gain ** 2 * 2 / (fan_in + fan_out)."""
    return normal(tensor, 0, _xavier_std("xavier_normal", tensor, gain))


@_new_values
@explain_keywords
def kaiming_uniform(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Uniform, with a variance of calculate_gain(nonlinearity, a) ** 2 / fan."""
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform", tensor, a, mode, nonlinearity)
    return uniform(tensor, -bound, bound)


@_new_values
@explain_keywords
def kaiming_normal(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Normal, with a variance of calculate_gain(nonlinearity, a) ** 2 / fan."""
    return normal(tensor, 0, _kaiming_std("kaiming_normal", tensor, a, mode, nonlinearity))


@_new_values
@explain_keywords
def orthogonal(tensor: Tensor, gain: float = 1) -> Tensor:
    """`gain` times a random matrix [rows, all other axes] with orthonormal rows or columns.

    NumPy factors the matrix, so this cannot be compiled.
    """
    _fans("orthogonal", tensor)
    gain = checks.between("orthogonal", "gain", gain, -math.inf, math.inf)
    rows, columns = len(tensor), math.prod(tensor.shape[1:])
    shape = max(rows, columns), min(rows, columns)
    tall = sampling.normal(shape, dtype=dtypes.widened(tensor.dtype), device=tensor.device)
    q, r = np.linalg.qr(tall.numpy().astype(np.float64))
    q *= np.copysign(gain, np.diagonal(r))  # QR's own choice of signs would skew the distribution
    matrix = q.T if rows < columns else q
    return creation.tensor(matrix.reshape(tensor.shape), tensor.dtype, tensor.device)


def _gain(name: str, nonlinearity: str, slope: float | None) -> float:
    if nonlinearity == "leaky_relu":
        slope = 0.01 if slope is None else slope
        return math.sqrt(2 / (1 + checks.between(name, "slope", slope, -math.inf, math.inf) ** 2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ArgumentError(f"{name}: no gain is known for {nonlinearity!r}. Use one of: {known}.")
    if slope:
        raise ArgumentError(f"{name}: only 'leaky_relu' takes a slope, not {nonlinearity!r}.")
    return _GAINS[nonlinearity]


def _fans(name: str, tensor: Tensor) -> dict[str, int]:
    """The fan-in and fan-out of a weight [out, in, *kernel]."""
    checks.floats(name, tensor)
    if tensor.ndim < 2:
        raise ShapeError(
            f"{name}: a weight has two axes or more, got shape {tensor.shape}. "
            "Leave out biases and the weights of norms."
        )
    outputs, inputs, *kernel = tensor.shape
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def _xavier_std(name: str, tensor: Tensor, gain: float) -> float:
    fans = sum(_fans(name, tensor).values())
    return checks.between(name, "gain", gain, 0, math.inf) * math.sqrt(2 / max(fans, 1))


def _kaiming_std(name: str, tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(name, tensor)
    if mode not in fans:
        raise ArgumentError(f"{name}: mode must be 'fan_in' or 'fan_out', got {mode!r}.")
    return _gain(name, nonlinearity, slope) / math.sqrt(max(fans[mode], 1))
