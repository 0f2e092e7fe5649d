"""The table from primitives to NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from singe.backends.reference import convolution, indexing
from singe.backends.reference.erf import erf
from singe.backends.reference.philox import random_bits
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape

_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.NEGATIVE: np.negative,
    Op.ABS: np.abs,
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.TANH: np.tanh,
    Op.ERF: erf,
    Op.FLOOR: np.floor,
    Op.ROUND: np.rint,
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.divide,
    Op.FLOOR_DIVIDE: np.floor_divide,
    Op.REMAINDER: np.remainder,
    Op.MAXIMUM: np.maximum,
    Op.MINIMUM: np.minimum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHIFT_LEFT: np.left_shift,
    Op.SHIFT_RIGHT: np.right_shift,
    Op.EQUAL: np.equal,
    Op.NOT_EQUAL: np.not_equal,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.WHERE: np.where,
    Op.MATMUL: np.matmul,
}
_CONVOLUTIONS = {
    Op.CONV: convolution.forward,
    Op.CONV_INPUT_GRAD: convolution.input_gradient,
    Op.CONV_WEIGHT_GRAD: convolution.weight_gradient,
}
_MOVEMENTS = frozenset({Op.RESHAPE, Op.BROADCAST, Op.PERMUTE, Op.SLICE, Op.PLACE, Op.CONCAT})


class NumpyBackend:
    device = "numpy"

    def run(self, op: Op, inputs: Sequence[Array], shape: Shape, dtype: DType, attrs: Any) -> Array:
        if op in _MOVEMENTS:
            return _move(op, inputs, shape, attrs)
        # Overflow and NaN are values here, as they are in compiled code, not warnings.
        with np.errstate(all="ignore"):
            if dtype.is_half:
                inputs = [x.astype(np.float32) if x.dtype == dtype.numpy else x for x in inputs]
            return np.asarray(self._compute(op, inputs, shape, dtype, attrs), dtype.numpy)

    def _compute(
        self, op: Op, inputs: Sequence[Array], shape: Shape, dtype: DType, attrs: Any
    ) -> Any:
        if op in _FUNCTIONS:
            return _FUNCTIONS[op](*inputs)
        # NumPy sums pairwise only along the last axis; a wide total is accurate along any.
        total = np.float64 if dtype.is_float else dtype.numpy
        match op:
            case Op.FULL:
                number = np.asarray(attrs).astype(dtype.numpy)
                return np.broadcast_to(number, shape) if shape else number
            case Op.IOTA:
                return np.arange(math.prod(shape)).reshape(shape)
            case Op.RANDOM_BITS:
                return random_bits(int(inputs[0]), int(inputs[1]), math.prod(shape)).reshape(shape)
            case Op.CAST:
                return _cast(inputs[0], dtype)
            case Op.MATH:
                return getattr(np, attrs)(*inputs)
            case Op.UNFOLD:
                return convolution.unfold(inputs[0], shape, attrs)
            case Op.FOLD:
                return convolution.fold(inputs[0], shape, attrs)
            case Op.GATHER:
                return indexing.gather(inputs[0], inputs[1], shape, attrs)
            case Op.SCATTER | Op.SCATTER_ADD:
                return indexing.scatter(*inputs, axis=attrs, add=op is Op.SCATTER_ADD)
            case Op.ARGSORT:
                x = inputs[0]
                return _cast(x, dtypes.widened(dtypes.from_numpy(x.dtype))).argsort(
                    attrs, stable=True
                )
            case Op.CUMULATIVE_SUM:
                return inputs[0].cumsum(attrs, total)
            case Op.CUMULATIVE_PROD:
                return inputs[0].cumprod(attrs, total)
            case Op.SUM:
                return inputs[0].sum(attrs, total, keepdims=True)
            case Op.PROD:
                return inputs[0].prod(attrs, total, keepdims=True)
            case Op.MAX:
                return inputs[0].max(attrs, keepdims=True)
            case Op.MIN:
                return inputs[0].min(attrs, keepdims=True)
        return _CONVOLUTIONS[op](inputs[0], inputs[1], shape, attrs)

    def from_numpy(self, array: Array) -> Array:
        return array

    def to_numpy(self, storage: Array) -> Array:
        return storage

    def check(self, failed: Array, witness: Array, error: Callable[[int], Exception]) -> None:
        if failed:
            raise error(int(witness))


def _move(op: Op, inputs: Sequence[Array], shape: Shape, attrs: Any) -> Array:
    x = inputs[0]
    match op:
        case Op.RESHAPE:
            return x.reshape(shape)
        case Op.BROADCAST:
            return np.broadcast_to(x, shape)
        case Op.PERMUTE:
            return x.transpose(attrs)
        case Op.SLICE:
            return x[(*attrs.slices(shape), ...)]
        case Op.PLACE:
            result = np.zeros(shape, x.dtype)
            result[attrs.slices(x.shape)] = x
            return result
    return np.concatenate(inputs, attrs)


def _cast(x: Array, dtype: DType) -> Array:
    source = dtypes.from_numpy(x.dtype)
    if source.is_half:
        x = x.astype(np.float32)
    if dtype.is_half:
        return x.astype(np.float32)  # the caller rounds it once more, as every device does
    if not (source.is_float and dtype.is_int):
        return x.astype(dtype.numpy)
    # C leaves floats that don't fit undefined, and NumPy follows it.
    low, high = dtype.limits
    fitting = np.where((x > low) & (x < high), x, 0).astype(dtype.numpy)
    return np.where(x >= high, high, np.where(x <= low, low, fitting))
