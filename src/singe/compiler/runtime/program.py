"""A compiled graph: a table of kernel calls that runs as one native call."""

from __future__ import annotations

import collections
import struct
from collections.abc import Sequence
from time import perf_counter

import numpy as np

from singe.compiler import memory, profile
from singe.compiler.codegen import driver
from singe.compiler.explain import explain
from singe.compiler.kernels import Operand
from singe.compiler.pipeline import Plan, plan
from singe.compiler.runtime import buffers, linking, machine
from singe.compiler.stages import Buffer
from singe.compiler.staging import Guard
from singe.compiler.target import Target
from singe.core.backend import Array, Backend
from singe.core.graph import Graph

_PROFILE_SECONDS = 1.0
_PROFILE_ROUNDS = 7


class NativeProgram:
    """An operand is a slot and an offset. The slots are the inputs, the outputs and the arena."""

    def __init__(self, graph: Graph, target: Target, evaluator: Backend) -> None:
        self.plan = plan(graph, target, evaluator)
        self._target = target
        calls = self.plan.calls
        with machine.current.lock:
            self._libraries = {c.kernel: linking.kernel_library(c.kernel, target) for c in calls}
        self._scratch = max((kernel.scratch for kernel in self._libraries), default=0)
        self._in_parallel = any(call.tasks > 1 for call in calls)
        self._slots = {buffer: n for n, buffer in enumerate(self.plan.inputs + self.plan.outputs)}
        self._pack_slots = struct.Struct(f"{len(self._slots) + 1}Q").pack
        self._table, self._operands = self._build_table(self.plan)
        self._table_address = self._table.ctypes.data
        touched = {buffer for step in self.plan.schedule for buffer in memory.buffers_of(step)}
        self._is_used = [buffer in touched for buffer in self._slots]

        self._shelves: dict[buffers.Shelf, list[int]] = collections.defaultdict(list)
        for number, node in enumerate(graph.outputs):
            self._shelves[buffers.shelf(node.shape, node.dtype)].append(number)
        for shelf, numbers in self._shelves.items():
            shelf.reserve(len(numbers))
        self._heirs = {
            donor: heir
            for heir, donor in self.plan.overwritable.items()
            if graph.inputs[donor].shape == graph.outputs[heir].shape
        }

    def __call__(self, inputs: list[Array], donated: Sequence[int]) -> list[Array]:
        shared = machine.current
        with shared.lock:
            outputs = self._outputs(inputs, donated)
            arrays = inputs + outputs
            slots = list(map(buffers.addresses.get, map(id, arrays)))
            copies = []  # alive until the program has run
            if None in slots:
                for number, is_used in enumerate(self._is_used):
                    if slots[number] is None:
                        copies.append(_dense(arrays[number]) if is_used else shared.arena)
                        slots[number] = copies[-1].ctypes.data
            shared.reserve(self.plan.arena.bytes, self._scratch)
            packed = self._pack_slots(*slots, shared.arena_address)
            shared.forget_outcome()
            try:
                shared.run(self._table_address, len(self._table), packed, self._in_parallel)
            finally:  # Ctrl-C is raised right after the native call, which it cannot stop
                if shared.outcome == len(self._table):
                    inputs += outputs
            if shared.outcome < len(self._table):
                raise self._error(shared.outcome, [*arrays, shared.arena])
        return outputs

    def explain(self) -> str:
        return explain(self.plan, self._target)

    def profile(self, inputs: list[Array], donated: Sequence[int]) -> str:
        """Run the table a row at a time, in its real order, so that the caches are as usual."""
        self(list(inputs), ())  # raises if a check fails
        arrays = [*map(_dense, inputs), *self._outputs(inputs, ())]
        originals = {n: arrays[n] for n in self._heirs.keys() & donated}
        for donor in originals:
            arrays[donor] = arrays[len(inputs) + self._heirs[donor]]
        shared, rounds = machine.current, list[list[float]]()
        with shared.lock:
            packed = self._pack_slots(*(x.ctypes.data for x in arrays), shared.arena_address)

            def timed(row: int, count: int) -> float:
                address, start = self._table_address + row * self._table.strides[0], perf_counter()
                shared.run(address, count, packed, self._in_parallel)
                return perf_counter() - start

            rows = [n for n, step in enumerate(self.plan.schedule) if not isinstance(step, Guard)]
            deadline = perf_counter() + _PROFILE_SECONDS
            while len(rounds) < _PROFILE_ROUNDS or perf_counter() < deadline:
                for donor, values in originals.items():
                    np.copyto(arrays[donor], values)
                rounds.append([timed(row, 0) for row in range(3)] + [timed(r, 1) for r in rows])
        medians = np.median(rounds, 0)
        seconds = np.maximum(medians[3:] - medians[2], 1e-9)  # less what an empty call takes
        return profile.report(self.plan.calls, seconds.tolist(), shared.threads)

    def _outputs(self, inputs: list[Array], donated: Sequence[int]) -> list[Array]:
        outputs: dict[int, Array] = {}
        if donated:
            counts, unshared = buffers.reference_counts(inputs), buffers.ONE_LIST + 1  # its shelf
            for number in self._heirs.keys() & donated:
                if counts[number] == unshared and id(inputs[number]) in buffers.addresses:
                    outputs[self._heirs[number]] = inputs[number]
        for shelf, numbers in self._shelves.items():
            if missing := [n for n in numbers if n not in outputs] if donated else numbers:
                outputs.update(zip(missing, shelf.take(len(missing)), strict=True))
        return [outputs[number] for number in range(len(outputs))]

    def _place(self, buffer: Buffer, offset: int = 0) -> tuple[int, int]:
        offset *= buffer.dtype.itemsize
        if buffer in self._slots:
            return self._slots[buffer], offset
        return len(self._slots), self.plan.arena.offsets[buffer] + offset

    def _build_table(self, plan: Plan) -> tuple[Array, Array]:
        rows: list[tuple[int, int, int]] = []
        places: list[tuple[int, int]] = []
        for step in plan.schedule:
            if isinstance(step, Guard):
                rows.append((0, 0, len(places)))
                operands: Sequence[Operand] = [Operand(step.failed, 0)]
            else:
                rows.append((self._libraries[step.kernel].addresses[0], step.tasks, len(places)))
                operands = step.operands
            places += [self._place(*operand) for operand in operands]
        table, pairs = np.array(rows, np.int64).reshape(-1, driver.ROW), np.array(places, np.int64)
        table[:, 2] = pairs.ctypes.data + table[:, 2] * 2 * pairs.itemsize
        return table, pairs

    def _error(self, row: int, slots: list[Array]) -> Exception:
        guard = self.plan.schedule[row]
        assert isinstance(guard, Guard)
        slot, offset = self._place(guard.witness)
        memory = np.ascontiguousarray(slots[slot]).reshape(-1).view(np.uint8)
        return guard.error(int(np.frombuffer(memory.data, guard.witness.dtype.numpy, 1, offset)[0]))


def _dense(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")
