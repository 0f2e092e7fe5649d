"""A readable description of a plan, for `explain`."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

from singe.compiler.cpu.kernels import (
    AttentionKernel,
    FilterKernel,
    Kernel,
    KernelCall,
    LoopKernel,
    MatrixKernel,
    PackKernel,
    ScanKernel,
    WinogradGradientKernel,
    WinogradKernel,
)
from singe.compiler.cpu.plan import ControlCall, Fork, HostStep, Plan, Step
from singe.compiler.cpu.target import Target
from singe.compiler.ir.stage import Opcode
from singe.core.ops import Op
from singe.graph.node import Loop


def explain(plan: Plan, target: Target) -> str:
    calls = plan.calls
    lines = [
        f"{len(calls)} kernel calls ({len({call.kernel for call in calls})} distinct) "
        f"for {target.cpu}, {target.lanes} lanes",
        f"memory: inputs {amount(sum(buffer.bytes for buffer in plan.inputs))}, "
        f"results {amount(sum(buffer.bytes for buffer in plan.outputs))} "
        f"({len(plan.overwritable)} of {len(plan.outputs)} in place if donated), "
        f"arena {amount(plan.arena.bytes)}",
    ]
    if plan.once:
        once = [call for part in plan.once for call in part.schedule]
        kept = amount(sum(buffer.bytes for buffer in plan.cached))
        lines += [f"when the weights have changed, into {kept} that are kept:", *_steps(once, "")]
        lines.append("at every call:")
    return "\n".join([*lines, *_steps(plan.schedule, "", plan.forks)])


def _steps(schedule: Sequence[Step], indent: str, forks: Sequence[Fork] = ()) -> Iterator[str]:
    strands = {
        time: f" in strand {number}"
        for fork in forks
        for number, bounds in enumerate(itertools.pairwise(fork))
        for time in range(*bounds)
    }
    for number, step in enumerate(schedule):
        head = f"{indent}{number:4}"
        if isinstance(step, KernelCall):
            yield f"{head} {describe(step.kernel)}; {step.tasks} tasks{strands.get(number, '')}"
        elif isinstance(step, HostStep):
            yield f"{head} host call: {step.call}"
        elif not isinstance(step, ControlCall):
            yield f"{head} check"
        elif isinstance(loop := step.control.attrs, Loop):
            yield from _steps(step.bodies[0].prologue, indent)
            most = "at most " if loop.stops or loop.is_counted else ""
            yield f"{head} loop" + ("" if loop.length is None else f" of {most}{loop.length} steps")
            yield from _steps(step.bodies[0].schedule, f"{indent}    ")
        else:
            for word, body in zip(("if", "else"), step.bodies, strict=True):
                yield f"{head} {word}"
                yield from _steps(body.schedule, f"{indent}    ")


def describe(kernel: Kernel) -> str:
    if isinstance(kernel, ScanKernel):
        scan = kernel.scan
        return f"{scan.op} {scan.outer}x[{scan.steps}]x{scan.inner}"
    if isinstance(kernel, MatrixKernel):
        columns = f" for {kernel.sizes[1]} columns" if kernel.op.solves else ""
        return f"{kernel.op} {kernel.sizes[0]}x[{kernel.order}x{kernel.order}]{columns}"
    if isinstance(kernel, AttentionKernel):
        rounded = " in bfloat16" if kernel.tiling.bfloat16 else ""
        return f"{kernel.attention}{rounded}: {', '.join(kernel.attention.terms)}"
    if isinstance(kernel, PackKernel):
        return f"pack {kernel.depth}x{kernel.sizes[0]}"
    if isinstance(kernel, FilterKernel):
        return f"transform 3x3x{kernel.channels}x{kernel.sizes[0]}"
    if isinstance(kernel, LoopKernel):
        sizes = (
            f"[{n}]" if flag else str(n)
            for n, flag in zip(kernel.sizes, kernel.reduced, strict=True)
        )
        head = f"{'reduce' if any(kernel.reduced) else 'map'} {'x'.join(sizes)}"
    else:
        depth = math.prod(dim.size for dim in kernel.summed)
        head = (
            f"product {'x'.join(map(str, kernel.sizes))}x[{depth}] "
            f"in tiles of {kernel.tiling.rows}x{kernel.tiling.columns}"
            + (" of bfloat16" if kernel.tiling.bfloat16 else "")
            + (
                " by Winograd"
                if isinstance(kernel, WinogradKernel | WinogradGradientKernel)
                else ""
            )
        )
    hidden = (Op.FULL, Opcode.INDEX, Opcode.PRODUCT)
    counts = collections.Counter(
        instruction.op for instruction in kernel.instructions if instruction.op not in hidden
    )
    return f"{head}: {', '.join(f'{count} {op}' for op, count in counts.items())}"


def amount(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
