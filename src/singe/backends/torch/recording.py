"""A program recorded on fixed buffers. A call copies in, launches it, and copies out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from singe.backends.torch.cuda import Recorder
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape
from singe.graph.interpreter import Interpreter, Primitives, total_bytes
from singe.graph.node import Graph, Node

Error = Callable[[int], Exception]


class Device(Primitives, Protocol):
    def empty(self, shape: Shape, dtype: DType) -> torch.Tensor: ...


def buffer_bytes(graph: Graph) -> int:
    return total_bytes([*_read_inputs(graph), *graph.outputs])


class Recording:
    """All that outlasts a launch is allocated before recording, so recordings can share a pool."""

    def __init__(
        self, graph: Graph, device: Device, recorder: Recorder, inputs: Sequence[torch.Tensor]
    ) -> None:
        """Record the program, and launch it on `inputs`, leaving its results in `outputs`."""
        read = _read_inputs(graph)
        self.inputs = [
            device.empty(x.shape if x in read else (0,), x.dtype) for x in graph.arguments
        ]
        self.outputs = [device.empty(y.shape, y.dtype) for y in graph.outputs]
        verdicts = [device.empty((2 * len(graph.checks),), dtypes.int64)] if graph.checks else []
        self._inputs, self._results = _Buffers(self.inputs), _Buffers(self.outputs + verdicts)
        self._errors: list[Error] = []

        # Made once and kept, since each would otherwise be a kernel of every launch.
        fulls = [node for node in graph.nodes() if node.op is Op.FULL]
        self._constants = [device.run(Op.FULL, (), x.shape, x.dtype, x.attrs) for x in fulls]
        rest = Graph((*graph.arguments, *fulls), graph.outputs, graph.checks)

        def work() -> None:
            asynchronous = _Asynchronous(device)
            results = Interpreter(rest, asynchronous)(self.inputs + self._constants, ())
            if graph.checks:
                results.append(torch.stack(asynchronous.verdicts))
            self._results.fill(results)
            self._errors = asynchronous.errors

        self._inputs.fill(inputs)
        self._launch = recorder.record(work)
        # Erase the warm-up's results, or a launch that did nothing would seem to be right.
        for result in self.outputs + verdicts:
            result.fill_(math.nan) if result.is_floating_point() else result.bitwise_not_()
        self._launch()
        self.has_passed_checks = not any(x[::2].any().item() for x in verdicts)

    def launch(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Queue the program, without waiting for it. What this returns is for `checked`."""
        self._inputs.fill(inputs)
        self._launch()
        return self._results.copies()

    def checked(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """The outputs, or the error of the first check that failed."""
        if self._errors:
            verdicts = results.pop().tolist()
            if any(failures := verdicts[::2]):
                first = failures.index(1)
                raise self._errors[first](verdicts[2 * first + 1])
        return results


class _Buffers:
    """Tensors that are copied in one call for each type, as PyTorch's fused copy needs."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        places: dict[torch.dtype, list[int]] = {}
        for place, x in enumerate(tensors):
            if x.numel():
                places.setdefault(x.dtype, []).append(place)
        self._groups = [(group, _picked(tensors, group)) for group in places.values()]
        in_groups = [place for group in places.values() for place in group]
        empty = [place for place, x in enumerate(tensors) if not x.numel()]
        self._empty = _picked(tensors, empty)
        self._order = sorted(range(len(tensors)), key=(empty + in_groups).__getitem__)

    def fill(self, values: Sequence[torch.Tensor]) -> None:
        for places, buffers in self._groups:
            torch._foreach_copy_(buffers, _picked(values, places))

    def copies(self) -> list[torch.Tensor]:
        """Each has its own memory: as views of one block, a kept loss would hold a whole model."""
        copies = list(self._empty)
        for _, buffers in self._groups:
            copies += torch._foreach_clone(buffers)
        return _picked(copies, self._order)


class _Asynchronous:
    """Runs primitives without waiting for the device, so checks are recorded and not raised."""

    def __init__(self, device: Device) -> None:
        self.device = device.device
        self.verdicts: list[torch.Tensor] = []
        """For each check, whether it failed and its witness."""
        self.errors: list[Error] = []
        self.run = device.run
        self.from_numpy = device.from_numpy
        self.to_numpy = device.to_numpy

    def check(self, failed: torch.Tensor, witness: torch.Tensor, error: Error) -> None:
        self.verdicts += [x.reshape(()).long() for x in (failed, witness)]
        self.errors.append(error)


def _read_inputs(graph: Graph) -> set[Node]:
    return set(graph.arguments).intersection(graph.nodes())


def _picked(tensors: Sequence[torch.Tensor], places: list[int]) -> list[torch.Tensor]:
    return list(map(tensors.__getitem__, places))
