"""A model with its example arguments: which of them become inputs, and their names."""

from __future__ import annotations

import inspect
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.core import tree
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.core.ops import Shape
from singe.module import Module
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.transforms.jit.function import Compiled


def require_model_and_path(exporter: str, model: object, path: object) -> None:
    if not callable(model) or isinstance(model, type) or not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(
            f"{exporter}: expected a model, a path and example inputs, in that order, got "
            f"{type(model).__name__} and {type(path).__name__}."
        )


class Input(NamedTuple):
    shape: Shape
    dtype: DType
    device: str | None
    example: Tensor | Array


class ExampleCall:
    """A model, in inference mode, with its example arguments."""

    def __init__(
        self,
        exporter: str,
        model: Callable[..., Any],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> None:
        self.exporter = exporter
        """The public function's name, for messages."""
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
        self._arguments = [*zip(_names(exporter, model, args, keywords), args, strict=True)]
        self._arguments += keywords.items()
        self.inputs: dict[str, Input] = {}
        for name, value in self._arguments:
            for path, leaf in tree.walk(value, Module, name):
                if isinstance(leaf, Tensor):
                    self.inputs[path] = Input(leaf.shape, leaf.dtype, leaf.device, leaf)
                elif isinstance(leaf, np.ndarray):
                    dtype = creation.tensor(np.zeros((), leaf.dtype), device="numpy").dtype
                    self.inputs[path] = Input(leaf.shape, dtype, None, leaf)
                elif hasattr(leaf, "__dlpack__"):
                    raise ArgumentTypeError(
                        f"{exporter}: {path} is another library's {type(leaf).__name__}. "
                        "Convert it with singe.tensor(...)."
                    )
        if not self.inputs:
            raise ArgumentError(
                f"{exporter}: no example input is a tensor or a NumPy array. "
                f"Call {exporter}(model, path, x), with an x that the model takes."
            )

    def __call__(self, inputs: Mapping[str, Tensor]) -> Any:
        """Call the model with other tensors in the places of the examples."""
        values = [tree.map_leaves(x, inputs.get, Module, name) for name, x in self._arguments]
        names = [name for name, _ in self._arguments[self._count :]]
        keywords = dict(zip(names, values[self._count :], strict=True))
        return self._function(*values[: self._count], **keywords)


def _names(
    exporter: str, model: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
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
            f"{exporter}: the example inputs don't fit the model's parameters "
            f"({', '.join(signature.parameters)}): {error}."
        ) from None
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(args)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
    extra = len(args) - len(names)
    return names + ([rest] if extra == 1 else [f"{rest}.{n}" for n in range(extra)])
