"""The table from primitives to NumPy."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from singe.backends.numpy import convolution, indexing
from singe.backends.numpy.erf import erf
from singe.backends.numpy.philox import random_bits
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType, Number
from singe.core.ops import Op, Rounding, Shape, StridedSlice, functions_in, rounding_in

FUNCTIONS: dict[Op, Callable[..., Any]] = functions_in(np) | {Op.ERF: erf, Op.MATMUL: np.matmul}

_CONVOLUTIONS = {
    Op.CONV: convolution.forward,
    Op.CONV_INPUT_GRAD: convolution.input_gradient,
    Op.CONV_WEIGHT_GRAD: convolution.weight_gradient,
}
_MOVEMENTS: dict[Op, Callable[[Sequence[Array], Shape, Any], Array]] = {
    Op.RESHAPE: lambda inputs, shape, _: inputs[0].reshape(shape),
    Op.BROADCAST: lambda inputs, shape, _: np.broadcast_to(inputs[0], shape),
    Op.PERMUTE: lambda inputs, _, axes: inputs[0].transpose(axes),
    Op.SLICE: lambda inputs, shape, selection: inputs[0][(*selection.slices(shape), ...)],
    Op.PLACE: lambda inputs, shape, selection: _place(inputs[0], shape, selection),
    Op.CONCAT: lambda inputs, _, axis: np.concatenate(inputs, axis),
}

# Overflow and NaN are values here, as they are in compiled code, not warnings. Entering a copy of
# this context takes a tenth of the time of `np.errstate`.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
quiet_context = _QUIET.copy


class NumpyBackend:
    device = "numpy"

    def run(self, op: Op, inputs: Sequence[Array], shape: Shape, dtype: DType, attrs: Any) -> Array:
        function = FUNCTIONS.get(op)
        if function is not None and attrs is None and not dtype.is_half:
            return np.asarray(quiet_context().run(function, *inputs), dtype.numpy)
        if op in _MOVEMENTS:
            return _MOVEMENTS[op](inputs, shape, attrs)
        if not inputs:
            return quiet_context().run(_source, shape, dtype, attrs)
        return quiet_context().run(self._rounded, op, inputs, shape, dtype, attrs)

    def _rounded(
        self, op: Op, inputs: Sequence[Array], shape: Shape, dtype: DType, attrs: Any
    ) -> Array:
        if rounding_in(attrs) is Rounding.ALWAYS:
            inputs = [x.astype(dtypes.bfloat16.numpy).astype(np.float32) for x in inputs]
        if dtype.is_half:
            inputs = [x.astype(np.float32) if x.dtype == dtype.numpy else x for x in inputs]
        return np.asarray(self._compute(op, inputs, shape, dtype, attrs), dtype.numpy)

    def _compute(
        self, op: Op, inputs: Sequence[Array], shape: Shape, dtype: DType, attrs: Any
    ) -> Any:
        if op in FUNCTIONS:
            return FUNCTIONS[op](*inputs)
        # NumPy sums pairwise only along the last axis; a wide total is accurate along any.
        total = np.float64 if dtype.is_float else dtype.numpy
        match op:
            case Op.SUM:
                return np.add.reduce(inputs[0], attrs, total, keepdims=True)
            case Op.CAST:
                return _cast(inputs[0], dtype)
            case Op.RANDOM_BITS:
                return random_bits(inputs[0], inputs[1], shape)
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


def _source(shape: Shape, dtype: DType, number: Number | None) -> Array:
    """`FULL`, or without a number `IOTA`."""
    if number is None:
        return np.arange(math.prod(shape), dtype=dtype.numpy).reshape(shape)
    value = np.asarray(number).astype(dtype.numpy)
    return np.broadcast_to(value, shape) if shape else value


def _place(x: Array, shape: Shape, selection: StridedSlice) -> Array:
    result = np.zeros(shape, x.dtype)
    result[selection.slices(x.shape)] = x
    return result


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
