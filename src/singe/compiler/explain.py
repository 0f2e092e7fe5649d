"""A readable description of a plan, for `explain`."""

import collections
import math

from singe.compiler.cpu.kernels import Kernel, KernelCall, LoopKernel, PackKernel, ScanKernel
from singe.compiler.cpu.target import Target
from singe.compiler.ir.stage import Opcode
from singe.compiler.pipeline import Plan
from singe.core.ops import Op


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
    for number, step in enumerate(plan.schedule):
        if isinstance(step, KernelCall):
            lines.append(f"{number:4} {describe(step.kernel)}; {step.tasks} tasks")
        else:
            lines.append(f"{number:4} check")
    return "\n".join(lines)


def describe(kernel: Kernel) -> str:
    if isinstance(kernel, ScanKernel):
        scan = kernel.scan
        return f"{scan.op} {scan.outer}x[{scan.steps}]x{scan.inner}"
    if isinstance(kernel, PackKernel):
        return f"pack {kernel.depth}x{kernel.sizes[0]}"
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
        )
    hidden = (Op.FULL, Opcode.INDEX, Opcode.PRODUCT)
    counts = collections.Counter(
        instruction.op for instruction in kernel.instructions if instruction.op not in hidden
    )
    return f"{head}: {', '.join(f'{count} {op}' for op, count in counts.items())}"


def amount(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
