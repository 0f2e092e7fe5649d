"""Containers of layers, and layers that only reshape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from singe.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, ShapeError
from singe.module import Module
from singe.tensor import checks
from singe.tensor.base import Tensor

Layer = Callable[..., Any]
T = TypeVar("T")


class Sequential(Module):
    """Layers or functions applied in turn. Their paths are 0, 1, ..., or the keys of one dict."""

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        named: Mapping[str, Any]
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named = layers[0]
        else:
            named = {str(index): layer for index, layer in enumerate(layers)}
        for name, layer in named.items():
            if not callable(layer):
                hint = " Unpack it: Sequential(*layers)." if isinstance(layer, list | tuple) else ""
                raise ArgumentTypeError(f"Sequential: a {type(layer).__name__} is no layer.{hint}")
            if isinstance(layer, type):
                raise ArgumentTypeError(f"Sequential: build the layer: {layer.__name__}(...).")
            if not isinstance(name, str) or "." in name or hasattr(type(self), name):
                raise ArgumentError(f"Sequential: {name!r} cannot be the name of a layer.")
            setattr(self, name, layer)
        self._names = tuple(named)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input if len(self) else _unchanged(input)

    def __iter__(self) -> Iterator[Layer]:
        return (getattr(self, name) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            part = Sequential({name: getattr(self, name) for name in self._names[index]})
            return Sequential._join(self._mode, part._split()[1])
        if not -len(self) <= checks.integer("Sequential", "an index", index) < len(self):
            raise OutOfRangeError(f"Sequential: no layer {index} among {len(self)}.")
        return getattr(self, self._names[index])


class ModuleList(list[T]):
    """A plain list under PyTorch's name. A module finds layers in any list."""


class ModuleDict(dict[str, T]):
    """A plain dict under PyTorch's name. A module finds layers in any dict."""


class Identity(Module):
    """Returns its input unchanged. Use it in place of a layer that is left out."""

    def forward(self, input: Any) -> Any:
        return _unchanged(input)


def _unchanged(input: Any) -> Any:
    return input._alias() if isinstance(input, Tensor) else input


class Flatten(Module):
    """Merge a run of axes, by default all but the batch: [batch, *sizes] -> [batch, size]."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = checks.integer("Flatten", "start_dim", start_dim)
        self.end_dim = checks.integer("Flatten", "end_dim", end_dim)

    def forward(self, input: Tensor) -> Tensor:
        checks.tensors("Flatten", input)
        shape = input.shape
        start = checks.axis("Flatten", self.start_dim, len(shape))
        stop = checks.axis("Flatten", self.end_dim, len(shape)) + 1
        if start >= stop:
            raise ArgumentError(f"Flatten: start_dim comes after end_dim for shape {shape}.")
        return input.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


class Unflatten(Module):
    """Split one axis: [..., size, ...] -> [..., *unflattened_size, ...]. One size may be -1."""

    def __init__(self, axis: int, unflattened_size: Sequence[int]) -> None:
        self.axis = checks.integer("Unflatten", "axis", axis)
        self.unflattened_size = checks.sizes("Unflatten", unflattened_size, least=-1)
        if not self.unflattened_size or self.unflattened_size.count(-1) > 1:
            raise ArgumentError(
                f"Unflatten: expected sizes of which at most one is -1, got {unflattened_size}."
            )

    def forward(self, input: Tensor) -> Tensor:
        checks.tensors("Unflatten", input)
        shape, wanted = input.shape, self.unflattened_size
        axis = checks.axis("Unflatten", self.axis, len(shape))
        # Infer the size from this axis alone, since reshape cannot for an empty batch.
        known = math.prod(size for size in wanted if size != -1)
        sizes = [shape[axis] // max(known, 1) if size == -1 else size for size in wanted]
        if math.prod(sizes) != shape[axis]:
            raise ShapeError(
                f"Unflatten: axis {axis} of shape {shape} doesn't split into {wanted}."
            )
        return input.reshape((*shape[:axis], *sizes, *shape[axis + 1 :]))
