"""Tracing one of Dynamo's graphs, through the same table of operators as `from_torch`."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from singe.backends import devices
from singe.core.ids import ParamId
from singe.graph.free_sizes import Assumptions
from singe.graph.sizes import Point, variable
from singe.graph.tracing import Trace
from singe.interop.pytorch import sizes, values
from singe.interop.pytorch.aliases import Cell
from singe.interop.pytorch.calls import intercepting
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.interception import Interception
from singe.interop.pytorch.proxy import Proxy
from singe.tensor import dispatch, tape
from singe.tensor.base import Tensor
from singe.tensor.ops import movement

Names = Mapping[tuple[int, int | None], str]
"""The free size at each (argument, axis). An int argument has no axis."""


class Computed(NamedTuple):
    """A result of the program, which stores its axes in the order that PyTorch would."""

    position: int
    order: Sequence[int] | None
    """The permutation that gives the axes their places again."""


class Alias(NamedTuple):
    """A view of an argument, or of a result that has other views."""

    base: int | Computed
    meta: Any
    is_tracked: bool


class TracedGraph(NamedTuple):
    trace: Trace
    inputs: dict[int, Tensor]
    """By the position of the argument."""
    outputs: list[Tensor]
    results: list[Any]
    """Each a `Computed`, an `Alias`, a constant, or a function of the free sizes."""
    mutations: dict[int, Computed]
    """The new values of the arguments that are changed in place."""
    ends_with_grad: bool


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, graph: Any, running: Interception) -> None:
        super().__init__(graph)
        self.extra_traceback, self._running = False, running

    def run_node(self, node: Any) -> Any:
        for path, _ in list(node.meta.get("nn_module_stack", {}).values())[-1:]:
            self._running.path = path.partition("].")[2]
        result, example = super().run_node(node), node.meta.get("example_value")
        # A float that stays a tensor may promote a type, or end up where a number belongs.
        is_computed = isinstance(result, Proxy) and node.op != "placeholder" and example is not None
        if is_computed and getattr(example, "dtype", None) is not result.dtype:
            raise UnsupportedError(f"torch.compile: {node.name} has another type in singe.")
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator):
            if target.name() == "tag_activation_checkpoint":  # it only saves memory
                return args[0](*args[1:])
            if target.name() != "autograd_function_apply":
                raise UnsupportedError(f"torch.compile: singe does not support {target.name()}.")
        return target(*args, **kwargs)


def traced(graph: Any, args: Sequence[Any], names: Names, point: Point) -> TracedGraph:
    trace, wants_grad = Trace(devices.backend_of("cpu"), "torch.compile"), torch.is_grad_enabled()
    known = trace.assumptions = Assumptions(point) if point else None
    inputs, proxies, given = {}, {}, list(args)
    with trace.recording():
        for place, x in enumerate(args):
            if isinstance(x, torch.Tensor):
                inputs[place] = _input(trace, x, [names.get((place, n)) for n in range(x.ndim)])
                meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
                given[place] = proxies[place] = Proxy(Cell(inputs[place], meta))
            elif known and (place, None) in names:
                given[place] = sizes.symbol(known.size(variable(names[place, None])))
        cells = {place: x.cell for place, x in proxies.items()}
        running = Interception(trace.target, "torch.compile")
        with intercepting(running), torch.set_grad_enabled(wants_grad):
            returned = _Interpreter(graph, running).run(*given)
            ends_with_grad = torch.is_grad_enabled()
        outputs = _Outputs(cells, returned)
        results = list(map(outputs.describe, returned))
        mutations = {place: outputs.add(cell) for place, cell in cells.items() if cell.writes}
    return TracedGraph(trace, inputs, outputs.tensors, results, mutations, ends_with_grad)


def _input(trace: Trace, x: Any, names: Sequence[str | None]) -> Tensor:
    if x.device.type != "cpu":
        raise UnsupportedError(
            f'torch.compile: the backend "singe" is for the CPU, not {x.device}.'
        )
    shape: Any = tuple(
        variable(name) if name else n for name, n in zip(names, x.shape, strict=True)
    )
    y = dispatch.traced(trace, trace.input(shape, values.singe_dtype(x.dtype)))
    return y._on_tape(tape.leaf(y, ParamId.fresh())) if x.requires_grad else y


class _Outputs:
    """Results must share memory where PyTorch's would, since later code may write to them."""

    def __init__(self, inputs: Mapping[int, Cell], returned: Sequence[Any]) -> None:
        self.tensors: list[Tensor] = []
        self._places = {cell: place for place, cell in inputs.items()}
        self._added: dict[Cell, Computed] = {}
        cells = {x.cell for x in returned if isinstance(x, Proxy)}
        self._views = collections.Counter(cell.root for cell in cells)

    def describe(self, value: Any) -> Any:
        if isinstance(value, sizes.SYMBOLS):
            number = sizes.number(value)
            return number.formula() if hasattr(number, "formula") else number
        if not isinstance(value, Proxy):
            return value
        cell, root = value.cell, value.cell.root
        if root not in self._places and (cell is root or self._views[root] == 1):
            return self.add(cell)
        value.pin()
        base = self._places[root] if root in self._places else self.add(root)
        return Alias(base, cell.meta, cell.read().tracked)

    def add(self, cell: Cell) -> Computed:
        if cell not in self._added:
            order = None if cell.meta.is_contiguous() else cell.meta.dim_order()
            x = cell.read()
            self.tensors.append(x if order is None else movement.permute_dims(x, order))
            inverse = order and sorted(range(x.ndim), key=order.__getitem__)
            self._added[cell] = Computed(len(self.tensors) - 1, inverse)
        return self._added[cell]
