"""When a program is recorded as a CUDA graph, how long that is kept, and what if it goes wrong."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Sequence

import torch

from singe.backends.torch.agreement import agrees
from singe.backends.torch.cuda import Recorder
from singe.backends.torch.recording import Device, Recording, buffer_bytes
from singe.core.callsite import warn
from singe.graph.interpreter import Interpreter, amount, reads_values
from singe.graph.node import Graph

RECORDINGS_KEPT = 64
SHARE_OF_MEMORY = 0.25
"""For the buffers of all the recordings of a device."""
_CALLS_UNTIL_RECORDED = 2
"""A program that is called only once never pays for a recording."""


class Graphs:
    """The recordings of one device."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.turn = threading.Lock()
        """Held while a recording's buffers are in use, and to add or drop a recording."""
        self.clock = itertools.count()
        self.recorded = weakref.WeakSet[GraphedProgram]()
        self.failure: str | None = None

    def budget(self) -> int:
        return int(SHARE_OF_MEMORY * self.recorder.memory())

    def make_room(self, size: int) -> None:
        """Drop the recordings that were used longest ago."""
        kept = sorted(self.recorded, key=lambda program: program.last_used, reverse=True)
        room = self.budget() - size
        while len(kept) >= RECORDINGS_KEPT or sum(program.size for program in kept) > room:
            kept.pop().drop_recording()

    def give_up(self, device: str, cause: str) -> None:
        """Once one recording has gone wrong, none on the device is trusted."""
        with self.turn:
            is_news, self.failure = self.failure is None, self.failure or cause
            for program in list(self.recorded):
                program.drop_recording()
        if is_news:
            warn(
                f"jit: {device!r} runs compiled functions op by op from now on, which is slower "
                f"than CUDA graphs, because {cause}. To do so from the start and without this "
                "warning, set SINGE_CUDA_GRAPHS=0."
            )


class GraphedProgram(Interpreter):
    """Runs op by op until it has a recording that gave the same results. It overwrites nothing."""

    def __init__(self, graph: Graph, device: Device, graphs: Graphs) -> None:
        super().__init__(graph, device)
        self.size = buffer_bytes(graph)
        self.last_used = 0
        self._graph = graph
        self._device = device
        self._graphs = graphs
        self._recording: Recording | None = None
        self._calls, self._calls_needed = 0, _CALLS_UNTIL_RECORDED
        self._reads_values = reads_values(graph)
        self._has_kernels = bool(graph.checks) or any(y.size for y in graph.outputs)

    def __call__(
        self, inputs: list[torch.Tensor], donated: Sequence[int] = ()
    ) -> list[torch.Tensor]:
        try:
            return self._run(inputs)
        except torch.OutOfMemoryError:
            if not self._graphs.recorded:
                raise
        self._graphs.give_up(self._device.device, "memory ran out while graphs held some of it")
        return self._op_by_op(inputs)

    def drop_recording(self) -> None:
        # Waiting longer each time keeps programs that don't all fit from being recorded for ever.
        self._recording, self._calls, self._calls_needed = None, 0, 2 * self._calls_needed
        self._graphs.recorded.discard(self)

    def _run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        graphs = self._graphs
        if graphs.failure or not graphs.recorder.is_usable():
            return self._op_by_op(inputs)
        with graphs.turn:
            self.last_used, recording = next(graphs.clock), self._recording
            results = recording.launch(inputs) if recording else []
        if recording:
            return recording.checked(results)

        results = self._op_by_op(inputs)
        self._calls += 1
        if self._calls >= self._calls_needed and not self._obstacle():
            with graphs.turn:
                is_wanted = not self._recording and not graphs.failure
                cause = self._record(inputs, results) if is_wanted else None
            if cause:
                graphs.give_up(self._device.device, cause)
        return results

    def _op_by_op(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return super().__call__(inputs, ())

    def _record(self, inputs: list[torch.Tensor], expected: list[torch.Tensor]) -> str | None:
        """Keep a recording, or say what went wrong."""
        self._graphs.make_room(self.size)
        try:
            # Buffers made in a caller's inference mode could not be filled outside it.
            with torch.inference_mode(False):
                recording = Recording(self._graph, self._device, self._graphs.recorder, inputs)
            if not recording.has_passed_checks or not agrees(
                recording.outputs, expected, lambda: self._op_by_op(recording.inputs)
            ):
                return "a graph's first results differed from those computed op by op"
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            return f"capturing one failed ({type(error).__name__}: {summary})"
        self._recording = recording
        self._graphs.recorded.add(self)
        return None

    def _obstacle(self) -> str | None:
        if not self._has_kernels:
            return "there is nothing to compute"
        if self._reads_values:
            return "a cond or a while_loop in it chooses by the data, or it calls the host"
        if self.size > self._graphs.budget():
            return f"its buffers would take {amount(self.size)}, too much of the device's memory"
        return self._graphs.failure

    def explain(self) -> str:
        if obstacle := self._obstacle():
            return f"{super().explain()}\nNo CUDA graph is used, because {obstacle}."
        when = "is replayed" if self._recording else "will, after its next calls, be replayed"
        buffers = f"with {amount(self.size)} of buffers"
        return f"{super().explain()}\nThis sequence {when} as one CUDA graph, {buffers}."
