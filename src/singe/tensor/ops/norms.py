"""Sums of squares that neither overflow nor underflow, and the joint norm of several tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from singe.core.ops import Shape
from singe.graph import tracing
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import arithmetic, conversion, creation, functions, logic, reduction, rounding

_SAFE_EXPONENT = 30  # float32 can square and add up numbers between 2 ** -30 and 2 ** 30
_MOST_EXPONENT = 1000  # keeps the factor finite even for the smallest float64


def safe_factor(x: Tensor, axes: Shape) -> Tensor:
    """A scale factor for each slice along these axes, so that its sum of squares stays in range.

    It is 1 for ordinary values. Otherwise it is a power of two, so multiplying by it is exact.
    """
    return _factor_for(_peak(x, axes))


def joint_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The Euclidean norm of all the tensors together, on the device of the first."""
    norm, factor = _scaled_norm([conversion.widen(x) for x in tensors])
    return norm if factor is None else norm / factor


def clipped(
    tensors: Sequence[Tensor], limit: Operand, measured: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """The tensors scaled down to a joint norm of at most `limit`, by PyTorch's formula.

    The norm is that of `measured`, if given.
    """
    wide = [conversion.widen(x) for x in tensors]
    norm, factor = _scaled_norm(wide if measured is None else [*map(conversion.widen, measured)])
    if factor is None:
        steps = [arithmetic.minimum(limit / (norm + 1e-6), 1.0)]
    else:
        # In two steps, since the true norm may overflow and the whole ratio may underflow.
        norm, factor = norm / arithmetic.maximum(factor, 1), arithmetic.minimum(factor, 1)
        ratio = limit / (norm + 1e-6 * factor)
        is_within = ratio * factor >= 1
        steps = [logic.where(is_within, 1, step) for step in (factor, ratio)]
    for step in steps:
        wide = [x * _beside(x, step) for x in wide]
    return [y.astype(x.dtype) for x, y in zip(tensors, wide, strict=True)]


def _scaled_norm(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The joint norm times a scale factor that keeps it in range, and that factor or None."""
    if tracing.thread.trace is None:  # uncompiled, try the unscaled norm first
        norm = _plain_norm(tensors)
        if 2.0**-_SAFE_EXPONENT < norm.item() < 2.0**_SAFE_EXPONENT:
            return norm, None
    peaks = (_peak(x, tuple(range(x.ndim))).reshape(()).to(tensors[0].device) for x in tensors)
    factor = _factor_for(functools.reduce(arithmetic.maximum, peaks))
    # A factor for float64 may not fit in float32, so mixed types all take the wider one.
    scaled = [x.astype(factor.dtype) * factor.to(x.device) for x in tensors]
    return _plain_norm(scaled), factor


def _plain_norm(tensors: Sequence[Tensor]) -> Tensor:
    squares = ((x * x).sum().to(tensors[0].device) for x in tensors)
    return functions.sqrt(functools.reduce(operator.add, squares))


def _peak(x: Tensor, axes: Shape) -> Tensor:
    if not x.size:
        return creation.zeros((), dtype=x.dtype, device=x.device)
    return reduction.max(arithmetic.abs(x.detach()), axis=axes, keepdims=True)


def _factor_for(peak: Tensor) -> Tensor:
    is_usable = (peak > 0) & logic.isfinite(peak)
    exponent = rounding.floor(functions.log2(logic.where(is_usable, peak, 1)))
    change = arithmetic.clip(exponent, -_SAFE_EXPONENT, _SAFE_EXPONENT) - exponent
    return arithmetic.pow(2.0, arithmetic.minimum(change, _MOST_EXPONENT))


def _beside(x: Tensor, scalar: Tensor) -> Tensor:
    return scalar.astype(x.dtype).to(x.device)
