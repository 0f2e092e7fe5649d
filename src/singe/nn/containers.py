"""Layers that arrange other layers, or the axes between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from singe.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from singe.module import Module
from singe.tensor import checks
from singe.tensor.base import Tensor

Layer = Callable[..., Any]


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
        return input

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
