"""Random tensors. One seed gives the same bits on every device, compiled or not."""

from __future__ import annotations

import math

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape
from singe.graph.free_sizes import within_limit
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import along_axis, conversion, creation, functions, logic, sorting
from singe.tensor.ops.creation import ShapeLike
from singe.tensor.random import stream

_PRECISION = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


@explain_keywords
def uniform(
    shape: ShapeLike,
    low: Operand = 0,
    high: Operand = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Floats drawn uniformly between `low` and `high`."""
    dtype = checks.float_type("uniform", dtype)
    sizes, device = _placement("uniform", shape, device, low, high)
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        checks.between("uniform", "high", high, low, math.inf)
    return (_unit(sizes, dtype, device) * (high - low) + low).astype(dtype)


@explain_keywords
def normal(
    shape: ShapeLike,
    mean: Operand = 0,
    std: Operand = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Normally distributed floats."""
    dtype = checks.float_type("normal", dtype)
    sizes, device = _placement("normal", shape, device, mean, std)
    if not isinstance(std, Tensor):
        checks.between("normal", "std", std, 0, math.inf)
    # Box-Muller, in float64 so that the devices' different logs and cosines round alike.
    radius = functions.sqrt(-2 * functions.log(1 - _unit(sizes, dtypes.float64, device)))
    angle = _unit(sizes, dtypes.float32, device).astype(dtypes.float64) * math.tau
    standard = (radius * functions.cos(angle)).astype(dtypes.widened(dtype))
    return (standard * std + mean).astype(dtype)


@explain_keywords
def bernoulli(
    shape: ShapeLike, p: Operand, *, dtype: DType | None = None, device: str | None = None
) -> Tensor:
    """True with probability `p`, as bools unless `dtype` is given."""
    sizes, device = _placement("bernoulli", shape, device, p)
    if not isinstance(p, Tensor):
        checks.between("bernoulli", "p", p, 0, 1)
    return (_unit(sizes, dtypes.float32, device) < p).astype(dtype or dtypes.bool_)


@explain_keywords
def randint(
    shape: ShapeLike,
    low: int | Tensor,
    high: int | Tensor,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Ints drawn uniformly from [low, high). The type is int64 unless one is given.

    Each is 63 random bits modulo the range, so the relative bias is under range / 2 ** 62.
    """
    dtype = _int_type("randint", dtype)
    sizes, device = _placement("randint", shape, device, low, high)
    low, high = _bound("low", low), _bound("high", high)
    span = high - low
    for extreme in (low, high - 1):
        _require_fitting("randint", extreme, dtype)
    if isinstance(span, Tensor):
        along_axis.require_none(span <= 0, span, _bad_range)
    elif not (within_limit(1, span) and within_limit(span, 2**63)):
        raise _bad_range(span)
    bits = _wide_bits(sizes, device)
    offsets = bits if type(span) is int and span == 2**63 else bits % span
    return (offsets + low).astype(dtype)


@explain_keywords
def permutation(n: int, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """The ints below `n` in a random order. The type is int64 unless one is given."""
    count = checks.size("permutation", "n", n, least=0)
    dtype = _int_type("permutation", dtype)
    _require_fitting("permutation", max(count - 1, 0), dtype)
    return sorting.argsort(_wide_bits((count,), device)).astype(dtype)


@explain_keywords
def categorical(*, logits: Tensor, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """[..., classes] -> [...]: a class for each row, with the probabilities softmax(logits).

    A class whose logit is -inf is never drawn. The type is int64 unless one is given.
    """
    checks.floats("categorical", logits)
    if not logits.ndim or not logits.shape[-1]:
        raise ShapeError(f"categorical: logits of shape {logits.shape} have no classes.")
    dtype = _int_type("categorical", dtype)
    _require_fitting("categorical", logits.shape[-1] - 1, dtype)
    logits = conversion.widen(logits.detach()).to(device or logits.device)
    peak = logits.max(-1, keepdims=True)
    along_axis.require_none(
        ~logic.isfinite(peak),
        creation.positions(peak.shape, peak.device),
        lambda row: ArgumentError(
            f"categorical: row {row} of the logits holds NaN or inf, or nothing but -inf."
        ),
    )
    # The Gumbel-max trick, with uniform values that are never 0 or 1.
    bits = stream.draw_bits(logits.shape, logits.device) & (2**23 - 1)
    noise = -functions.log(-functions.log((bits.astype(logits.dtype) + 0.5) * 2.0**-23))
    return (logits - peak + noise).argmax(-1).astype(dtype)


def _wide_bits(shape: Shape, device: str | None) -> Tensor:
    """63 random bits for each element, as int64."""
    upper, lower = (stream.draw_bits(shape, device).astype(dtypes.int64) for _ in range(2))
    return (upper & (2**31 - 1)) << 32 | lower & (2**32 - 1)


def _bound(role: str, value: int | Tensor) -> int | Tensor:
    if isinstance(value, Tensor) and value.dtype.is_int:
        return value.astype(dtypes.int64)
    return checks.size("randint", role, value)


def _bad_range(span: int) -> ArgumentError:
    return ArgumentError(f"randint: high - low must be from 1 to 2 ** 63, got {span}.")


def _require_fitting(name: str, value: int | Tensor, dtype: DType) -> None:
    if isinstance(value, Tensor):
        along_axis.require_none(
            value != value.astype(dtype),
            value,
            lambda number: ArgumentError(f"{name}: {number} does not fit {dtype}."),
        )
    else:
        checks.fitting(name, value, dtype)


def _int_type(name: str, dtype: DType | None) -> DType:
    dtype = dtypes.as_dtype(dtype or dtypes.int64)
    if not dtype.is_int:
        raise DTypeError(f"{name}: dtype must be an int type, got {dtype}.")
    return dtype


def _unit(shape: Shape, dtype: DType, device: str | None) -> Tensor:
    """Uniform values in [0, 1) that `dtype` can represent exactly, in its widened type."""
    precision = _PRECISION[dtype]
    total: Operand = 0
    for done in range(0, precision, 31):
        count = min(31, precision - done)
        bits = stream.draw_bits(shape, device) & (2**count - 1)
        part = bits.astype(dtypes.widened(dtype)) * 2.0 ** -(done + count)
        total = total + part if done else part
    assert isinstance(total, Tensor)
    return total


def _placement(
    name: str, shape: ShapeLike, device: str | None, *parameters: Operand
) -> tuple[Shape, str | None]:
    """The checked shape, and the device, which defaults to that of a tensor parameter."""
    sizes = checks.sizes(name, shape)
    for parameter in parameters:
        if isinstance(parameter, Tensor):
            if checks.broadcast(name, sizes, parameter.shape) != sizes:
                raise ShapeError(f"{name}: shape {parameter.shape} doesn't broadcast to {sizes}.")
            device = device or parameter.device
    return sizes, device
