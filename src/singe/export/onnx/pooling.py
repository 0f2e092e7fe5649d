"""Rules that recognise means and pooling."""

from __future__ import annotations

import math

from singe.core.ops import Op
from singe.export.onnx.simplifying import is_number
from singe.export.onnx.sizes import is_static, product
from singe.export.onnx.terms import Builder, Fused, Term, fits_float32


def mean(build: Builder, term: Term) -> Term | None:
    """A sum divided by the number of its terms."""
    match term:
        case Term(Op.DIVIDE, [dividend, Term(Op.FULL, _, count)]):
            total = dividend.inputs[0] if dividend.op is Op.RESHAPE else dividend
            if total.op is Op.SUM and count == product(
                total.inputs[0].shape[n] for n in total.attrs
            ):
                return build.reshape(
                    build.like(total, Fused.MEAN, total.inputs, total.attrs), term.shape
                )
    return None


def mean_of_images(build: Builder, term: Term) -> Term | None:
    """The mean of each channel doesn't depend on how its pixels were regrouped."""
    match term:
        case Term(Fused.MEAN, [Term(Op.RESHAPE, [x])], axes) if len(x.shape) == 4 and min(axes) > 1:
            if term.shape == (*x.shape[:2], *[1] * (len(term.shape) - 2)):
                pooled = build.term(Fused.MEAN, (x,), (*x.shape[:2], 1, 1), x.dtype, (2, 3))
                return build.reshape(pooled, term.shape)
    return None


def pooling(build: Builder, term: Term) -> Term | None:
    """The maximum or mean of each window. For the maximum, padding must be hidden behind -inf."""
    match term:
        case Term(Fused.MEAN, [windows]):
            return _pooled(build, term, windows, Fused.AVERAGE_POOL)
        case Term(Op.MAX, [Term(Op.UNFOLD, _, window) as windows]):
            if not any(map(any, window.padding)):
                return _pooled(build, term, windows, Fused.MAX_POOL)
        case Term(
            Op.MAX,
            [Term(Op.WHERE, [Term(Op.LESS, [Term(Op.FULL, _, 0), cover]), windows, outside])],
        ) if windows.op is Op.UNFOLD and is_number(outside) and outside.attrs == -math.inf:
            ones = build.full(1.0, (1, 1, *windows.inputs[0].shape[2:]), term.dtype)
            shape = (1, 1, *windows.shape[2:])
            if cover is build.term(Op.UNFOLD, (ones,), shape, term.dtype, windows.attrs):
                return _pooled(build, term, windows, Fused.MAX_POOL)
    return None


def sum_of_windows(build: Builder, term: Term) -> Term | None:
    """The sum of each window is its mean times its size."""
    if term.op is not Op.SUM or term.is_known:
        return None
    (windows,) = term.inputs
    if (means := _pooled(build, term, windows, Fused.AVERAGE_POOL)) is None:
        return None
    (pooled,) = means.inputs
    size = build.full(product(windows.shape[axis] for axis in term.attrs), (), term.dtype)
    return build.reshape(build.like(pooled, Op.MULTIPLY, (pooled, size)), term.shape)


def _pooled(build: Builder, reduction: Term, windows: Term, op: Fused) -> Term | None:
    if windows.op is not Op.UNFOLD or not fits_float32(windows):
        return None
    (x,), window = windows.inputs, windows.attrs
    rank, kernel = len(x.shape), windows.shape[len(x.shape) :]
    if reduction.attrs != tuple(range(rank, len(windows.shape))) or not is_static(*kernel):
        return None
    # ONNX Runtime takes up to three spatial axes, and no padding as wide as the kernel.
    is_wide = any(max(pads) >= taps for pads, taps in zip(window.padding, kernel, strict=True))
    if rank > 5 or is_wide or (op is Fused.AVERAGE_POOL and max(window.dilation) > 1):
        return None
    pooled = build.term(op, (x,), windows.shape[:rank], x.dtype, (kernel, window))
    return build.reshape(pooled, reduction.shape)
