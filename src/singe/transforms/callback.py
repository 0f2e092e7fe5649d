"""`callback`, which calls a Python function on NumPy arrays, from compiled code too."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from singe.core import dtypes, tree
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.errors import ArgumentTypeError, DTypeError, GradientError, ShapeError
from singe.core.ops import Shape
from singe.graph import tracing
from singe.graph.free_sizes import is_free
from singe.graph.node import HostCall, Node
from singe.tensor import checks, dispatch
from singe.tensor.autodiff import engine
from singe.tensor.base import RuntimeFloat, Tensor
from singe.tensor.ops import creation
from singe.tensor.tape import taped, wrt
from singe.transforms import closures
from singe.transforms.bodies import effects
from singe.transforms.bodies.leaves import device_of
from singe.transforms.cond import require_callable


def callback(fn: Callable[..., Any], like: Any, *args: Any) -> Any:
    """Call `fn(*args)` with a NumPy array for each tensor, now or when a compiled program runs.

    `like` is nested as the result is, and its tensors or arrays give the shapes and types that `fn`
    must return. The result has tensors in their places. `fn` should depend on its arguments alone:
    a program skips it if nothing uses its result, and a gradient may repeat it. With `like=None`
    it is called for its effects, and never skipped. `vmap` calls it once for each item.
    It has no gradient, unless `custom_gradient` gives it one.
    """
    require_callable("callback", fn)
    device = device_of([args, like])
    active = creation.full((), True, device=device)
    operands = [active if tracing.thread.trace is None else effects.unless_failed(active)]
    results: list[tuple[Shape, DType]] = []

    def argument(_: str, leaf: Any) -> Any:
        if isinstance(leaf, tree.Branch):
            raise ArgumentTypeError(
                f"callback: a {type(leaf).__name__} cannot become NumPy arrays. Pass its tensors, "
                "as from model.tensors()."
            )
        if is_free(leaf):
            dtype = dtypes.int64 if isinstance(leaf, int) else dtypes.float64
            operands.append(creation.full((), leaf, dtype=dtype, device=device))
        elif isinstance(leaf, Tensor):
            operands.append(leaf)
        else:
            return _own(leaf)
        return _Position(len(operands) - 1, is_free(leaf) or type(leaf) is RuntimeFloat)

    def result(path: str, leaf: Any) -> _Position | None:
        if leaf is None:
            return None
        results.append(_shape_and_type(path, leaf))
        return _Position(len(results) - 1)

    name = getattr(fn, "__name__", type(fn).__name__)
    arguments = tree.map_leaves(args, argument, tree.Branch)
    template = tree.map_leaves(like, result, tree.Branch)
    function = _Callback(fn, name, arguments, template)
    if tracing.thread.trace is not None:
        variables = closures.variables_of(fn)
        for key, (variable, _, value) in variables.items():
            if type(value) is RuntimeFloat:
                function.floats[key] = argument(variable, value).number
            elif isinstance(value, Tensor) and isinstance(value._data, Node):
                function.traced.append(variable)
        tracing.thread.trace.on_exit.append(functools.partial(function.keep_rebound, variables))
    shapes, kinds = tuple(x.shape for x in operands), tuple(results) or (((), dtypes.bool_),)
    outputs = dispatch.call_host(
        HostCall(f"callback({name})", function, shapes, kinds, is_callback=True), operands
    )
    if not results:  # a program keeps whatever its checks read, and this one always passes
        dispatch.require(outputs[0], outputs[0], AssertionError)

    def refuse(_: Tensor) -> NoReturn:
        raise GradientError(
            f"callback: {name} runs outside singe, and so has no gradient. Give it one with "
            "singe.custom_gradient, or detach() its arguments."
        )

    outputs = [
        taped(y, *(wrt(x, refuse) for x in operands)) if y.dtype.is_float else y for y in outputs
    ]
    return _filled(template, lambda position: outputs[position.number])


vars(callback)["_calls_later"] = True  # so `jit` doesn't guard what `fn` is yet to read


@dataclasses.dataclass(frozen=True)
class _Position(tree.Opaque):
    """Stands for one of a host call's operands or results."""

    number: int
    is_number: bool = False
    """Whether it is a Python number when nothing is traced."""


def _filled(template: Any, value_at: Callable[[_Position], Any]) -> Any:
    return tree.map_leaves(template, lambda _, x: value_at(x) if type(x) is _Position else _own(x))


def _own(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _shape_and_type(path: str, like: Any) -> tuple[Shape, DType]:
    if type(like) is float or type(like) is RuntimeFloat:
        return (), dtypes.default_float()
    if not (hasattr(like, "shape") and hasattr(like, "dtype")):
        raise ArgumentTypeError(
            f"callback: {tree.child_path('like', path).rstrip('.')} is a {type(like).__name__}, "
            "which has no shape and type. Use a tensor such as singe.zeros(shape, dtype=...)."
        )
    return checks.sizes("callback", like.shape), dtypes.as_dtype(like.dtype)


class _Callback:
    """A `HostFunction` that calls the user's for each active item."""

    def __init__(self, fn: Callable[..., Any], name: str, arguments: Any, template: Any) -> None:
        self._fn, self._name, self._arguments, self._template = fn, name, arguments, template
        self.floats: dict[int, int] = {}
        """For each variable in the closure that is a traced float, its operand's position."""
        self.traced: list[str] = []
        """The names of those that are traced tensors."""
        self._earlier: dict[int, Any] = {}

    def keep_rebound(self, variables: dict[int, closures.Variable]) -> None:
        """The traced code has gone on, and may have assigned to them, as a loop does."""
        self._earlier = closures.rebound(variables)

    def __call__(self, operands: list[Array], results: list[Array]) -> None:
        active = operands[0]
        if active.ndim:
            operands = [np.broadcast_to(x, active.shape + x.shape[active.ndim :]) for x in operands]
        backward_calls = engine.thread.backward_calls
        for index in itertools.product(*map(range, active.shape)):
            if active[index]:
                item: Any = (*index, ...)
                returned = self._call([x[item] for x in operands])
                self._store(returned, self._template, "result", [y[item] for y in results])
        engine.thread.backward_calls = backward_calls  # the function's gradients are its own affair

    def _call(self, operands: list[Array]) -> Any:
        def given(position: _Position) -> Any:
            x = operands[position.number]
            return x.item() if position.is_number else np.array(x, order="C")

        values = self._earlier | {key: operands[n].item() for key, n in self.floats.items()}
        fn = closures.with_values(self._fn, values) if values else self._fn
        try:
            return fn(*_filled(self._arguments, given))
        except Exception as error:
            if self.traced:
                error.add_note(
                    f"callback: {self._name} closes over traced tensors, which have no values: "
                    f"{', '.join(self.traced)}. Pass them as arguments of singe.callback."
                )
            raise

    def _store(self, value: Any, like: Any, path: str, results: list[Array]) -> None:
        if type(like) is _Position:
            results[like.number][...] = self._checked(value, results[like.number], path)
        elif like is not None:
            wanted, found = _children(like), _children(value)
            assert wanted is not None
            if found is None or found.keys() != wanted.keys():
                raise ArgumentTypeError(
                    f"callback: {self._name}'s {path} is {_nesting(value)}, but like has "
                    f"{_nesting(like)} there."
                )
            for key, child in wanted.items():
                self._store(found[key], child, f"{path}.{key}", results)

    def _checked(self, value: Any, like: Array, path: str) -> Array:
        subject, dtype = f"callback: {self._name}'s {path}", dtypes.from_numpy(like.dtype)
        if type(value) in (bool, int, float) and dtypes.kind_of(value) <= dtype.kind:
            value = np.asarray(checks.fitting("callback", value, dtype), like.dtype)
        if not isinstance(value, np.ndarray | np.generic | Tensor | int | float):
            raise ArgumentTypeError(f"{subject} is {_nesting(value)}, but like has an array there.")
        array = np.asarray(value)
        if array.shape != like.shape:
            raise ShapeError(f"{subject} has shape {array.shape}, but like has {like.shape}.")
        if array.dtype.newbyteorder("=") != like.dtype:
            raise DTypeError(
                f"{subject} is {array.dtype}, but like is {dtype}. Convert it with .astype(...)."
            )
        return array


def _children(value: Any) -> dict[Any, Any] | None:
    """Tuples, named tuples and lists go by position, so that any will do for another."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    parts = tree.split(value)
    return parts and dict(zip(parts[0].keys, parts[1], strict=True))


def _nesting(value: Any) -> str:
    children, kind = _children(value), type(value).__name__
    if children is None:
        return "None" if value is None else f"one {kind}"
    return f"a {kind} of {len(children) if isinstance(value, tuple | list) else list(children)}"
