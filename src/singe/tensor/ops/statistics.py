"""Reductions composed of several steps. Half precision is computed in float32."""

from __future__ import annotations

import math

from singe.core import dtypes
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape
from singe.graph.free_sizes import is_free
from singe.tensor import checks
from singe.tensor.base import Axes, Operand, Tensor
from singe.tensor.ops import arithmetic, conversion, creation, functions, logic, norms, reduction


@explain_keywords
def var(
    x: Tensor, /, *, axis: Axes = None, correction: Operand = 0.0, keepdims: bool = False
) -> Tensor:
    """The variance, with the divisor n - correction. PyTorch's default is `correction=1`."""
    x = conversion.as_float("var", x)
    axes, wide = checks.axes("var", axis, x.ndim), conversion.widen(x)
    # A variance in range needs no more than this, and the gradient is divided by its square.
    factor = arithmetic.clip(norms.safe_factor(wide, axes), 2.0**-32, 1)
    y = _variance("var", wide * factor, axes, correction) / (factor * factor)
    return reduction.finish(y, axes, keepdims).astype(x.dtype)


@explain_keywords
def std(
    x: Tensor, /, *, axis: Axes = None, correction: Operand = 0.0, keepdims: bool = False
) -> Tensor:
    """The square root of `var`. Where it is 0, so is its gradient."""
    x = conversion.as_float("std", x)
    axes, wide = checks.axes("std", axis, x.ndim), conversion.widen(x)
    factor = norms.safe_factor(wide, axes)
    y = _root(_variance("std", wide * factor, axes, correction), 2) / factor
    return reduction.finish(y, axes, keepdims).astype(x.dtype)


def _variance(name: str, x: Tensor, axes: Shape, correction: Operand) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    deviation = x - reduction.mean(x, axis=axes, keepdims=True)
    total = reduction.sum(deviation * deviation, axis=axes, keepdims=True)
    if isinstance(correction, Tensor):
        return total / logic.where(correction < count, count - correction, math.nan).astype(x.dtype)
    correction = checks.between(name, "correction", correction, 0, math.inf)
    if is_free(count):
        if not correction:
            return total / count
        left = creation.full((), count - correction, dtype=dtypes.float64, device=x.device)
        return total / logic.where(left > 0, left, math.nan).astype(x.dtype)
    return total / (count - correction if correction < count else math.nan)


@explain_keywords
def logsumexp(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow. Where all are -inf it is -inf, with zero gradients."""
    x = conversion.as_float("logsumexp", x)
    axes = checks.axes("logsumexp", axis, x.ndim)
    wide = conversion.widen(x)
    peak = _finite_extreme(wide, axes, greatest=True, otherwise=0)
    total = reduction.sum(functions.exp(wide - peak), axis=axes, keepdims=True)
    nothing = total == 0
    y = logic.where(nothing, -math.inf, functions.log(logic.where(nothing, 1, total)) + peak)
    return reduction.finish(y, axes, keepdims).astype(x.dtype)


@explain_keywords
def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """sum(|x| ** ord) ** (1 / ord), without overflow. Where it is 0, so is its gradient.

    `ord=0` counts the elements that aren't zero; inf and -inf give the extremes of |x|.
    """
    x = conversion.as_float("vector_norm", x)
    axes = checks.axes("vector_norm", axis, x.ndim)
    ord = checks.between("vector_norm", "ord", ord, -math.inf, math.inf)
    return reduction.finish(_norm(conversion.widen(x), axes, ord), axes, keepdims).astype(x.dtype)


def _norm(x: Tensor, axes: Shape, order: float) -> Tensor:
    magnitude = arithmetic.abs(x)
    if order == 0:
        return reduction.sum(x != 0, axis=axes, keepdims=True)
    if order == 1 or (order > 0 and not x.size):
        return reduction.sum(magnitude, axis=axes, keepdims=True)
    if math.isinf(order):
        return (reduction.max if order > 0 else reduction.min)(magnitude, axis=axes, keepdims=True)
    # The norm is homogeneous, so a constant scale leaves every derivative exact.
    scale = _finite_extreme(magnitude, axes, greatest=order > 0, otherwise=1)
    scale = logic.where(scale == 0, 1, scale)
    if order == 2:
        powers = (x / scale) ** 2
    else:
        zero = x == 0
        powers = logic.where(zero, 1, magnitude / scale) ** order
        powers = logic.where(zero, 0 if order > 0 else math.inf, powers)
    return _root(reduction.sum(powers, axis=axes, keepdims=True), order) * scale


def _root(x: Tensor, order: float) -> Tensor:
    """x ** (1 / order), with a gradient of 0 at 0 instead of an infinite one."""
    if order < 0:
        return x ** (1 / order)
    zero = x == 0
    safe = logic.where(zero, 1, x)
    return logic.where(zero, 0, functions.sqrt(safe) if order == 2 else safe ** (1 / order))


def _finite_extreme(x: Tensor, axes: Shape, *, greatest: bool, otherwise: float) -> Tensor:
    """An untracked extreme along the axes, or `otherwise` where there is no finite one."""
    if not x.size:
        return creation.full((), otherwise, dtype=x.dtype, device=x.device)
    extreme = (reduction.max if greatest else reduction.min)(x.detach(), axis=axes, keepdims=True)
    return logic.where(logic.isfinite(extreme), extreme, otherwise)
