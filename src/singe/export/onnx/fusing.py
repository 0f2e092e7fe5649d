"""Rules that recognise composed ops, so that runtimes can use their own kernels for them.

Equal terms are one object by now, so `is` tells whether a pattern uses the same value twice.
"""

from __future__ import annotations

import math

from singe.core.ops import Op
from singe.export.onnx.pooling import mean, mean_of_images, pooling, sum_of_windows
from singe.export.onnx.simplifying import is_number
from singe.export.onnx.sizes import is_static
from singe.export.onnx.terms import Builder, Fused, Rule, Term, fits_float32

GELU_CUBIC = 0.044715
GELU_SLOPE = math.sqrt(2 / math.pi)


def rectifier(build: Builder, term: Term) -> Term | None:
    match term:
        case Term(Op.MAXIMUM, [x, Term(Op.FULL, _, 0)]) if x.dtype.is_float:
            return build.like(term, Fused.RELU, (x,))
        case Term(
            Op.WHERE, [Term(Op.LESS, [Term(Op.FULL, _, 0), x]), y, Term(Op.MULTIPLY, [z, c])]
        ):
            if x is y is z and is_number(c) and fits_float32(term):
                return build.like(term, Fused.LEAKY_RELU, (x,), float(c.attrs))
        case Term(
            Op.WHERE,
            [
                Term(Op.LESS_EQUAL, [x, low]),
                floor,
                Term(Op.WHERE, [Term(Op.LESS_EQUAL, [high, y]), ceiling, z]),
            ],
        ) if x is y is z and low is floor and high is ceiling and x.dtype.is_float:
            if is_number(low) and is_number(high) and low.attrs <= high.attrs:
                return build.like(term, Fused.CLIP, (x, low, high))
    return None


def sigmoid(build: Builder, term: Term) -> Term | None:
    match term:
        case Term(
            Op.DIVIDE,
            [
                Term(Op.FULL, _, 1),
                Term(Op.ADD, [Term(Op.FULL, _, 1), Term(Op.EXP, [Term(Op.NEGATIVE, [x])])]),
            ],
        ):
            return build.like(term, Fused.SIGMOID, (x,))
    return None


def gelu(build: Builder, term: Term) -> Term | None:
    """x * (0.5 + 0.5 * erf(x * sqrt(0.5))), or the formula with tanh."""
    match term:
        case Term(Op.MULTIPLY, [x, Term(Op.ADD, [Term(Op.FULL, _, 0.5), rest])]):
            match _without_factor(rest, 0.5):
                case Term(Op.ERF, [inner]) if _without_factor(inner, math.sqrt(0.5)) is x:
                    return build.like(term, Fused.GELU, (x,))
        case Term(Op.MULTIPLY, [half, Term(Op.ADD, [Term(Op.FULL, _, 1), Term(Op.TANH, [inner])])]):
            match _without_factor(inner, GELU_SLOPE):
                case Term(Op.ADD, [x, Term(Op.MULTIPLY, [Term(Op.MULTIPLY, [small, y]), z])]):
                    if (
                        x
                        is y
                        is z
                        is _without_factor(half, 0.5)
                        is _without_factor(small, GELU_CUBIC)
                    ):
                        return build.like(term, Fused.GELU_TANH, (x,))
    return None


def _without_factor(term: Term, factor: float) -> Term | None:
    if term.op is Op.MULTIPLY:
        for number, other in (term.inputs, term.inputs[::-1]):
            if number.op is Op.FULL and number.attrs == factor:
                return other
    return None


def softmax(build: Builder, term: Term) -> Term | None:
    match term:
        case Term(Op.DIVIDE, [Term(Op.EXP, [shifted]) as weights, Term(Op.SUM, [summed], [axis])]):
            if summed is weights and (x := _before_shift(shifted, axis)):
                return build.like(term, Fused.SOFTMAX, (x,), axis)
        case Term(
            Op.SUBTRACT, [shifted, Term(Op.LOG, [Term(Op.SUM, [Term(Op.EXP, [y])], [axis])])]
        ):
            if y is shifted and (x := _before_shift(shifted, axis)):
                return build.like(term, Fused.LOG_SOFTMAX, (x,), axis)
    return None


def _before_shift(term: Term, axis: int) -> Term | None:
    match term:
        case Term(Op.SUBTRACT, [x, Term(Op.MAX, [y], axes)]) if x is y and axes == (axis,):
            return x
    return None


def attention_weights(build: Builder, term: Term) -> Term | None:
    """The softmax of attention, in which a query that sees no key gets zeros."""
    match term:
        case Term(
            Op.DIVIDE,
            [
                Term(Op.EXP, [Term(Op.SUBTRACT, [x, Term(Op.WHERE, [blind, zero, peak])])]) as top,
                Term(Op.WHERE, [again, Term(Op.FULL, _, 1), Term(Op.SUM, [summed], axes)]),
            ],
        ) if again is blind and summed is top and axes == (len(x.shape) - 1,):
            is_peak = (peak.op, peak.inputs, peak.attrs) == (Op.MAX, (x,), axes)
            never = build.full(-math.inf, (), x.dtype)
            is_blind = (blind.op, blind.inputs) == (Op.EQUAL, (peak, never))
            if is_peak and is_blind and is_number(zero) and zero.attrs == 0:
                return build.like(term, Fused.SOFTMAX_OR_ZEROS, (x,))
    return None


def normalization(build: Builder, term: Term) -> Term | None:
    """(x - mean) * (1 / sqrt(variance + epsilon)), measured over the last axes or stored."""
    if term.op is not Op.MULTIPLY or not fits_float32(term):
        return None
    centred, scale = term.inputs
    if centred.op is not Op.SUBTRACT or centred.inputs[0].shape != term.shape:
        return None
    x, centre = centred.inputs
    if (means := _per_channel(build, centre, x)) and (scales := _per_channel(build, scale, x)):
        if (spread := _under_root(scales)) and spread[0].shape == means.shape:
            operands = (x, *_plain_affine(build, means), means, spread[0])
            return build.like(term, Fused.BATCH_NORM, operands, spread[1])
        return None
    match centre, _under_root(scale):
        case Term(Fused.MEAN, [y], axes), (Term(Fused.MEAN, [squares], same), epsilon):
            is_variance = (squares.op, squares.inputs) == (Op.MULTIPLY, (centred, centred))
            are_last = axes == same == tuple(range(axes[0], len(x.shape)))
            if y is x and is_variance and are_last and is_static(*x.shape[axes[0] :]):
                ones = build.full(1.0, x.shape[axes[0] :], x.dtype)
                return build.like(term, Fused.LAYER_NORM, (x, *_plain_affine(build, ones)), epsilon)
    return None


def _under_root(term: Term) -> tuple[Term, float] | None:
    match term:
        case Term(Op.DIVIDE, [Term(Op.FULL, _, 1), Term(Op.SQRT, [Term(Op.ADD, [x, epsilon])])]):
            return (x, float(epsilon.attrs)) if is_number(epsilon) else None
    return None


def _plain_affine(build: Builder, like: Term) -> tuple[Term, Term]:
    return build.full(1.0, like.shape, like.dtype), build.full(0.0, like.shape, like.dtype)


def _per_channel(build: Builder, term: Term, x: Term) -> Term | None:
    """As a vector, a known term that has one value for each channel of x."""
    if len(x.shape) < 2 or not term.is_known or not is_static(x.shape[1]):
        return None
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    return build.reshape(term, shape[:1]) if term.shape in (shape, (1, *shape)) else None


def absorb_affine(build: Builder, term: Term) -> Term | None:
    """A norm takes in the scale and then the bias that follow it, and a convolution the bias."""
    if term.op not in (Op.MULTIPLY, Op.ADD):
        return None
    y, other = term.inputs
    if y.op in (Op.CONV, Op.CONV_INPUT_GRAD) and term.op is Op.ADD and len(y.inputs) == 2:
        bias = _per_channel(build, other, y)
        return bias and build.like(y, y.op, (*y.inputs, bias), y.attrs)
    if y.op not in (Fused.LAYER_NORM, Fused.BATCH_NORM):
        return None
    x, scale, bias, *statistics = y.inputs
    ones, zeros = _plain_affine(build, scale)
    vector = _per_channel(build, other, y) if statistics else other
    if not vector or not vector.is_known or vector.shape != scale.shape or bias is not zeros:
        return None
    if term.op is Op.ADD:
        return build.like(y, y.op, (x, scale, vector, *statistics), y.attrs)
    return build.like(y, y.op, (x, vector, bias, *statistics), y.attrs) if scale is ones else None


def gemm(build: Builder, term: Term) -> Term | None:
    """A product of matrices reads its second operand transposed, and adds a bias, at no cost."""
    match term:
        case Term(Op.MATMUL, [a, b]) if len(term.shape) == 2 and term.dtype.is_float:
            transposed = b.op is Op.PERMUTE
            return build.like(term, Fused.GEMM, (a, b.inputs[0] if transposed else b), transposed)
        case Term(Op.ADD, [Term(Fused.GEMM, [a, b], transposed) as y, bias]):
            if bias.is_known and bias.shape == y.shape[1:]:
                return build.like(term, Fused.GEMM, (a, b, bias), transposed)
    return None


FUSIONS: list[Rule] = [
    rectifier,
    sigmoid,
    gelu,
    softmax,
    attention_weights,
    mean,
    mean_of_images,
    pooling,
    normalization,
    absorb_affine,
]
LAST_FUSIONS: list[Rule] = [gemm, sum_of_windows]
"""These would hide the products and sums that other rules look for."""
