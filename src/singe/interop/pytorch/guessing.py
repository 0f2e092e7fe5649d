"""Values that Python code reads while it is being traced.

What follows from constants and sizes is computed. An int or a bool that follows from the arguments
is guessed to be as in the call that is traced. The program checks that, and `jit` turns to another
program where it is not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from singe.core import dtypes
from singe.core.errors import TraceError
from singe.graph import interpreter
from singe.graph.free_sizes import is_free, pinned
from singe.graph.node import Graph, Source
from singe.graph.rewrite import resized
from singe.graph.sizes import value_at
from singe.graph.tracing import Trace, WrongGuess
from singe.interop.pytorch import sizes
from singe.interop.pytorch.errors import models_line
from singe.tensor import dispatch
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, sorting


def known(x: Tensor) -> Tensor:
    """`x` with values that Python can read, or else an error."""
    if (result := if_known(x)) is not None:
        return result
    for size in x.shape:
        pinned(size)
    guess = _guessed(x)
    _require(x == guess)
    return guess


def if_known(x: Tensor) -> Tensor | None:
    """The same, without guessing."""
    if not isinstance(trace := x._backend, Trace):
        return x
    trace.require_recording()
    graph = Graph((), (x._data,))
    if any(node.op is Source.INPUT for node in graph.nodes()):
        return None
    constants = (node.attrs.values for node in graph.nodes() if node.op is Source.CONSTANT)
    trace.inspected.update(map(id, constants))
    return _computed(trace, x, trace.assumptions.pin if trace.assumptions else None)


def true_positions(mask: Tensor) -> list[Tensor]:
    """As `nonzero`. Only their number is guessed, and one for each item is guessed as such."""
    flat = mask.reshape(mask.size)
    total = flat.sum()
    if (exact := if_known(total)) is not None:
        count = exact.item()
    else:
        count = _guessed(total).item()
        free = (n for n in (*mask.shape[:1], mask.size) if is_free(n))
        count = next((n for n in free if sizes.present(n) == count), count)
        _require(total == count)
    places, found = sorting.argsort((~flat).astype(dtypes.uint8))[:count], list[Tensor]()
    for size in reversed(mask.shape):
        places, found = places // size, [places % size, *found]
    return found


def _guessed(x: Tensor) -> Tensor:
    trace = x._backend
    assert isinstance(trace, Trace)
    inputs = (node for node in Graph((), (x._data,)).nodes() if node.op is Source.INPUT)
    if x.dtype.is_float or not all(node in trace.examples for node in inputs):
        raise TraceError(
            f"{models_line()} needs a tensor's values while the model is being traced. Only jit "
            "can provide those, and only ints and bools that depend on no random draw, outside "
            "vmap, loops and checkpoint. Choose with torch.where and masks there, or run the model "
            "uncompiled, as Learner(jit=False) does."
        )
    free = trace.assumptions
    return _computed(trace, x, functools.partial(value_at, free.point) if free else None)


def _computed(trace: Trace, x: Tensor, size_of: Callable[[Any], int] | None) -> Tensor:
    nodes = Graph((), (x._data,)).nodes()
    inputs = tuple(node for node in nodes if node.op is Source.INPUT)
    constants = tuple(node for node in nodes if node.op is Source.CONSTANT)
    storages = [trace.examples[node]() for node in inputs] + [c.attrs.values for c in constants]
    graph = Graph(inputs, (x._data,), constants=constants)
    graph = interpreter.prepared(resized(graph, size_of) if size_of else graph, is_part=True)
    (storage,) = interpreter.Interpreter(graph, trace.target)(storages, ())
    return Tensor._of(trace.target, storage, graph.outputs[0].shape, x.dtype)


def _require(is_right: Tensor) -> None:
    error = functools.partial(WrongGuess, models_line())
    dispatch.require(~is_right.all(), creation.zeros((), dtype=dtypes.int64), error)
