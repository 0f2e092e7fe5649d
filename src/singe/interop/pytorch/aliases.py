"""Views and in-place writes, on top of tensors that never change.

A `Cell` holds the present value of one PyTorch tensor. A view's cell computes its value from its
base, again whenever the memory that they share has been written. A write to a view becomes a new
value of its base.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from singe.graph.free_sizes import pinned
from singe.tensor import tape
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation


class View(NamedTuple):
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor] | None = None
    """(base, the view's new value) -> new base. Without it, the elements are scattered back."""

    def written(self, base: Tensor, new: Tensor) -> Tensor:
        if self.write is not None:
            return self.write(base, new)
        places = self.read(creation.positions(base.shape, base.device)).reshape(-1)
        flat = along_axis.scatter(base.reshape(-1), places, new.reshape(-1), 0)
        return flat.reshape(base.shape)


def with_history(old: Tensor, new: Tensor) -> Tensor:
    """A write that autograd doesn't see changes the values, and gradients still flow as before."""
    return tape.taped(new.detach(), tape.wrt(old, lambda grad: grad))


DETACHED = View(Tensor.detach, with_history)


class Cell:
    """A tensor that owns its memory."""

    def __init__(self, value: Tensor | Callable[[], Tensor], meta: Any) -> None:
        """A function is called when the value is first needed."""
        self._value = value
        self.meta = meta
        """A tensor on the meta device, with the strides and the offset that PyTorch would give."""
        self.writes = 0
        self.sizes_relied_on: list[Any] = []
        """Free sizes, at other values of which some view of this memory would be a copy."""

    @property
    def root(self) -> Cell:
        return self

    def read(self) -> Tensor:
        if not isinstance(self._value, Tensor):
            self._value = self._value()
        return self._value

    def write(self, new: Tensor) -> None:
        for size in self.sizes_relied_on:
            pinned(size)
        self._value = new
        self.writes += 1


class ViewCell(Cell):
    def __init__(self, base: Cell, view: View, meta: Any) -> None:
        super().__init__(view.read(base.read()), meta)
        self._base, self._view, self._root = base, view, base.root
        self._seen = self._root.writes

    @property
    def root(self) -> Cell:
        return self._root

    def read(self) -> Tensor:
        if self._seen != self._root.writes:
            self._value, self._seen = self._view.read(self._base.read()), self._root.writes
        return super().read()

    def write(self, new: Tensor) -> None:
        self._base.write(self._view.written(self._base.read(), new))
        if self._view is not DETACHED:
            self._value, self._seen = new, self._root.writes
