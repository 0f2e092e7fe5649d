# mypy: disable-error-code="misc"
# (Each `self` is a Tensor, which mypy doesn't expect of a base class.)
"""The methods of `Tensor` that call ops."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from singe.core.callsite import returns_new_value
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.tensor import array_api, printing
from singe.tensor.autodiff import engine
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Axes, Operand, Tensor, part_of_tensor
from singe.tensor.ops import (
    arithmetic,
    conversion,
    functions,
    manipulation,
    movement,
    reduction,
    rounding,
    statistics,
    updating,
)


@part_of_tensor
class Methods:
    @property
    def T(self: Tensor) -> Tensor:
        """The transpose of a matrix; a vector or scalar is unchanged. For more axes use `mT`."""
        if self.ndim > 2:
            raise ShapeError(
                f"T: shape {self._shape} is not a matrix. Use x.mT for the last two axes, "
                "or singe.permute_dims."
            )
        return self.mT if self.ndim == 2 else self._alias()

    @property
    def mT(self: Tensor) -> Tensor:
        """The tensor with its last two axes swapped, which transposes each matrix of a batch."""
        return movement.matrix_transpose(self)

    @property
    def at(self: Tensor) -> updating.Indexer:
        """`x.at[index].set(values)` and `x.at[index].add(values)` return changed copies."""
        return updating.Indexer(self)

    def __repr__(self: Tensor) -> str:
        return printing.describe(self)

    @returns_new_value("x = x.astype(dtype)")
    def astype(self: Tensor, dtype: DType) -> Tensor:
        """The same values in another element type."""
        return conversion.astype(self, dtype)

    @returns_new_value("x = x.to(device)")
    @explain_keywords
    def to(self: Tensor, device: str) -> Tensor:
        """The same values on a device. Gradients flow back across the move."""
        return conversion.to_device(self, device)

    @returns_new_value("x = x.to_device(device)")
    def to_device(self: Tensor, device: str, /, *, stream: None = None) -> Tensor:
        """The array API standard's name for `to`."""
        if stream is not None:
            raise ArgumentError(f"to_device: singe has no streams, but was given {stream!r}.")
        return conversion.to_device(self, device)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return array_api.namespace(api_version)

    @explain_keywords
    def backward(
        self: Tensor, grad: Tensor | None = None, *, create_graph: bool = False
    ) -> Gradients:
        """Compute this tensor's gradients with respect to all the tracked tensors it depends on.

        `grad` is the upstream gradient, and is required unless this tensor has one element. With
        `create_graph` the gradients can be differentiated again.
        """
        return engine.backward(self, grad, create_graph)

    def abs(self: Tensor) -> Tensor:
        """As `singe.abs`."""
        return arithmetic.abs(self)

    def ceil(self: Tensor) -> Tensor:
        """As `singe.ceil`."""
        return rounding.ceil(self)

    @explain_keywords
    def clip(self: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """As `singe.clip`."""
        return arithmetic.clip(self, min, max)

    def cos(self: Tensor) -> Tensor:
        """As `singe.cos`."""
        return functions.cos(self)

    def erf(self: Tensor) -> Tensor:
        """As `singe.erf`."""
        return functions.erf(self)

    def exp(self: Tensor) -> Tensor:
        """As `singe.exp`."""
        return functions.exp(self)

    def expm1(self: Tensor) -> Tensor:
        """As `singe.expm1`."""
        return functions.expm1(self)

    def floor(self: Tensor) -> Tensor:
        """As `singe.floor`."""
        return rounding.floor(self)

    def log(self: Tensor) -> Tensor:
        """As `singe.log`."""
        return functions.log(self)

    def log1p(self: Tensor) -> Tensor:
        """As `singe.log1p`."""
        return functions.log1p(self)

    def reciprocal(self: Tensor) -> Tensor:
        """As `singe.reciprocal`."""
        return functions.reciprocal(self)

    def round(self: Tensor) -> Tensor:
        """As `singe.round`."""
        return rounding.round(self)

    def rsqrt(self: Tensor) -> Tensor:
        """As `singe.rsqrt`."""
        return functions.rsqrt(self)

    def sigmoid(self: Tensor) -> Tensor:
        """As `singe.sigmoid`."""
        return functions.sigmoid(self)

    def sign(self: Tensor) -> Tensor:
        """As `singe.sign`."""
        return rounding.sign(self)

    def sin(self: Tensor) -> Tensor:
        """As `singe.sin`."""
        return functions.sin(self)

    def sqrt(self: Tensor) -> Tensor:
        """As `singe.sqrt`."""
        return functions.sqrt(self)

    def square(self: Tensor) -> Tensor:
        """As `singe.square`."""
        return arithmetic.square(self)

    def tanh(self: Tensor) -> Tensor:
        """As `singe.tanh`."""
        return functions.tanh(self)

    @explain_keywords
    def flatten(self: Tensor, start_axis: int = 0, end_axis: int = -1) -> Tensor:
        """As `singe.flatten`."""
        return manipulation.flatten(self, start_axis, end_axis)

    @explain_keywords
    def squeeze(self: Tensor, axis: Axes = None) -> Tensor:
        """As `singe.squeeze`."""
        return manipulation.squeeze(self, axis)

    @explain_keywords
    def swapaxes(self: Tensor, axis1: int, axis2: int) -> Tensor:
        """As `singe.swapaxes`."""
        return manipulation.swapaxes(self, axis1, axis2)

    def reshape(self: Tensor, *shape: int | Sequence[int]) -> Tensor:
        """As `singe.reshape`. The sizes may also be given one by one."""
        sizes: Any = shape[0] if len(shape) == 1 else shape
        return movement.reshape(self, sizes)

    # Unlike the functions, the reductions take their axis by position too.

    @explain_keywords
    def sum(
        self: Tensor, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False
    ) -> Tensor:
        """As `singe.sum`, and `axis` may also be given by position."""
        return reduction.sum(self, axis=axis, dtype=dtype, keepdims=keepdims)

    @explain_keywords
    def prod(
        self: Tensor, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False
    ) -> Tensor:
        """As `singe.prod`, and `axis` may also be given by position."""
        return reduction.prod(self, axis=axis, dtype=dtype, keepdims=keepdims)

    @explain_keywords
    def mean(self: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `singe.mean`, and `axis` may also be given by position."""
        return reduction.mean(self, axis=axis, keepdims=keepdims)

    @explain_keywords
    def max(self: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `singe.max`, and `axis` may also be given by position."""
        return reduction.max(self, axis=axis, keepdims=keepdims)

    @explain_keywords
    def min(self: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `singe.min`, and `axis` may also be given by position."""
        return reduction.min(self, axis=axis, keepdims=keepdims)

    @explain_keywords
    def any(self: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `singe.any`, and `axis` may also be given by position."""
        return reduction.any(self, axis=axis, keepdims=keepdims)

    @explain_keywords
    def all(self: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `singe.all`, and `axis` may also be given by position."""
        return reduction.all(self, axis=axis, keepdims=keepdims)

    @explain_keywords
    def logsumexp(self: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `singe.logsumexp`, and `axis` may also be given by position."""
        return statistics.logsumexp(self, axis=axis, keepdims=keepdims)

    @explain_keywords
    def argmax(self: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """As `singe.argmax`, and `axis` may also be given by position."""
        return reduction.argmax(self, axis=axis, keepdims=keepdims)

    @explain_keywords
    def argmin(self: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """As `singe.argmin`, and `axis` may also be given by position."""
        return reduction.argmin(self, axis=axis, keepdims=keepdims)

    @explain_keywords
    def var(
        self: Tensor, axis: Axes = None, *, correction: Operand = 0.0, keepdims: bool = False
    ) -> Tensor:
        """As `singe.var`, and `axis` may also be given by position."""
        return statistics.var(self, axis=axis, correction=correction, keepdims=keepdims)

    @explain_keywords
    def std(
        self: Tensor, axis: Axes = None, *, correction: Operand = 0.0, keepdims: bool = False
    ) -> Tensor:
        """As `singe.std`, and `axis` may also be given by position."""
        return statistics.std(self, axis=axis, correction=correction, keepdims=keepdims)
