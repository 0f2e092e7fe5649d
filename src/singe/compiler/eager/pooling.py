"""The windows from which pooling is composed: taking them out, and adding them back up."""

from __future__ import annotations

from llvmlite import ir

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.target import Target
from singe.compiler.eager import layout, maps
from singe.compiler.eager.frame import KernelFunction
from singe.compiler.eager.launch import Kernel, Launch, Plan, address, allocate
from singe.compiler.eager.layout import Layout
from singe.compiler.eager.padding import enlarged, padded, spaced
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape, StridedSlice, Window

_TASK_ELEMENTS = 2**14


def plan_unfold(target: Target, x: Layout, result: Layout, window: Window) -> Plan:
    x, pad = padded(target, x, window.padding)
    rank = len(x.shape)
    # The kernel's axes lie outermost in memory, so that a reduction over them has long runs.
    order = [*range(rank, len(result.shape)), *range(rank)]
    result = layout.dense(result.shape, result.dtype, order)
    windows = Layout(result.shape, _strides_of_windows(x, window), x.dtype)
    copy = maps.launch_for(target, Op.CAST, result, [windows])

    def run(x: Array) -> Array:
        source, (array, place) = pad(x), allocate(result)
        copy(place, address(source))
        return array

    return run


def plan_fold(target: Target, windows: Layout, result: Layout, window: Window) -> Plan:
    """Windows overlap, so each channel of each item belongs to one task."""
    whole, rank = enlarged(result, window.padding), len(result.shape)
    axes = layout.axes_of(windows.shape, _strides_of_windows(whole, window), windows.strides)
    within = layout.merged([*axes[rank:], *axes[2:rank]], 2)
    each = layout.size_of(within)
    planes = layout.split(layout.merged(axes[:2], 2), _TASK_ELEMENTS // each)
    add = Launch(Kernel(_generate, target, (result.dtype,)), [planes, layout.split(within, each)])
    inside = StridedSlice(tuple(before for before, _ in window.padding), (1,) * (rank - 2))

    def run(x: Array) -> Array:
        array, place = allocate(whole)
        array.fill(0)
        add(place, address(x))
        return array[:, :, *inside.slices(result.shape[2:])]

    return run


def _strides_of_windows(x: Layout, window: Window) -> Shape:
    return (*x.strides[:2], *spaced(x, window.stride), *spaced(x, window.dilation))


def _generate(target: Target, dtype: DType) -> ir.Module:
    f, element = KernelFunction(target, operands=2, spans=2), elements.in_memory(dtype)
    planes, within = f.parts
    for _, corners in f.walk(planes):
        for _, offsets in f.walk(within):
            total, term = map(f.moved, f.operands, corners, offsets)
            f.store(total, f.ir.fadd(*(f.load(x, element, 1, 1) for x in (total, term))), 1)
    return f.finish()
