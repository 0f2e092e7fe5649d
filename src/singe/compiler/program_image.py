"""A plan reduced to the numbers that running it takes.

Those of compiled functions are cached, so a warm start makes no plan and imports no pass.
"""

from __future__ import annotations

import functools
import hashlib
import json
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from singe.compiler.cpu import abi, arena
from singe.compiler.cpu.runtime import buffers, cache, linking
from singe.compiler.cpu.target import Target
from singe.compiler.formulas import Script
from singe.graph.control_flow import bodies_of
from singe.graph.node import Graph, Nested
from singe.graph.sizes import Point, is_static

if TYPE_CHECKING:
    from singe.compiler.cpu.kernels import Kernel
    from singe.compiler.cpu.plan import Plan


class ProgramImage(NamedTuple):
    """A place is a slot and a byte offset. The first slots are the inputs, outputs and arena."""

    kernels: list[str]
    """Their keys in the cache."""
    rows: list[list[int]]
    """An `Action` or a kernel's number after those, a count, and where in `words` its own start."""
    words: list[int]
    """For a kernel its parameters, backwards, and its places. `Action` describes the others."""
    slots: int
    used_slots: list[int]
    arena: int
    scratch: int
    output_aliases: list[list[int]]
    """Each input that may be overwritten if it is donated, and the output that takes its place."""
    may_pause: bool
    script: str
    """With free axes, a count, a word or a size above may be a name that this defines."""

    def at(self, point: Point) -> ProgramImage:
        values: dict[Any, Any] = {**point, "place": arena.place}
        exec(_compiled(self.script), values)
        return self._replace(
            rows=[[number, values.get(count, count), start] for number, count, start in self.rows],
            words=list(map(values.get, self.words, self.words)),
            arena=values.get(self.arena, self.arena),
            scratch=values["scratch"],
        )


@functools.lru_cache(maxsize=64)
def _compiled(script: str) -> types.CodeType:
    return compile(script, "<sizes>", "exec")


Linked = tuple[ProgramImage, list[linking.Library]]


def key_of(graph: Graph, target: Target) -> str:
    digest = hashlib.sha256("".join(_structure(graph, {})).encode())
    return linking.key_of(f"{digest.hexdigest()} {target.threads}", target)


def _structure(graph: Graph, bodies: dict[Graph, int]) -> Iterator[str]:
    """Text that differs for any two graphs that need different code."""
    numbers = {node: number for number, node in enumerate(graph.arguments)}
    yield repr([(node.shape, node.dtype) for node in numbers])
    for node in graph.nodes():
        if node not in numbers:
            numbers[node] = len(numbers)
            yield f"{node.op}{[numbers[x] for x in node.inputs]}{node.shape}{node.dtype} "
            if not (own := bodies_of(node)) or node.op is Nested.LOOP:
                yield f"{node.attrs[1:] if own else node.attrs!r};"
            for body in own:
                if body in bodies:
                    yield f"{bodies[body]};"
                else:
                    bodies[body] = len(bodies)
                    yield from _structure(body, bodies)
    checks = [(numbers[check.failed], numbers[check.witness]) for check in graph.checks]
    yield f"{[numbers[node] for node in graph.outputs]} {checks};"


def load(key: str) -> Linked | None:
    """The image with its kernels, if the cache has them all."""
    stored = cache.current().get(key)
    if stored is None:
        return None
    image = ProgramImage(*json.loads(stored))
    libraries = [library for name in image.kernels if (library := linking.load(name))]
    return (image, libraries) if len(libraries) == len(image.kernels) else None


def save(key: str, image: ProgramImage) -> None:
    cache.current().put(key, json.dumps(image, separators=(",", ":")).encode())


def build(plan: Plan, target: Target) -> Linked:
    """Compile those of the plan's kernels that are in no cache."""
    from singe.compiler.cpu.plan import may_pause
    from singe.compiler.cpu.table import Rows

    table, kernels = Rows(plan, target), dict["Kernel", int]()
    rows, words, script = [], list[int](), Script()
    if not is_static(plan.arena.bytes):
        script.place([buffer.bytes for buffer in plan.arena.offsets], plan.arena.lifetimes)
    for action, count, own, parameters, _ in table.rows:
        words += map(script.name, reversed(parameters))
        number = (
            kernels.setdefault(action, len(abi.Action) + len(kernels))
            if not isinstance(action, abi.Action)
            else int(action)
        )
        rows.append([number, script.name(count), len(words)])
        words += map(script.name, own)

    keys = [linking.key_of(repr(kernel), target) for kernel in kernels]
    libraries = linking.kernel_libraries(dict(zip(keys, kernels, strict=True)), target)
    needs = dict.fromkeys(script.name(call.kernel.scratch) for call in plan.calls)
    scratch = max((need for need in needs if isinstance(need, int)), default=0)
    size = script.name(plan.arena.bytes)
    text = "\n".join([*script.lines, f"scratch = max([{', '.join(map(str, [0, *needs]))}])"])
    aliases = [[donor, output] for output, donor in plan.overwritable.items()]
    pauses = any(map(may_pause, plan.schedule))
    slots = table.slots, sorted(table.used_slots)
    image = ProgramImage(keys, rows, words, *slots, size, scratch, aliases, pauses, text)
    return image, libraries


class Table:
    """An image with this process's addresses filled in, as the driver reads it."""

    def __init__(self, image: ProgramImage, libraries: list[linking.Library]) -> None:
        self._libraries = libraries  # which keep the code in memory
        self._starts = [start for _, _, start in image.rows]
        self._words = np.array(image.words, np.int64)
        code = [*abi.Action, *(library.addresses["kernel"] for library in libraries)]
        words = buffers.address_of(self._words)
        rows = [(code[kernel], tasks, words + 8 * start) for kernel, tasks, start in image.rows]
        self._table = np.array(rows, np.int64)
        self.address = buffers.address_of(self._table)
        self.rows = len(rows)
        self.in_parallel = any(tasks > 1 and n >= len(abi.Action) for n, tasks, _ in image.rows)

    def place(self, row: int, operand: int) -> tuple[int, int]:
        slot, offset = self._words[self._starts[row] + 2 * operand :][:2].tolist()
        return slot, offset
