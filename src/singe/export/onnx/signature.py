"""The example inputs: which become inputs of the graph, their names, and their free axes."""

from __future__ import annotations

import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.core import tree
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.core.ops import Shape
from singe.graph.sizes import Sizes, variable
from singe.module import Module
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.transforms.jit.free_axes import checked_spec
from singe.transforms.jit.function import Compiled

BATCH = "batch"
Axes = tuple[str | None, ...]
"""For each axis of an input, its name if it is free."""
AxisNames = dict[str, Axes]

_GUESSES = 64


class Input(NamedTuple):
    shape: Shape
    dtype: DType
    device: str | None


class ExampleCall:
    """A model, in inference mode, with its example arguments."""

    def __init__(
        self, model: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        while isinstance(model, Compiled):
            model = model._function
        owner = getattr(model, "__self__", model)
        self.module = owner.valid() if isinstance(owner, Module) else None
        self._function = model
        if self.module is not None:
            self._function = self.module
            if isinstance(model, types.MethodType):
                self._function = types.MethodType(model.__func__, self.module)
        self._count = len(args)
        self._arguments = [*zip(_names(model, args, keywords), args, strict=True)]
        self._arguments += keywords.items()
        self.inputs: dict[str, Input] = {}
        for name, value in self._arguments:
            for path, leaf in tree.walk(value, Module, name):
                if isinstance(leaf, Tensor):
                    self.inputs[path] = Input(leaf.shape, leaf.dtype, leaf.device)
                elif isinstance(leaf, np.ndarray):
                    dtype = creation.tensor(np.zeros((), leaf.dtype), device="numpy").dtype
                    self.inputs[path] = Input(leaf.shape, dtype, None)
                elif hasattr(leaf, "__dlpack__"):
                    raise ArgumentTypeError(
                        f"export.onnx: {path} is another library's {type(leaf).__name__}. "
                        "Convert it with singe.tensor(...)."
                    )
        if not self.inputs:
            raise ArgumentError(
                "export.onnx: no example input is a tensor or a NumPy array. "
                "Call export.onnx(model, path, x), with an x that the model takes."
            )

    def __call__(self, inputs: Mapping[str, Tensor]) -> Any:
        """Call the model with other tensors in the places of the examples."""
        values = [tree.map_leaves(x, inputs.get, Module, name) for name, x in self._arguments]
        names = [name for name, _ in self._arguments[self._count :]]
        keywords = dict(zip(names, values[self._count :], strict=True))
        return self._function(*values[: self._count], **keywords)

    def shapes(self, layout: AxisNames) -> dict[str, Sizes]:
        return {
            name: tuple(
                variable(axis) if axis else size
                for size, axis in zip(x.shape, layout[name], strict=True)
            )
            for name, x in self.inputs.items()
        }

    def example_sizes(self, layout: AxisNames) -> dict[str, int]:
        """The size of each free axis in the examples."""
        sizes: dict[str, int] = {}
        for name, x in self.inputs.items():
            for size, axis in zip(x.shape, layout[name], strict=True):
                if axis and sizes.setdefault(axis, size) != size:
                    raise ArgumentError(
                        f"export.onnx: the free axis {axis!r} has size {size} in {name}, but "
                        f"{sizes[axis]} elsewhere. Axes that may differ need different names."
                    )
        return sizes

    def stated(self, free_axes: Mapping[str, Sequence[str | None]] | None) -> AxisNames:
        """The caller's `free_axes`, checked and with an entry for every axis."""
        layout: AxisNames = {}
        for key, axes in checked_spec("export.onnx", free_axes).items():
            names = [name for name in self.inputs if f"{name}.".startswith(f"{key}.")]
            if not names:
                raise ArgumentError(
                    f"export.onnx: free_axes names {key!r}, but the inputs are "
                    f"{', '.join(self.inputs)}."
                )
            for name in names:
                shape = self.inputs[name].shape
                if len(axes) > len(shape):
                    raise ArgumentError(
                        f"export.onnx: free_axes gives {name} {len(axes)} axes, but its shape "
                        f"is {shape}."
                    )
                layout[name] = (*axes, *[None] * (len(shape) - len(axes)))
        return layout

    def guesses(self, stated: AxisNames) -> Iterator[AxisNames]:
        """Candidate batch axes for the inputs that `stated` leaves out, likeliest first."""
        leading = ((name, stated[name].index(BATCH)) for name in stated if BATCH in stated[name])
        unstated = ((name, 0) for name, x in self.inputs.items() if x.shape and name not in stated)
        leader, place = next(itertools.chain(leading, unstated), ("", 0))
        options = []
        for name, x in self.inputs.items():
            if name in stated:
                options.append([stated[name]])
                continue
            fits = [n for n, size in enumerate(x.shape) if size == self.inputs[leader].shape[place]]
            places = [0] if name == leader else sorted([*fits, None], key=_unlikeliness)
            options.append(
                [tuple(BATCH if n == p else None for n in range(len(x.shape))) for p in places]
            )
        combinations = itertools.islice(itertools.product(*options), _GUESSES)
        return (dict(zip(self.inputs, axes, strict=True)) for axes in combinations)

    def apart(self, layout: AxisNames, stated: AxisNames) -> AxisNames:
        """With a name of its own for each later input's batch that was only guessed."""
        batched = [name for name, axes in layout.items() if BATCH in axes]
        taken, layout = set(self.example_sizes(layout)), dict(layout)
        for name in batched[1:]:
            own = "".join(c if c.isalnum() else "_" for c in f"{name}_{BATCH}")
            if name not in stated and own not in taken:
                layout[name] = tuple(axis and own for axis in layout[name])
                taken.add(own)
        return layout


def _unlikeliness(place: int | None) -> float:
    return 0.5 if place is None else place


def _names(
    model: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> list[str]:
    """The name of each positional argument."""
    try:
        signature = inspect.signature(model.forward if isinstance(model, Module) else model)
    except ValueError:  # a builtin
        signature = inspect.signature(lambda *input, **keywords: None)
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise ArgumentTypeError(
            f"export.onnx: the example inputs don't fit the model's parameters "
            f"({', '.join(signature.parameters)}): {error}."
        ) from None
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(args)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
    extra = len(args) - len(names)
    return names + ([rest] if extra == 1 else [f"{rest}.{n}" for n in range(extra)])
