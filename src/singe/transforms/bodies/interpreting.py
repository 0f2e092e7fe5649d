"""Outside `jit`, a transform that needs a graph traces its call and runs that op by op."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from singe.backends import devices
from singe.core.ids import ParamId
from singe.graph import tracing
from singe.graph.node import gc_paused
from singe.tensor import tape
from singe.tensor.base import Tensor
from singe.transforms.bodies.leaves import Leaves, device_of, has_history, rebuilt
from singe.transforms.jit.program import Derivative, Program

R = TypeVar("R")


def new_trace(name: str, operands: Iterable[Any]) -> tracing.Trace:
    trace = tracing.Trace(devices.backend_for_new(device_of(operands)), name)
    trace.is_interpreted = True
    return trace


def in_a_trace(name: str, function: Callable[[], R], operands: Iterable[Any]) -> R:
    """Call the function in the trace that is recording, or else in one of its own."""
    if tracing.thread.trace is not None:
        return function()
    trace, born = new_trace(name, operands), tape.next_serial()
    with gc_paused():
        with trace.recording(), ParamId._noting_fresh() as fresh:
            leaves = Leaves(function(), "the result", numbers=False)
        traced = {n: y for n, y in enumerate(leaves.tensors) if y._backend is trace}
        tracked = {n: y for n, y in traced.items() if has_history(y)}
        derivative = Derivative(trace, born, [], tracked, lambda key: key not in fresh)
        program = Program(trace, [], [y._data for y in leaves.tensors + derivative.update_terms])
        state = program.reserve_draws()
        _ = program.executable
    outputs = program.run([], (), state)
    if tracked:
        derivative.attach([], outputs, state, {})
    results = list(leaves.tensors)
    for n, y in traced.items():
        values = (
            outputs[n] if n in tracked else Tensor._of(trace.target, outputs[n], y.shape, y.dtype)
        )
        results[n] = rebuilt(y, values)
    result: R = leaves.rebuild(results)
    return result
