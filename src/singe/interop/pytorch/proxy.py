"""The PyTorch tensor that stands in for a singe tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from singe.core.ops import Shape
from singe.graph import tracing
from singe.graph.free_sizes import is_free, pinned
from singe.interop.pytorch import guessing, sizes, values
from singe.interop.pytorch.aliases import Cell, View, ViewCell
from singe.interop.pytorch.errors import UnsupportedError, models_line
from singe.tensor.base import Tensor

R = TypeVar("R")

OVERRIDES: dict[Any, Callable[..., Any]] = {}
"""Functions of PyTorch's Python interface that never reach its dispatcher."""


class Proxy(torch.Tensor):  # type: ignore[misc]
    """It has a shape and a type, claims to be on the CPU, and has no memory.

    PyTorch's autograd never tracks it. What concerns gradients or values is answered by its cell.
    """

    cell: Cell
    is_never_negative = False
    """Known without its values, as for a draw from [0, 1)."""
    _stands_in_for_a_tensor = True

    @staticmethod
    def __new__(cls: Any, cell: Cell, shape: Shape | None = None) -> Any:
        shape, meta = cell.read().shape if shape is None else shape, cell.meta
        # With free sizes, only Python code is told the real strides, which pins the sizes.
        is_static = not any(map(is_free, shape))
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            list(map(sizes.symbol, shape)),
            meta.stride() if is_static else None,
            meta.storage_offset() if is_static else None,
            dtype=meta.dtype,
            device="cpu",
        )
        self.cell = cell
        return self

    def __init__(self, cell: Cell, shape: Shape | None = None) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return OVERRIDES.get(function, function)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only for one that has outlived its call, as a hook may keep it."""
        if op._schema.is_mutable:
            _refuse("changes a tensor in place after the call that computed it")
        args, kwargs = _pytree.tree_map_only(Proxy, Proxy._real, (args, kwargs or {}))
        return op(*args, **kwargs)

    def _real(self) -> Any:
        return values.copy_to_torch(self.cell.read())

    def pin(self) -> None:
        for size in (*self.cell.read().shape, *self.cell.root.read().shape):
            pinned(size)

    def become(self, other: Proxy) -> None:
        """Take another's shape and memory, as `squeeze_` does."""
        with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
            torch.Tensor.data.__set__(self, other)
        self.cell = other.cell

    # Values.

    def tolist(self) -> Any:
        return outside(lambda: guessing.known(self.cell.read()).tolist())

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def _number(self) -> Any:
        """`torch.tensor([x, y])` asks for these with the dispatcher switched off."""
        return outside(lambda: guessing.known(self.cell.read()).item())

    def numpy(self, *, force: bool = False) -> Any:
        array = outside(lambda: guessing.known(self.cell.read()).numpy())
        array.flags.writeable = False  # a write would not reach this tensor
        return array

    def __repr__(self, **_options: Any) -> str:
        return repr(self.cell.read())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()

    # Layout.

    def stride(self, dim: int | None = None) -> Any:
        self.pin()
        return self.cell.meta.stride() if dim is None else self.cell.meta.stride(dim)

    def storage_offset(self) -> Any:
        self.pin()
        return self.cell.meta.storage_offset()

    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> Any:
        return self.cell.meta.is_contiguous(memory_format=memory_format)

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Any:
        return torch.ops.aten.contiguous.default(self, memory_format=memory_format)

    def data_ptr(self) -> int:
        """Equal for tensors that start at the same place, which is what Python code asks."""
        return id(self.cell.root) * 2**40 + int(self.cell.meta.data_ptr())

    # Gradients.

    @property
    def requires_grad(self) -> bool:
        return self.cell.read().tracked

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Proxy:
        if requires_grad != self.requires_grad:
            change = Tensor.require_grad if requires_grad else Tensor.detach
            self.cell = ViewCell(self.cell, View(change, lambda _, new: new), self.cell.meta)
        return self

    def detach_(self) -> Proxy:
        self.cell = self.detach().cell
        return self

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, new: Any) -> None:
        if new.shape != self.shape or new.dtype != self.dtype:
            _refuse("assigns .data of another shape or type")
        self.detach().copy_(new)

    def register_hook(self, hook: Any) -> NoReturn:
        _refuse("registers a hook on a gradient")

    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("calls backward. Return the loss instead, or use torch.autograd.grad")


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"from_torch: {models_line()} {what}.")


def row_major(shape: Shape, dtype: Any) -> Any:
    with torch._C._DisableTorchDispatch():
        return torch.empty(list(map(sizes.present, shape)), dtype=dtype, device="meta")


def proxy_of(x: Tensor) -> Proxy:
    if isinstance(x._backend, tracing.Trace):
        x._backend.require_recording()
    return Proxy(Cell(x, row_major(x.shape, values.torch_dtype(x.dtype))))


def unwrapped(value: Any) -> Any:
    if isinstance(value, Proxy):
        x = value.cell.read()
        return x if torch.is_grad_enabled() else x.detach()
    if isinstance(value, sizes.SYMBOLS):
        return sizes.number(value)
    if isinstance(value, complex):
        raise UnsupportedError("a complex number")
    return values.singe_dtype(value) if isinstance(value, torch.dtype) else value


def outside(function: Callable[[], R]) -> R:
    """Call singe code, which on the `torch` device uses PyTorch itself."""
    with _disable_current_modes():
        return function()


def on_proxies(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets code that is being intercepted call a function of singe tensors."""

    def call(*args: Any) -> Any:
        results = function(*_pytree.tree_map(unwrapped, args))
        return _pytree.tree_map_only(Tensor, proxy_of, results)

    return lambda *args: outside(lambda: call(*args))
