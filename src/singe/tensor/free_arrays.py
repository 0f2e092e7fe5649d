"""A NumPy array whose shape has a free size, such as `np.arange(len(x))` in traced code.

It stays symbolic if it only goes through simple steps and then becomes a tensor or an index. Any
other use computes the real array, which pins the size.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from singe.core import dtypes, tree
from singe.core.backend import Array
from singe.graph import tracing
from singe.graph.free_sizes import is_free, pinned
from singe.tensor.base import Tensor

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_EXACT = (dtypes.int64, dtypes.float32, dtypes.float64)
"""The types in which a tensor's arithmetic is NumPy's."""


class FreeArray:
    __slots__ = ("_compute", "_real", "_tensor", "_view")
    __class__ = property(lambda _: np.ndarray)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tensor: Tensor, compute: Callable[[], Array]) -> None:
        """`tensor` has the array's values and its type. `compute` makes the array anew."""
        self._tensor = tensor
        self._compute = compute
        self._real: list[Array] = []
        """The real array once it exists, and may have been written to. Views share this list."""
        self._view: Callable[[Array], Array] = lambda array: array

    def traced(self, device: str | None) -> Tensor | None:
        """The values as a tensor, or None if only the real array has them."""
        x = self._tensor
        if self._real or x._backend is not tracing.thread.trace or device not in (None, x.device):
            return None
        return x

    def real_array(self) -> Array:
        if not self._real:
            self._real.append(self._compute())
        return self._view(self._real[0])

    @property
    def shape(self) -> Any:
        return self.real_array().shape if self._real else self._tensor.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        x = self.traced(None)
        if x is None or args or options or np.dtype(dtype) not in (np.float32, np.float64):
            return self.real_array().astype(dtype, *args, **options)
        y = x.astype(dtypes.from_numpy(np.dtype(dtype)))
        return FreeArray(y, lambda: self._view(self._compute()).astype(dtype))

    def __getitem__(self, index: Any) -> Any:
        items = index if type(index) is tuple else (index,)
        others = [x for x in items if x is not None and x is not ...]
        adds_axes = all(type(x) is slice and x == slice(None) for x in others)
        if (x := self.traced(None)) is None or not adds_axes:
            return self.real_array()[_real(index)]
        view = FreeArray(x[index], self._compute)
        view._real, view._view = self._real, lambda array: self._view(array)[index]
        return view

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.real_array(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.real_array(), dtype, copy=copy)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **options: Any) -> Any:
        return getattr(function, method)(*_real(args), **_real(options))

    def __array_function__(self, function: Any, _types: Any, args: Any, options: Any) -> Any:
        return function(*_real(args), **_real(options))

    def _operate(self, function: Callable[..., Any], other: Any, reflected: bool) -> Any:
        def applied(own: Any, other: Any) -> Any:
            return function(other, own) if reflected else function(own, other)

        x, is_number = self.traced(None), type(other) in (int, float) or is_free(other)
        if x is None or x.dtype not in _EXACT or function not in _ARITHMETIC or not is_number:
            return applied(self.real_array(), _real(other))
        if x.dtype.is_int and (function is operator.truediv or isinstance(other, float)):
            x = x.astype(dtypes.float64)
        return FreeArray(
            applied(x, other), lambda: applied(self._view(self._compute()), pinned(other))
        )


def _real(values: Any) -> Any:
    return tree.map_leaves(values, lambda _, x: x.real_array() if type(x) is FreeArray else x)


def _add_methods() -> None:
    def operation(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
        return lambda self, other: self._operate(function, other, reflected)

    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(self.real_array(), name)(*_real(args))

    binary = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
    for name in binary.split():
        function = getattr(operator, f"__{name}__")
        setattr(FreeArray, f"__{name}__", operation(function, False))
        setattr(FreeArray, f"__r{name}__", operation(function, True))
        setattr(FreeArray, f"__i{name}__", forwarded(f"__i{name}__"))
    others = "eq ne lt le gt ge neg pos abs invert bool int float index len iter contains setitem"
    for name in (*others.split(), "repr", "str", "format", "copy", "deepcopy", "reduce_ex"):
        setattr(FreeArray, f"__{name}__", forwarded(f"__{name}__"))


_add_methods()
