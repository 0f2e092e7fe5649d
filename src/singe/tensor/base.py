"""The `Tensor` class. Methods that call ops are added by `methods` and `operators`."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeAlias, TypeVar

import numpy as np

from singe.backends import devices
from singe.core import dtypes, tree
from singe.core.backend import Array, Backend, Storage
from singe.core.callsite import returns_new_value
from singe.core.dtypes import DType
from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DonatedError,
    DTypeError,
    ShapeError,
)
from singe.core.ids import ParamId
from singe.core.ops import Shape
from singe.graph import tracing
from singe.tensor import pytorch_hints, tape

if TYPE_CHECKING:
    from singe.tensor.methods import Methods
    from singe.tensor.operators import Operators
    from singe.tensor.tape import TapeNode

    class _Ops(Methods, Operators): ...

else:
    _Ops = object  # the ops need Tensor first, so `part_of_tensor` adds them afterwards

T = TypeVar("T")
Operand: TypeAlias = "Tensor | bool | int | float"
Axes: TypeAlias = int | Sequence[int] | None
_new = object.__new__


class Tensor(_Ops):
    """An immutable array on a device. Make one with `singe.tensor`.

    Operators, `x[index]`, `len(x)` and iteration are as in NumPy, and `np.asarray(x)` copies it.
    `x += y` binds `x` to a new tensor, and leaves the old one unchanged.
    """

    __slots__ = ("__weakref__", "_backend", "_data", "_dtype", "_node", "_shape")
    _backend: Backend
    _data: Storage
    _shape: Shape
    _dtype: DType
    _node: TapeNode | None

    _holds_history: ClassVar[bool] = False
    """Whether a module that holds this tensor must keep it on the tape through `jit`."""

    __array_ufunc__ = None  # makes `array + tensor` call __radd__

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
        self = _new(cls)
        self._backend = backend
        self._data = data
        self._shape = shape
        self._dtype = dtype
        self._node = node
        return self

    def _on_tape(self, node: TapeNode | None) -> Tensor:
        """The same values as a plain tensor, attached to this tape node."""
        return _tensor_of(self._backend, self._data, self._shape, self._dtype, node)

    def _alias(self) -> Tensor:
        """A new object with the same values and tape node. It survives donation of this one."""
        return _tensor_of(self._backend, self._data, self._shape, self._dtype, self._node)

    def _metadata(self) -> tuple[ParamId | None, Hashable]:
        """The tensor's metadata: its parameter id, and settings such as whether it is tracked."""
        return (None, False) if self._node is None else (self._node.key, True)

    @classmethod
    def _from_metadata(cls, values: Tensor, key: ParamId | None, settings: Any) -> Tensor:
        """Attach metadata to untracked values."""
        return values._on_tape(tape.leaf(values, key)) if settings else values

    def _with_values(self, values: Tensor) -> Tensor:
        """New values with this tensor's metadata: a parameter keeps its id and its settings."""
        return self._from_metadata(values.detach(), *self._metadata())

    def _as_variable(self) -> Tensor | None:
        """The same values under a keyed tape node of their own, if they can have a derivative."""
        if not self._dtype.is_float:
            return None
        return self._on_tape(tape.leaf(self, ParamId.fresh(), tape.identity_edges(self)))

    @property
    def shape(self) -> Shape:
        """The size of each axis, as a tuple of ints."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The element type, such as `singe.float32`."""
        return self._dtype

    @property
    def device(self) -> str:
        """The name of the device that holds the values, such as "cpu"."""
        return self._backend.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        if pytorch_hints.is_calling(sys._getframe(1)):
            raise ArgumentTypeError(
                "x.size is the number of elements, not a method. Use x.shape or x.shape[axis]."
            )
        return math.prod(self._shape)

    @property
    def tracked(self) -> bool:
        """Whether gradients flow through this tensor."""
        return self._node is not None

    # Reading values.

    def _read(self) -> Array:
        """The values as a NumPy array that may share memory. Callers must not write to it."""
        if (trace := tracing.thread.trace) is not None:
            trace.inspected.add(id(self._data))
        return self._backend.to_numpy(self._data)

    def numpy(self) -> Array:
        """A copy of the values."""
        return np.array(self._read(), order="C")

    def item(self) -> Any:
        """The only element, as a Python number."""
        if math.prod(self._shape) != 1:
            raise ShapeError(
                f"a tensor of shape {self._shape} is not one number. Reduce it, or use x.numpy()."
            )
        return self._read().item()

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers, or as one number if there are no axes."""
        return self._read().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("a tensor never shares its memory, so copy=False cannot be met.")
        return np.array(self._read(), dtype, order="C")

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        """Convert tensors to arrays, or some NumPy functions would call our methods with `out=`."""
        args, kwargs = tree.map_leaves(
            (args, kwargs), lambda _, x: x.numpy() if isinstance(x, Tensor) else x
        )
        return function._implementation(*args, **kwargs)

    def __dlpack__(self, **options: Any) -> Any:
        if self._dtype.name == "bfloat16":  # the copy is a NumPy array, which can't export it
            raise DTypeError("bfloat16 cannot leave by DLPack. Use x.astype(singe.float32).")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # host memory, where the copy is

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self._shape or not self._dtype.is_int:
            raise DTypeError(
                f"only a zero-dimensional int tensor can stand for an int, and this one is "
                f"{self._dtype} of shape {self._shape}."
            )
        return int(self)

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self._shape:
            raise ArgumentTypeError("a zero-dimensional tensor has no length.")
        return self._shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.numpy(), self.device, *self._metadata())

    def __copy__(self) -> Tensor:
        return self._alias() if type(self) is Tensor else self

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            if name == "_data":
                raise donated("tensor")
            raise pytorch_hints.missing_attribute(type(self).__name__, name)

        data = pytorch_hints.unassignable("data")
        grad = pytorch_hints.unassignable("grad")
        requires_grad = pytorch_hints.unassignable("requires_grad")

    def detach(self) -> Tensor:
        """The same values, detached from the tape."""
        return _tensor_of(self._backend, self._data, self._shape, self._dtype)

    @returns_new_value("x = x.require_grad()")
    def require_grad(self) -> Tensor:
        """The same values, tracked: `backward` gives a gradient for the result."""
        return tape.require_grad(self)


_tensor_of = Tensor._of


class RuntimeFloat(Tensor):
    """A Python float argument, traced as a tensor. Like a float, it causes no type promotion."""

    __slots__ = ()

    # Read the value, which raises in a trace. The defaults would silently ignore it.

    def __hash__(self) -> int:
        return hash(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)


def donated(what: str) -> DonatedError:
    return DonatedError(
        f"this {what} was donated to a compiled function, which took its memory. "
        "Use the function's result, or leave the argument out of jit(donate=...)."
    )


def part_of_tensor(part: type[T]) -> type[T]:
    """Copy a class's methods to `Tensor`. Type checkers see that class as a base of `Tensor`."""
    for name, member in vars(part).items():
        if callable(member) or isinstance(member, property):
            setattr(Tensor, name, member)
    return part


def adopt(array: Array, device: str | None = None) -> Tensor:
    """Wrap an array as a tensor without copying. The array must not be changed afterwards."""
    backend = devices.backend_for_new(device)
    return Tensor._of(
        backend, backend.from_numpy(array), array.shape, dtypes.from_numpy(array.dtype)
    )


def _restore(
    cls: type[Tensor], array: Array, device: str, key: ParamId | None, settings: Hashable
) -> Tensor:
    return cls._from_metadata(adopt(array, device), key, settings)
