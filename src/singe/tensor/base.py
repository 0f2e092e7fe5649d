"""The `Tensor` class. Its methods hand over to the functions in the op modules."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np

from singe.core.backend import Array, Backend, Storage
from singe.core.dtypes import DType
from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DonatedError,
    ImmutableError,
    ShapeError,
)
from singe.core.ids import ParamId
from singe.core.ops import Shape

if TYPE_CHECKING:
    from singe.tensor.gradients import Gradients
    from singe.tensor.tape import TapeNode

Operand: TypeAlias = "Tensor | bool | int | float"
Axes: TypeAlias = int | Sequence[int] | None


class Tensor:
    """An immutable array on a device. Make one with `singe.tensor`."""

    __slots__ = ("__weakref__", "_backend", "_data", "_dtype", "_node", "_shape")
    _backend: Backend
    _data: Storage
    _shape: Shape
    _dtype: DType
    _node: TapeNode | None

    __array_ufunc__ = None  # makes `array + tensor` come to __radd__
    __hash__ = object.__hash__

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        raise ArgumentTypeError("Tensor(...) makes no tensor. Use singe.tensor(values).")

    @classmethod
    def _of(
        cls,
        backend: Backend,
        data: Storage,
        shape: Shape,
        dtype: DType,
        node: TapeNode | None = None,
    ) -> Self:
        self = object.__new__(cls)
        self._backend = backend
        self._data = data
        self._shape = shape
        self._dtype = dtype
        self._node = node
        return self

    def _on_tape(self, node: TapeNode | None) -> Tensor:
        """The same values as a plain tensor, at this place on the tape."""
        return Tensor._of(self._backend, self._data, self._shape, self._dtype, node)

    def _again(self) -> Tensor:
        """The result of an op that changes nothing: a new object, which outlives a donation."""
        return self._on_tape(self._node)

    def _role(self) -> tuple[ParamId | None, Hashable]:
        """What besides its values makes this tensor what it is: an id, and settings."""
        return (None, False) if self._node is None else (self._node.key, True)

    @classmethod
    def _in_role(cls, values: Tensor, key: ParamId | None, settings: Any) -> Tensor:
        """The inverse of `_role`, given untracked values."""
        return values._on_tape(tape.leaf(values, key)) if settings else values

    def _with_values(self, values: Tensor) -> Tensor:
        """Other values in this tensor's role: a parameter keeps its id and its settings."""
        return self._in_role(values.detach(), *self._role())

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def device(self) -> str:
        return self._backend.device

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def tracked(self) -> bool:
        """Whether gradients flow through this tensor."""
        return self._node is not None

    @property
    def T(self) -> Tensor:
        if self.ndim > 2:
            raise ShapeError(
                f"T: shape {self._shape} is not a matrix. Use x.mT for the last two axes, "
                "or singe.permute_dims."
            )
        return self.mT if self.ndim == 2 else self

    @property
    def mT(self) -> Tensor:
        return movement.matrix_transpose(self)

    # Reading values.

    def _read(self) -> Array:
        """The values without a copy, only to be read."""
        return self._backend.to_numpy(self._data)

    def numpy(self) -> Array:
        """A copy of the values."""
        return np.array(self._read(), order="C")

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(
                f"a tensor of shape {self._shape} is not one number. Reduce it, or use x.numpy()."
            )
        return self._read().item()

    def tolist(self) -> Any:
        return self._read().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("a tensor never shares its memory, so copy=False cannot be met.")
        return np.array(self._read(), dtype, order="C")

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # host memory, where the copy is

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        return printing.describe(self)

    def __len__(self) -> int:
        if not self._shape:
            raise ArgumentTypeError("a zero-dimensional tensor has no length.")
        return self._shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.numpy(), self.device, *self._role())

    def __copy__(self) -> Self:
        return self

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            if name == "_data":
                raise donated("tensor")
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    # Conversions and gradients.

    def astype(self, dtype: DType) -> Tensor:
        return conversion.astype(self, dtype)

    def to(self, device: str) -> Tensor:
        """The same values on a device. Gradients flow back across the move."""
        return conversion.to_device(self, device)

    def detach(self) -> Tensor:
        """The same values, not tracked."""
        return self._on_tape(None)

    def require_grad(self) -> Tensor:
        """The same values, tracked: `backward` gives a gradient for the result."""
        return tape.require_grad(self)

    def backward(self, grad: Tensor | None = None, *, create_graph: bool = False) -> Gradients:
        """The gradients of this tensor with respect to everything tracked that it came from.

        `grad` weighs the elements, and is needed unless there is only one. With `create_graph`
        the gradients can be differentiated again.
        """
        return autodiff.backward(self, grad, create_graph)

    # Shapes and indexing.

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        sizes: Any = shape[0] if len(shape) == 1 else shape
        return movement.reshape(self, sizes)

    def __getitem__(self, index: Any) -> Tensor:
        return indexing.get(self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise ImmutableError(
            "tensors cannot be changed in place. Build a new one, for instance with singe.where."
        )

    # Reductions and functions of one argument.

    def sum(
        self, axis: Axes = None, *, dtype: DType | None = None, keepdims: bool = False
    ) -> Tensor:
        return reduction.sum(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reduction.mean(self, axis=axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reduction.max(self, axis=axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reduction.min(self, axis=axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reduction.any(self, axis=axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reduction.all(self, axis=axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return reduction.argmax(self, axis=axis, keepdims=keepdims)

    def exp(self) -> Tensor:
        return functions.exp(self)

    def log(self) -> Tensor:
        return functions.log(self)

    def sqrt(self) -> Tensor:
        return functions.sqrt(self)

    def tanh(self) -> Tensor:
        return functions.tanh(self)

    def abs(self) -> Tensor:
        return arithmetic.abs(self)

    # Operators.

    def __neg__(self) -> Tensor:
        return arithmetic.negative(self)

    def __abs__(self) -> Tensor:
        return arithmetic.abs(self)

    def __invert__(self) -> Tensor:
        return logic.bitwise_invert(self)

    def __add__(self, other: Operand) -> Tensor:
        return arithmetic.add(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return arithmetic.add(other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return arithmetic.subtract(self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return arithmetic.subtract(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return arithmetic.multiply(self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return arithmetic.multiply(other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return arithmetic.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return arithmetic.divide(other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return arithmetic.floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return arithmetic.floor_divide(other, self)

    def __mod__(self, other: Operand) -> Tensor:
        return arithmetic.remainder(self, other)

    def __rmod__(self, other: Operand) -> Tensor:
        return arithmetic.remainder(other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return arithmetic.pow(self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return arithmetic.pow(other, self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return linalg.matmul(self, other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return linalg.matmul(other, self)

    def __and__(self, other: Operand) -> Tensor:
        return logic.bitwise_and(self, other)

    def __or__(self, other: Operand) -> Tensor:
        return logic.bitwise_or(self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return logic.bitwise_xor(self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return logic.equal(self, other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return logic.not_equal(self, other) if _is_numeric(other) else NotImplemented

    def __lt__(self, other: Operand) -> Tensor:
        return logic.less(self, other)

    def __le__(self, other: Operand) -> Tensor:
        return logic.less_equal(self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return logic.greater(self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return logic.greater_equal(self, other)


class RuntimeFloat(Tensor):
    """A Python float argument inside a compiled function. Like a float, it widens no tensor."""

    __slots__ = ()


def donated(what: str) -> DonatedError:
    return DonatedError(
        f"this {what} was donated to a compiled function, which took its memory. "
        "Use the function's result, or leave the argument out of jit(donate=...)."
    )


def _is_numeric(value: object) -> bool:
    return isinstance(value, Tensor | int | float | np.ndarray | np.generic | list | tuple)


def _restore(
    cls: type[Tensor], array: Array, device: str, key: ParamId | None, settings: Hashable
) -> Tensor:
    return cls._in_role(creation.adopt(array, device), key, settings)


from singe.tensor import (  # noqa: E402
    arithmetic,
    autodiff,
    conversion,
    creation,
    functions,
    indexing,
    linalg,
    logic,
    movement,
    printing,
    reduction,
    tape,
)
