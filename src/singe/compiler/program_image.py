"""A plan reduced to the numbers that running it takes.

Those of compiled functions are cached, so a warm start makes no plan and imports no pass.
"""

from __future__ import annotations

import functools
import hashlib
import json
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from singe.compiler.cpu import abi, arena
from singe.compiler.cpu.abi import Header
from singe.compiler.cpu.runtime import buffers, cache, linking, thread_pool
from singe.compiler.cpu.runtime.workspace import Workspace
from singe.compiler.cpu.target import Target
from singe.compiler.formulas import Script
from singe.compiler.host_rows import HostRow
from singe.core.backend import Array
from singe.graph.control_flow import bodies_of
from singe.graph.node import Graph, Nested
from singe.graph.sizes import Point, is_static

if TYPE_CHECKING:
    from singe.compiler.cpu.kernels import Kernel
    from singe.compiler.cpu.plan import Plan


class ProgramImage(NamedTuple):
    """A place is a slot and a byte offset. `table.Rows` says what the slots are."""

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
    is_brief: bool
    once: list[OnceImage]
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


class OnceImage(NamedTuple):
    """A plan of the run-once part."""

    sources: list[int]
    """The positions of its inputs among the program's."""
    sizes: list[int]
    """The bytes of its outputs."""
    image: ProgramImage


@functools.lru_cache(maxsize=64)
def _compiled(script: str) -> types.CodeType:
    return compile(script, "<sizes>", "exec")


Linked = tuple[ProgramImage, dict[str, linking.Library]]
"""An image, and by their keys the kernels that it and its run-once part use."""


def key_of(graph: Graph, target: Target, weights: Sequence[int] = ()) -> str:
    digest = hashlib.sha256("".join(_structure(graph, {})).encode())
    return linking.key_of(f"{digest.hexdigest()} {target.threads} {list(weights)}", target)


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
    once = [OnceImage(sources, sizes, ProgramImage(*own)) for sources, sizes, own in image.once]
    names = {*image.kernels, *(name for part in once for name in part.image.kernels)}
    libraries = {name: library for name in names if (library := linking.load(name))}
    return (image._replace(once=once), libraries) if len(libraries) == len(names) else None


def save(key: str, image: ProgramImage) -> None:
    cache.current().put(key, json.dumps(image, separators=(",", ":")).encode())


def build(plan: Plan, target: Target) -> Linked:
    """Compile those of the plan's kernels that are in no cache."""
    kernels: dict[str, Kernel] = {}
    image = unlinked(plan, target, kernels)
    return image, dict(zip(kernels, linking.kernel_libraries(kernels, target), strict=True))


def unlinked(plan: Plan, target: Target, needed: dict[str, Kernel]) -> ProgramImage:
    """Its kernels are added to `needed`, by their keys."""
    from singe.compiler.cpu.forks import is_brief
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
    needed |= zip(keys, kernels, strict=True)
    needs = dict.fromkeys(script.name(call.kernel.scratch) for call in plan.calls)
    scratch = max((need for need in needs if isinstance(need, int)), default=0)
    size = script.name(plan.arena.bytes)
    text = "\n".join([*script.lines, f"scratch = max([{', '.join(map(str, [0, *needs]))}])"])
    aliases = [[donor, output] for output, donor in plan.overwritable.items()]
    slots = table.slots, sorted(table.used_slots)
    places = {buffer: number for number, buffer in enumerate(plan.inputs)}
    once = [
        OnceImage(
            [places[buffer] for buffer in part.inputs],
            [buffer.bytes for buffer in part.outputs],
            unlinked(part, target, needed),
        )
        for part in plan.once
    ]
    brief = is_brief(plan.schedule)
    return ProgramImage(keys, rows, words, *slots, size, scratch, aliases, brief, once, text)


class Table:
    """An image with this process's addresses filled in, as the driver reads it."""

    def __init__(
        self,
        image: ProgramImage,
        libraries: Mapping[str, linking.Library],
        starts: Sequence[int] | None = None,
    ) -> None:
        """Arrays must be dense, unless `starts` has the bytes from each input's lowest address to
        its first element. In that case the arena is an array too.
        """
        self._libraries = libraries  # which keep the code in memory
        self._starts = [start for _, _, start in image.rows]
        self._words = np.array(image.words, np.int64)
        code = [*abi.Action, *(libraries[name].addresses["kernel"] for name in image.kernels)]
        words = buffers.address_of(self._words)
        rows = [(code[kernel], tasks, words + 8 * start) for kernel, tasks, start in image.rows]
        self._table = np.array(rows, np.int64)
        self.rows = len(rows)
        self.host_rows = {
            number: HostRow.parse(image.words, start)
            for number, (action, _, start) in enumerate(image.rows)
            if action == abi.Action.HOST
        }
        self.in_parallel = not image.is_brief and any(
            tasks > 1 and action >= abi.Action.FORK for action, tasks, _ in image.rows
        )

        slots = abi.aligned(image.arena) if starts is None else 0
        scratch = slots + abi.aligned(8 * (image.slots + 1))
        self.workspace = Workspace(scratch, image.scratch)
        self.header = header = np.zeros(Header.ARRAYS + 2 * image.slots, np.int64)
        header[Header.TABLE], header[Header.ROWS] = buffers.address_of(self._table), self.rows
        header[Header.SHARES_TASKS], header[Header.KEEPS_GIL] = self.in_parallel, image.is_brief
        header[Header.SLOTS_OFFSET], header[Header.SCRATCH_OFFSET] = slots, scratch
        header[Header.SCRATCH_STEP] = image.scratch
        rules = header[Header.ARRAYS :].reshape(-1, 2)
        if starts is None:
            rules[image.used_slots, 0] = abi.DENSE
        else:
            rules[: len(starts), 1] = starts

    def place(self, row: int, operand: int) -> tuple[int, int]:
        slot, offset = self._words[self._starts[row] + 2 * operand :][:2].tolist()
        return slot, offset

    def slots(self, workspace: Array) -> Array:
        """Their addresses in a run that has paused."""
        start, end = self.header[[Header.SLOTS_OFFSET, Header.SCRATCH_OFFSET]]
        return workspace[start:end].view(np.int64)

    def run_whole(self, inputs: list[Array], outputs: list[Array]) -> None:
        """For a table without guards or pauses, and arrays that it can take as they are."""
        pool = thread_pool.current
        lane = pool.lane()
        try:
            lane.row[0] = 0
            refused = pool.run(self, lane.borrow(self.workspace), lane.cursor, inputs, [], outputs)
        finally:
            pool.idle_lanes.append(lane)
        assert not refused
