"""A graph and its weights as one object file, for a program that has no Python."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from singe.compiler import pipeline, program_image
from singe.compiler.cached_results import dense
from singe.compiler.cpu import abi, run_once
from singe.compiler.cpu import target as targets
from singe.compiler.cpu.codegen import standalone
from singe.compiler.cpu.kernels import Kernel
from singe.compiler.cpu.plan import Plan
from singe.compiler.cpu.runtime import buffers, emitting, linking, thread_pool
from singe.compiler.cpu.target import Target
from singe.compiler.ir.stage import Buffer
from singe.core.backend import Array, Backend
from singe.graph.node import Graph

_MOST_GROWTH = 24_000
"""The bytes that padding and transformed filters may add to the weights."""


class Standalone(NamedTuple):
    object_code: bytes
    workspace: int
    """Its bytes, with room to align it."""


def compile_standalone(
    graph: Graph, weights: Sequence[Array], name: str, target: Target, evaluator: Backend
) -> Standalone:
    """`weights` are the values of the graph's last arguments. It must have no host call left.

    The function `name` takes the other arguments, the outputs and a workspace.
    """
    count = len(graph.arguments) - len(weights)
    places = range(count, len(graph.arguments))
    plan = pipeline.plan(graph, target, evaluator, weights=places, lookup=0)
    values = dict(zip(plan.inputs[count:], map(dense, weights), strict=True))
    plan = run_once.within_growth(plan, values, _MOST_GROWTH)
    for part in plan.once:
        values |= _results(part, values, target)

    kernels: dict[str, Kernel] = {}
    whole = plan._replace(inputs=plan.inputs + plan.cached, once=())
    image = program_image.unlinked(whole, target, kernels)
    used = {whole.inputs[slot] for slot in image.used_slots if count <= slot < len(whole.inputs)}
    stored, offsets = _packed(whole.inputs[count:], values, used)
    marker = hashlib.sha256(stored).digest()
    arena = abi.aligned(8 * image.slots)
    scratch = arena + abi.aligned(image.arena)
    layout = standalone.Layout(
        rows=image.rows,
        words=image.words,
        kernels=[f"{name}.kernel{number}" for number in range(len(image.kernels))],
        inputs=[buffer.bytes for buffer in plan.inputs[:count]],
        weights=offsets,
        outputs=[buffer.bytes for buffer in plan.outputs],
        stored=len(stored),
        marker=marker,
        arena=arena,
        scratch=scratch,
        workspace=scratch + abi.aligned(image.scratch) + abi.ALIGNMENT,
    )
    modules = {
        own: linking.kernel_module(kernels[key], target)
        for own, key in zip(layout.kernels, image.kernels, strict=True)
    }
    with thread_pool.compiling:
        main = standalone.generate(name, layout, target)
        code = emitting.merged_object_code(main, modules, name, target)
    # As LLVM's text the weights would take three times their size, and long to parse.
    start = code.index(marker) if stored else 0
    return Standalone(
        b"".join([code[:start], stored, code[start + len(stored) :]]), layout.workspace
    )


def _results(part: Plan, values: Mapping[Buffer, Array], target: Target) -> dict[Buffer, Array]:
    """Run a part here and now. The vectors are the target's, since layouts depend on them."""
    here = targets.host()._replace(lanes=target.lanes, registers=target.registers)
    with thread_pool.compiling:
        table = program_image.Table(*program_image.build(part, here))
    results = [buffers.allocate((x.bytes,), np.dtype(np.uint8)) for x in part.outputs]
    for result in results:
        result.fill(0)  # or whatever was in this memory would be shipped as padding
    table.run_whole([values[buffer] for buffer in part.inputs], results)
    return dict(zip(part.outputs, results, strict=True))


def _packed(
    slots: Sequence[Buffer], values: Mapping[Buffer, Array], used: Collection[Buffer]
) -> tuple[bytearray, list[int]]:
    """The bytes of those that are used, and each one's offset."""
    stored, offsets = bytearray(), []
    for buffer in slots:
        offsets.append(len(stored))
        if buffer in used:
            array = values[buffer]
            stored += array.tobytes().ljust(abi.aligned(array.nbytes), b"\0")
    return stored, offsets
