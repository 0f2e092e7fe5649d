"""A plan reduced to the numbers that running it takes. These are cached, so a warm start makes
no plan and imports none of the passes.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from singe.compiler.cpu.runtime import cache, linking
from singe.compiler.cpu.target import Target
from singe.graph.node import Graph, Nested

if TYPE_CHECKING:
    from singe.compiler.ir.stage import Buffer
    from singe.compiler.pipeline import Plan

GUARD = -1


class ProgramImage(NamedTuple):
    """A place is a slot and a byte offset. The slots are the inputs, the outputs and the arena."""

    kernels: list[str]
    """Their keys in the cache."""
    rows: list[list[int]]
    """The kernel's number, its tasks, and its first place. A guard has its flag and its witness."""
    places: list[int]
    arena: int
    scratch: int
    output_aliases: list[list[int]]
    """Each input that may be overwritten if it is donated, and the output that takes its place."""


Linked = tuple[ProgramImage, list[linking.Library]]


def key_of(graph: Graph, target: Target) -> str:
    digest = hashlib.sha256("".join(_structure(graph)).encode())
    return linking.key_of(f"{digest.hexdigest()} {target.threads}", target)


def _structure(graph: Graph) -> Iterator[str]:
    """Text that differs for any two graphs that need different code."""
    numbers = {node: number for number, node in enumerate(graph.arguments)}
    yield repr([(node.shape, node.dtype) for node in numbers])
    for node in graph.nodes():
        if node not in numbers:
            numbers[node] = len(numbers)
            yield f"{node.op}{[numbers[x] for x in node.inputs]}{node.shape}{node.dtype} "
            if node.op is Nested.CALL:
                yield from _structure(node.attrs.body)
            else:
                yield f"{node.attrs!r};"
    checks = [(numbers[check.failed], numbers[check.witness]) for check in graph.checks]
    yield f"{[numbers[node] for node in graph.outputs]} {checks};"


def load(key: str) -> Linked | None:
    """The blueprint with its kernels, if the cache has them all."""
    stored = cache.current().get(key)
    if stored is None:
        return None
    image = ProgramImage(*json.loads(stored))
    libraries = [library for name in image.kernels if (library := linking.load(name))]
    return (image, libraries) if len(libraries) == len(image.kernels) else None


def build(key: str, plan: Plan, target: Target) -> Linked:
    """Compile the plan's kernels, and cache its blueprint."""
    from singe.compiler.schedule.loop_order import Guard

    slots = {buffer: number for number, buffer in enumerate(plan.inputs + plan.outputs)}

    def place(buffer: Buffer, offset: int = 0) -> tuple[int, int]:
        offset *= buffer.dtype.itemsize
        if buffer in slots:
            return slots[buffer], offset
        return len(slots), plan.arena.offsets[buffer] + offset

    kernels = {kernel: n for n, kernel in enumerate(dict.fromkeys(c.kernel for c in plan.calls))}
    rows, places = [], list[int]()
    for step in plan.schedule:
        if isinstance(step, Guard):
            rows.append([GUARD, 0, len(places)])
            places += (*place(step.failed), *place(step.witness))
        else:
            rows.append([kernels[step.kernel], step.tasks, len(places)])
            places += (number for operand in step.operands for number in place(*operand))
    keys = [linking.key_of(repr(kernel), target) for kernel in kernels]
    libraries = linking.kernel_libraries(dict(zip(keys, kernels, strict=True)), target)
    scratch = max((kernel.scratch for kernel in kernels), default=0)
    output_aliases = [[donor, output] for output, donor in plan.overwritable.items()]
    image = ProgramImage(keys, rows, places, plan.arena.bytes, scratch, output_aliases)
    cache.current().put(key, json.dumps(image, separators=(",", ":")).encode())
    return image, libraries
