"""Measured times of a plan's kernels, as readable tables."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from singe.compiler.cpu.kernels import AttentionKernel, Kernel, KernelCall, ProductKernel
from singe.compiler.explain import amount, describe
from singe.compiler.ir.stage import Buffer, Opcode
from singe.graph.node import NOWHERE, Origin

_KERNELS_SHOWN = 60
_ORIGINS_SHOWN = 3
_ACTIVITIES = ("", "backward", "update")


class Timing(NamedTuple):
    call: KernelCall
    seconds: float
    times: int
    """How often the call ran in those seconds."""


def report(timed: Sequence[Timing], threads: int, host_calls: Sequence[float] = ()) -> str:
    total, work = sum(x.seconds for x in timed), sum(flops(x.call) * x.times for x in timed)
    head = (
        f"{total * 1e3:.3f} ms in {sum(x.times for x in timed)} kernel calls on {threads} threads"
    )
    on_host = f"{sum(host_calls) * 1e3:.3f} ms more in {len(host_calls)} host calls"
    notes = [on_host] if host_calls else []
    if not timed:
        return "\n".join([head, *notes])
    head += f"; {work / total / 1e9:.0f} GFLOP/s in matmul and convolution, over all that time"
    return "\n".join([head, *notes, "", *_by_kernel(timed, total), "", *_by_layer(timed, total)])


def flops(call: KernelCall) -> int:
    """The operations of a matmul or convolution, at two for each multiply-add.

    Attention counts as if it skipped no hidden keys, and computed no scores twice.
    """
    kernel = call.kernel
    if isinstance(kernel, AttentionKernel):
        batch, queries, keys, width, out, *_ = kernel.attention
        return (4 if kernel.attention.parts else 2) * math.prod(
            (*batch, queries, keys, width + out)
        )
    if not isinstance(kernel, ProductKernel):
        return 0
    return 2 * math.prod(kernel.sizes) * math.prod(dim.size for dim in kernel.summed)


def traffic(call: KernelCall) -> int:
    """The bytes that it reads and writes, each counted once."""
    kernel = call.kernel
    if isinstance(kernel, AttentionKernel):
        shapes = [(*kernel.attention.batch, *shape) for shape in kernel.attention.operands]
        return sum(map(math.prod, shapes + kernel.attention.results)) * kernel.dtype.itemsize

    def touched(buffer: Buffer, places: int) -> int:
        return min(buffer.size, places * math.prod(kernel.sizes)) * buffer.dtype.itemsize

    total = sum(
        touched(buffer, len(places))
        for step in (Opcode.LOAD, Opcode.STORE)
        for buffer, places in call.buffers(step).items()
    )
    if isinstance(kernel, ProductKernel):
        for side, strides in enumerate((kernel.left, kernel.right)):
            moving = [size for size, stride in zip(kernel.sizes, strides, strict=True) if stride]
            buffer, depth = call.operands[side].buffer, math.prod(d.size for d in kernel.summed)
            total += min(buffer.size, math.prod(moving) * depth) * buffer.dtype.itemsize
    return total


def _by_kernel(timed: Sequence[Timing], total: float) -> Iterable[str]:
    rows: dict[Kernel, list[Timing]] = collections.defaultdict(list)
    for timing in timed:
        rows[timing.call.kernel].append(timing)
    spent = {kernel: sum(run.seconds for run in runs) for kernel, runs in rows.items()}
    ranked = sorted(rows, key=lambda kernel: -spent[kernel])
    yield "      ms share calls GFLOP/s bytes a call  GB/s  layers | kernel"
    for kernel in ranked[:_KERNELS_SHOWN]:
        call, count = rows[kernel][0].call, sum(run.times for run in rows[kernel])
        giga_rate = count / spent[kernel] / 1e9
        speed = f"{flops(call) * giga_rate:.0f}" if flops(call) else ""
        layers = _names(origin for run in rows[kernel] for origin in run.call.origins)
        yield (
            f"{spent[kernel] * 1e3:8.3f} {spent[kernel] / total:5.0%} {count:5} {speed:>7} "
            f"{amount(traffic(call)):>12} {traffic(call) * giga_rate:5.0f}  "
            f"{layers} | {describe(kernel)}"
        )
    if rest := ranked[_KERNELS_SHOWN:]:
        seconds = sum(spent[kernel] for kernel in rest)
        yield f"{seconds * 1e3:8.3f} {seconds / total:5.0%}  in {len(rest)} more kernels"


def _by_layer(timed: Sequence[Timing], total: float) -> Iterable[str]:
    """A fused kernel's time goes to the layer of its product, or else to all its layers equally."""
    layers: dict[str, dict[str, float]] = collections.defaultdict(
        lambda: dict.fromkeys(_ACTIVITIES, 0.0)
    )
    for call, seconds, _ in timed:
        origins = call.origins[: 1 if flops(call) else None] or (NOWHERE,)
        for layer, activity, _ in origins:
            layers[layer][activity] += seconds / len(origins)
    yield " forward backward   update share  layer (ms)"
    for layer, times in layers.items():
        cells = " ".join(f"{seconds * 1e3:8.3f}" for seconds in times.values())
        yield f"{cells} {sum(times.values()) / total:5.0%}  {layer or '(in no layer)'}"


def _names(origins: Iterable[Origin]) -> str:
    names = list(dict.fromkeys(" ".join(filter(None, origin)) for origin in origins if any(origin)))
    more = f" and {len(names) - _ORIGINS_SHOWN} more" if len(names) > _ORIGINS_SHOWN else ""
    return (", ".join(names[:_ORIGINS_SHOWN]) or "(in no layer)") + more
