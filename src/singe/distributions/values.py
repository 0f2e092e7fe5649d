"""What distributions and transforms share: being containers of tensors, and their types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, Self

import numpy as np

from singe.core import dtypes, tree
from singe.core.dtypes import DType, Kind
from singe.core.errors import ArgumentTypeError, SingeError
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, promotion
from singe.tensor.tape import taped, wrt

P = ParamSpec("P")


class UndefinedError(SingeError, NotImplementedError):
    """A distribution or a transform has no such quantity, or no formula for it."""


class Parameterized(tree.Branch):
    """Its attributes are its children, so `jit`, `scan` and `vmap` take it apart like a tuple."""

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        # As children, numbers would become tensors in a trace, and outputs in an export.
        numbers = {k: x for k, x in vars(self).items() if type(x) in (bool, int, float)}
        return tuple(numbers.items()), {k: x for k, x in vars(self).items() if k not in numbers}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(fixed, **children)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self._join, self._split()

    def _with(self, **changes: Any) -> Self:
        return self._join((), vars(self) | changes)

    def _undefined(self, what: str) -> UndefinedError:
        return UndefinedError(f"{type(self).__name__} has no {what}.")


def float_tensors(name: str, **given: Any) -> list[Tensor]:
    """Tensors of one float type. Numbers and arrays take the type and device of the tensors."""
    tensors = [x for x in given.values() if isinstance(x, Tensor)]
    like = next((x for x in tensors if x.dtype.is_float and not promotion.are_numbers(x)), None)
    operands = []
    for role, x in given.items():
        if isinstance(x, np.ndarray | list | tuple):
            device = tensors[0].device if tensors else None
            x = creation.tensor(x, None if like is None else like.dtype, device)
        elif not isinstance(x, Tensor | int | float | np.number | np.bool_):
            raise ArgumentTypeError(
                f"{name}: {role} must be a tensor, an array or a number, got {type(x).__name__}. "
                "Convert another library's array with singe.tensor(...)."
            )
        operands.append(x)
    # Plain tensors: a container that held a Param itself would count as a module.
    return [x._alias() for x in promotion.unify(name, *operands, least=Kind.FLOAT)]


def computed_in(least: DType) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Widen the float tensors among a function's arguments, and round its result once."""

    def widen(_: str, x: Any) -> Any:
        return x.astype(dtypes.promote(x.dtype, least)) if _has_floats(x) else x

    def decorate(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        @functools.wraps(function)
        def widened(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            types = {x.dtype for _, x in tree.walk((args, kwargs)) if _has_floats(x)}
            if all(dtype.itemsize >= least.itemsize for dtype in types):
                return function(*args, **kwargs)
            args, kwargs = tree.map_leaves((args, kwargs), widen)
            return function(*args, **kwargs).astype(functools.reduce(dtypes.promote, types))

        return widened

    return decorate


def _has_floats(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype.is_float and not promotion.are_numbers(x)


in_float32 = computed_in(dtypes.float32)
in_float64 = computed_in(dtypes.float64)
"""For formulas whose large terms cancel, as those with lgamma do."""


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """Other values for the same quantity, with the gradient of `x`."""
    return taped(values.detach(), wrt(x, lambda grad: grad))


def sum_last(x: Tensor, count: int) -> Tensor:
    return x.sum(tuple(range(-count, 0))) if count else x
