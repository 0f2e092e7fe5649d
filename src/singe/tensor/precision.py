"""Keeps the float32 rounding of a compiled function's arguments out of its float64 results.

A float or a float64 array that is given to `jit` becomes float32 wherever no other operand says
what type it should have, as in `singe.exp(t)`. Whether it will later meet a float64 tensor is not
known at that point. So each float32 value that comes only from such arguments, numbers and ints
gets a recipe that computes it in float64, and converting the value to float64 runs the recipe.
An op on a tensor that really is float32 ends this, since its result is no more precise than that.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.backends import devices
from singe.core import dtypes, tree
from singe.core.backend import Array, Storage
from singe.core.ops import Op, without_rounding
from singe.graph import tracing
from singe.graph.free_sizes import is_free
from singe.tensor.base import Tensor, adopt

_ENTRIES_BEFORE_SWEEP = 32


class _Recipe:
    """How to compute one value without float32: `compute` of the values of `inputs`."""

    __slots__ = ("compute", "inputs", "reads_argument")

    def __init__(
        self, compute: Callable[..., Tensor], inputs: Sequence[_Recipe], reads_argument: bool
    ) -> None:
        self.compute = compute
        self.inputs = inputs
        self.reads_argument = reads_argument

    def run(self, *, keeps: bool) -> Tensor:
        """Each step runs once, and may keep its result. The chain may be too long for recursion."""
        values: dict[_Recipe, Tensor] = {}
        pending = [self]
        while pending:
            step = pending[-1]
            if waiting := [x for x in step.inputs if x.inputs and x not in values]:
                pending += waiting
                continue
            value = step.compute(*(values[x] if x in values else x.compute() for x in step.inputs))
            if keeps:
                step.compute, step.inputs = value.detach, ()
            else:
                values[step] = value
            pending.pop()
        return value.detach()


class _Entry(NamedTuple):
    storage: Storage
    """Held so that no other values get its id or its memory."""
    recipe: _Recipe


class Recipes:
    """The recipes of one call, by the id of each value's storage."""

    def __init__(self) -> None:
        self.numbers_are_arguments = False
        """Uncompiled, a float argument cannot be told from any other Python float."""
        self.trace = tracing.thread.trace
        """What a nested trace computes is of no use outside it, and so is not kept."""
        self._entries: dict[int, _Entry] = {}
        self._limit = _ENTRIES_BEFORE_SWEEP

    def of(self, x: Tensor) -> _Recipe | None:
        entry = self._entries.get(id(x._data))
        return entry and entry.recipe

    def add(self, x: Tensor, recipe: _Recipe) -> None:
        if len(self._entries) >= self._limit:
            # Forget what only an entry holds, or an uncompiled loop would keep every step.
            held = self._entries.items()
            self._entries = {key: e for key, e in held if sys.getrefcount(e.storage) > 2}
            self._limit = 2 * len(self._entries) + _ENTRIES_BEFORE_SWEEP
        self._entries[id(x._data)] = _Entry(x._data, recipe)

    def note(
        self, apply: Callable[..., Tensor], op: Op, inputs: Sequence[Tensor], y: Tensor, attrs: Any
    ) -> None:
        """Give a primitive's result a recipe, if all its float operands have one."""
        if y._dtype.is_int:
            if any(x._dtype.is_int and self.of(x) for x in inputs):
                self.add(y, _as_it_is(y, reads_argument=True))
            return
        if y._dtype is dtypes.float32:
            shape, attrs = y._shape, without_rounding(attrs)
            self.note_call(
                lambda *wide: [apply(op, wide, shape, dtypes.float64, attrs)], inputs, [y]
            )

    def note_call(
        self, compute: Callable[..., list[Tensor]], inputs: Sequence[Tensor], results: list[Tensor]
    ) -> None:
        """Likewise for any function, which `compute` calls with operands in float64."""
        operands = []
        for x in inputs:
            if (recipe := self.of(x)) is None and x._dtype.is_float:
                return
            operands.append(recipe or _as_it_is(x, reads_argument=False))
        reads_argument = any(x.reads_argument for x in operands)

        def pick(position: int, *wide: Tensor) -> Tensor:
            return compute(*wide)[position]

        for position, y in enumerate(results):
            if y._dtype is dtypes.float32:
                self.add(y, _Recipe(functools.partial(pick, position), operands, reads_argument))


class _Thread(threading.local):
    recipes: Recipes | None = None


thread = _Thread()


@contextlib.contextmanager
def _using(recipes: Recipes | None) -> Iterator[None]:
    outer = thread.recipes
    thread.recipes = recipes if dtypes.default_float() is dtypes.float32 else None
    try:
        yield
    finally:
        thread.recipes = outer


def traced_call() -> contextlib.AbstractContextManager[None]:
    """Keep recipes while a function is traced."""
    return _using(Recipes())


@contextlib.contextmanager
def uncompiled_call(arguments: Any, stop: type) -> Iterator[None]:
    """Keep recipes while a function runs on these arguments, if one of them may get rounded.

    Instances of `stop` are not searched. A call inside another one shares its recipes.
    """
    leaves = [leaf for _, leaf in tree.walk(arguments, stop)]
    has_floats = any(isinstance(leaf, float | np.floating) for leaf in leaves)
    if not has_floats and not any(map(is_rounded, leaves)):
        yield
        return
    recipes = thread.recipes or Recipes()
    before = recipes.numbers_are_arguments
    recipes.numbers_are_arguments = before or has_floats
    try:
        with _using(recipes):
            yield
    finally:
        recipes.numbers_are_arguments = before


def is_rounded(value: object) -> bool:
    """Whether this is a float64 array, which `singe.tensor` would now make float32."""
    is_wide = isinstance(value, np.ndarray) and value.dtype.type is np.float64
    return is_wide and dtypes.default_float() is dtypes.float32


def array_argument(x: Tensor) -> Tensor:
    """Note the tensor that a function gets for an array when it runs uncompiled, and return it."""
    if thread.recipes is not None and (recipe := thread.recipes.of(x)):
        recipe.reads_argument = True
    return x


def int_argument(x: Tensor) -> None:
    """Note a tensor that stands for a Python int, whose `n / 3` would be as precise as float64."""
    if thread.recipes is not None:
        thread.recipes.add(x, _as_it_is(x, reads_argument=True))


def rounded_from(wide: Tensor, x: Tensor) -> Tensor:
    """Note that `x` is the argument `wide` in a type that nobody asked for, and return it."""
    if thread.recipes is not None and x._dtype is dtypes.float32:
        thread.recipes.add(x, _as_it_is(wide, reads_argument=True))
    return x


def made_from(values: float | Array | Tensor, x: Tensor) -> Tensor:
    """Note the number or the float64 values that `x` was made from, and return `x`."""
    if (recipes := thread.recipes) is not None and x._dtype is dtypes.float32:
        shape, device = x._shape, x.device

        def compute() -> Tensor:
            if isinstance(values, Tensor):
                return values
            if isinstance(values, np.ndarray):
                return adopt(np.array(values, np.float64), device)
            backend = devices.backend_for_new(device)
            number = values if is_free(values) else float(values)
            filled = backend.run(Op.FULL, (), shape, dtypes.float64, number)
            return Tensor._of(backend, filled, shape, dtypes.float64)

        is_argument = recipes.numbers_are_arguments and type(values) is not int
        recipes.add(x, _Recipe(compute, (), is_argument))
    return x


def unrounded(x: Tensor) -> Tensor | None:
    """The untracked float64 values of a float32 tensor that comes from a rounded argument."""
    if thread.recipes is None or x._dtype is not dtypes.float32:
        return None
    recipe = thread.recipes.of(x)
    keeps = tracing.thread.trace is thread.recipes.trace
    return recipe.run(keeps=keeps) if recipe and recipe.reads_argument else None


def _as_it_is(x: Tensor, *, reads_argument: bool) -> _Recipe:
    own = x.detach()  # the caller may donate its object
    return _Recipe(own.detach, (), reads_argument)
