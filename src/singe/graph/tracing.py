"""The backend that computes nothing and records a graph."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from singe.core import dtypes
from singe.core.backend import Array, Backend, Storage
from singe.core.callsite import user_line
from singe.core.dtypes import DType
from singe.core.errors import TraceError
from singe.core.ids import ParamId
from singe.core.ops import Op, Shape
from singe.graph.node import NOWHERE, Check, Node, Origin, Source

R = TypeVar("R")

MAX_NODES = 200_000


class _Thread(threading.local):
    trace: Trace | None = None
    home: Backend | None = None
    """Where a function under `jit` that runs uncompiled makes tensors, as its trace would."""
    pause: Callable[[Callable[[], Any], Any], Any] | None = None
    """Set while `jit` watches what the traced code reads."""


thread = _Thread()
"""While `thread.trace` is set, it records every op of this thread on its device."""


def origin() -> Origin:
    return NOWHERE if thread.trace is None else thread.trace.origin


def attribute(layer: str, activity: str) -> None:
    """Say whom the ops that follow are for, if they are being traced."""
    if thread.trace is not None:
        thread.trace.origin = Origin(layer, activity)


def unwatched(function: Callable[[], R], uses: object) -> R:
    """Call `function`. That is faster if nothing in `uses` leads to code that `jit` must watch."""
    result: R = function() if thread.pause is None else thread.pause(function, uses)
    return result


def identity(storage: Storage) -> int:
    """Equal for one set of values, whether they are traced or not."""
    if thread.trace is not None and isinstance(storage, Node):
        return thread.trace.originals.get(storage, id(storage))
    return id(storage)


class Trace:
    """Stands in for `target`. Its storage is graph nodes."""

    def __init__(self, target: Backend) -> None:
        self.target = target
        self.device = target.device
        self.checks: list[Check] = []
        self.constants: dict[Node, Storage] = {}
        self.stream = (self.input((), dtypes.int64), self.input((), dtypes.int64))
        """The seed and the number of earlier draws, as run-time inputs."""
        self.draws = 0
        self.originals: dict[Node, int] = {}
        """For each argument's node, the `id` of the storage that it stands in for."""
        self.captured: dict[ParamId, Storage] = {}
        """The parameters and state among the constants."""
        self.inspected: set[int] = set()
        """The `id`s of the storage whose values Python has read."""
        self.has_propagated = False
        """Whether any gradient has been computed."""
        self.origin = NOWHERE
        self.makes_modules_valid = False
        """Whether a module that is called from outside any other runs as its `valid()`."""
        self.layer_names: dict[int, tuple[str, object]] = {}
        """By `id`, the path of each module that has been met, and the module, to keep its id."""
        self._lifted: dict[int, Node] = {}
        self._nodes = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        outer, thread.trace = thread.trace, self
        try:
            yield
        finally:
            thread.trace = outer

    def input(self, shape: Shape, dtype: DType) -> Node:
        return Node(Source.INPUT, (), shape, dtype)

    def lift(self, storage: Storage, shape: Shape, dtype: DType) -> Node:
        """The node for values of the target's that the function uses without being given them."""
        if id(storage) not in self._lifted:
            node = self._lifted[id(storage)] = self.input(shape, dtype)
            self.constants[node] = storage
        return self._lifted[id(storage)]

    def lifted(self, storage: Storage) -> Storage:
        """The node that `lift` gave for this storage, or else the storage itself."""
        return self._lifted.get(id(storage), storage)

    def run(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: DType, attrs: Any) -> Node:
        self.require_recording()
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise TraceError(
                f"jit: the graph passed {MAX_NODES:,} ops at {user_line()}. Python loops are "
                "unrolled: compile the body of the loop and call that instead."
            )
        return Node(op, tuple(inputs), shape, dtype, attrs, self.origin)

    def from_numpy(self, array: Array) -> Node:
        dtype = dtypes.from_numpy(array.dtype)
        if array.size == 1:
            return self.run(Op.FULL, (), array.shape, dtype, array.item())
        return self.lift(self.target.from_numpy(array), array.shape, dtype)

    def to_numpy(self, storage: Node) -> Array:
        self.require_recording()
        raise TraceError(
            f"jit: {user_line()} reads a tensor's values, which don't exist while the function is "
            "being compiled. Return the tensor and read it outside, choose with singe.where, or, "
            "for a float argument, name it in jit(static=...)."
        )

    def check(self, failed: Node, witness: Node, error: Callable[[int], Exception]) -> None:
        self.checks.append(Check(failed, witness, error))

    def require_recording(self) -> None:
        if thread.trace is not self:
            raise TraceError(
                f"jit: {user_line()} uses a tensor that escaped from a compiled function, and so "
                "has no values. Return it from that function instead of storing it."
            )
