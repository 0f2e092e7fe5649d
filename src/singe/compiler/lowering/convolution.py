"""Sliding windows as strided views, and convolution and its gradients as sums of products of them.

Nothing is unfolded here. Results and padded copies put the channels last, so that vectors run
along them.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from singe.compiler.ir.lowered_ops import MARGIN, Low
from singe.compiler.ir.strided import Dim, Strided, row_major, with_axis_last
from singe.compiler.lowering.building_blocks import (
    assemble,
    cast,
    place,
    reduce,
    slice_map,
    stored,
    sum_of_products,
)
from singe.compiler.lowering.simplify import FlatBuilder
from singe.compiler.lowering.winograd import repays_winograd
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import ELEMENTWISE, Op, Rounding, Shape, StridedSlice, Window
from singe.graph.node import Node
from singe.graph.sizes import greatest, is_at_most, is_static

_WIDEST_MARGIN = 32
_FEW_FILTERS = 4
_FEW_CHANNELS = 32
_DEEPEST_WINDOWS = 4  # elementwise ops


class Geometry(NamedTuple):
    """The shapes of a convolution's input, weight and output."""

    input: Shape
    weight: Shape
    output: Shape
    window: Window


def forward(graph: FlatBuilder, x: Node, weight: Node, geometry: Geometry) -> Node:
    x, geometry = _with_a_channel_for_each_filter(graph, x, geometry)
    x, (image, channel, *pixels) = _padded(graph, x, geometry.input, geometry.window.padding)
    filter_, depth, *taps = row_major(geometry.weight)
    stride, _, dilation, groups, _ = geometry.window
    filters, channels, *kernel = geometry.weight
    dims = [
        Dim(geometry.output[0], image, 0),
        *(
            Dim(n, s * pixel, 0)
            for n, s, pixel in zip(geometry.output[2:], stride, pixels, strict=True)
        ),
        Dim(groups, channels * channel, filters // groups * filter_),
        Dim(filters // groups, 0, filter_),
    ]
    summed = [
        *(
            Dim(n, d * pixel, tap)
            for n, d, pixel, tap in zip(kernel, dilation, pixels, taps, strict=True)
        ),
        Dim(channels, channel, depth),
    ]
    result = sum_of_products(graph, (x, weight), dims, summed, rounding=_rounding(geometry))
    return graph.mapped(result, channels_last(geometry.output))


def weight_gradient(
    graph: FlatBuilder, grad: Node, x: Node, geometry: Geometry, *, is_paired: bool = False
) -> Node:
    """`is_paired` says that the input's gradient is wanted too."""
    x, geometry = _with_a_channel_for_each_filter(graph, x, geometry)
    x, (image, channel, *pixels) = _padded(graph, x, geometry.input, geometry.window.padding)
    sample, filter_, *spots = row_major(geometry.output)
    start = 0
    if is_paired and geometry.weight[1] == 1 and geometry.window.groups > 1:
        # A depthwise convolution waits for memory, and so both gradients read one copy.
        grad, (sample, filter_, *spots), margins = _with_margins(graph, grad, geometry)
        start = sum(spot * before for spot, (before, _) in zip(spots, margins, strict=True))
    stride, _, dilation, groups, _ = geometry.window
    filters, channels, *kernel = geometry.weight
    dims = [
        *(Dim(n, d * pixel, 0) for n, d, pixel in zip(kernel, dilation, pixels, strict=True)),
        Dim(channels, channel, 0),
        Dim(groups, channels * channel, filters // groups * filter_),
        Dim(filters // groups, 0, filter_),
    ]
    positions = zip(geometry.output[2:], stride, pixels, spots, strict=True)
    summed = [
        Dim(geometry.output[0], image, sample),
        *(Dim(n, s * pixel, spot) for n, s, pixel, spot in positions),
    ]
    rounding = _rounding(geometry)
    result = sum_of_products(graph, (x, grad), dims, summed, (0, start), rounding=rounding)
    *taps, depth, _ = row_major([*kernel, channels, filters])
    return graph.view(result, geometry.weight, [1, depth, *taps])


def _rounding(geometry: Geometry) -> Rounding | None:
    """With few channels, Winograd's method in float32 is faster than plain sums in bfloat16."""
    stride, _, dilation, groups, rounding = geometry.window
    filters, channels, *kernel = geometry.weight
    if rounding is Rounding.IF_FASTER and kernel == [3, 3] and {*stride, *dilation, groups} == {1}:
        images, _, height, width = geometry.output
        repays = repays_winograd(images, height, width, channels, filters)
        if repays and min(channels, filters) <= _FEW_CHANNELS:
            return None
    return rounding


def _as_depthwise(geometry: Geometry) -> Geometry | None:
    """If each channel has a few filters of its own: the same, with each channel repeated.

    Vectors can then run across the channels, and not only across those few filters.
    """
    (batch, groups, *sizes), (filters, channels, *_) = geometry.input, geometry.weight
    if channels != 1 or not is_static(groups, filters):
        return None
    if not 1 < filters // groups < min(groups, _FEW_FILTERS + 1):
        return None
    window = geometry.window._replace(groups=filters)
    return geometry._replace(input=(batch, filters, *sizes), window=window)


def _with_a_channel_for_each_filter(
    graph: FlatBuilder, x: Node, geometry: Geometry
) -> tuple[Node, Geometry]:
    if (depthwise := _as_depthwise(geometry)) is None:
        return x, geometry
    (batch, groups, *sizes), shape = geometry.input, depthwise.input
    plane = math.prod(sizes)
    x = graph.view(x, (batch * groups, shape[1] // groups, plane), (plane, 0, 1))
    is_padded = any(map(any, geometry.window.padding))
    return x if is_padded else stored(graph, x, channels_last(shape)), depthwise


class _Phase(NamedTuple):
    """The input positions `start + stride * j` of one axis, which all meet the same taps.

    Position j meets tap `first_tap + t * tap_step` at output `j + shift - t * back`.
    """

    start: int
    length: int
    taps: int
    first_tap: int
    tap_step: int
    shift: int
    back: int


def input_gradient(graph: FlatBuilder, grad: Node, weight: Node, geometry: Geometry) -> Node:
    if (depthwise := _as_depthwise(geometry)) is not None:
        wide = [cast(graph, x, dtypes.widened(x.dtype)) for x in (grad, weight)]
        (batch, groups, *sizes), filters = geometry.input, geometry.weight[0]
        shape = batch * groups, filters // groups, math.prod(sizes)
        total = reduce(
            graph, Op.ADD, input_gradient(graph, wide[0], wide[1], depthwise), shape, [1]
        )
        return cast(graph, total, grad.dtype)
    groups, rounding = geometry.window.groups, _rounding(geometry)
    filters, channels, *kernel = geometry.weight
    axes = _phases_by_axis(geometry.input, kernel, geometry.window)
    dtype = grad.dtype
    grad, (sample, plane, *spots), margins = _with_margins(graph, grad, geometry)
    has_margins = any(map(any, margins))
    filter_, depth, *taps = row_major(geometry.weight)

    def convolve(phases: Sequence[_Phase], shape: Shape) -> Node:
        dims = [
            Dim(shape[0], sample, 0),
            *(Dim(phase.length, spot, 0) for phase, spot in zip(phases, spots, strict=True)),
            Dim(groups, filters // groups * plane, filters // groups * filter_),
            Dim(channels, 0, depth),
        ]
        summed, offsets = _taps_backwards(phases, margins, spots, taps)
        summed.append(Dim(filters // groups, plane, filter_))
        result = sum_of_products(
            graph, (grad, weight), dims, summed, offsets, has_margins, rounding=rounding
        )
        return graph.mapped(cast(graph, result, dtype), channels_last(shape))

    return _by_phase(graph, convolve, axes, geometry.input, geometry.window, dtype)


def _with_margins(
    graph: FlatBuilder, grad: Node, geometry: Geometry
) -> tuple[Node, Shape, list[tuple[int, int]]]:
    """The output's gradient as the input's gradient reads it, its strides, and its margins."""
    axes = _phases_by_axis(geometry.input, geometry.weight[2:], geometry.window)
    margins = list(map(_margins, axes, geometry.output[2:]))
    grad = cast(graph, grad, dtypes.widened(grad.dtype))
    if any(map(any, margins)):  # so that no zero of the data is taken for MARGIN
        zeros = graph.full(0.0, grad.size, grad.dtype)
        grad = graph.node(Op.ADD, (grad, zeros), grad.size, grad.dtype)
    return *_padded(graph, grad, geometry.output, margins, MARGIN), margins


def unfold(graph: FlatBuilder, x: Node, own: Shape, shape: Shape, window: Window) -> Node:
    x, (image, channel, *pixels) = _padded(graph, x, own, window.padding)
    steps = map(operator.mul, window.stride + window.dilation, pixels * 2)
    return graph.view(x, shape, [image, channel, *steps])


def fold(graph: FlatBuilder, windows: Node, own: Shape, shape: Shape, window: Window) -> Node:
    rank = len(shape) - 2
    axes = _phases_by_axis(shape, own[-rank:], window)
    margins = list(map(_margins, axes, own[2:-rank]))

    def add_up(phases: Sequence[_Phase], part: Shape) -> Node:
        sizes = (*part, *(phase.taps for phase in phases))

        def select(x: Node, strides: Shape, offset: int) -> Node:
            image, channel, *steps = strides
            summed, offsets = _taps_backwards(phases, margins, steps[:rank], steps[rank:])
            along = [image, channel, *steps[:rank], *(dim.left + dim.right for dim in summed)]
            return graph.view(x, sizes, along, offset + sum(offsets))

        terms = _from_small_operands(graph, windows, own, margins, select)
        if terms is None:
            terms = select(*_padded(graph, windows, own, margins + [(0, 0)] * rank), 0)
        return reduce(graph, Op.ADD, terms, sizes, range(len(part), len(sizes)))

    return _by_phase(graph, add_up, axes, shape, window, windows.dtype)


def _from_small_operands(
    graph: FlatBuilder,
    windows: Node,
    own: Shape,
    margins: list[tuple[int, int]],
    select: Callable[[Node, Shape, int], Node],
) -> Node | None:
    """Elements of windows that have zeros around their positions, without storing all the windows.

    A pool's gradient computes them from values for each position, which are padded instead, and
    from others for each tap. `select` takes the elements from a node with these strides and offset.
    """
    if not any(map(any, margins)):
        return None
    rank = len(margins)
    shape = own[:-rank]

    def per_position(x: Node, part: Shape) -> Node:
        padded, strides = _padded(graph, x, part, margins)
        leading = (0 if n == 1 else step for n, step in zip(part[:2], strides, strict=False))
        return select(padded, (*leading, *strides[2:], *(0,) * rank), 0)

    plane = (1, 1, *shape[2:])
    inside = per_position(graph.full(True, math.prod(plane), dtypes.bool_), plane)

    def rebuilt(x: Node, depth: int) -> Node | None:
        if x.op is Op.FULL or (x.op in ELEMENTWISE and depth):
            operands = list(filter(None, (rebuilt(y, depth - 1) for y in x.inputs)))
            if len(operands) == len(x.inputs):
                return graph.node(x.op, operands, inside.size, x.dtype, x.attrs)
        if x.op is not Low.VIEW or not x.attrs.cuts() <= {*row_major(own), x.size}:
            return None
        strides, (source,), offset = x.attrs.strides_over(own), x.inputs, x.attrs.offset
        if not any(strides[2:-rank]):
            return select(source, strides, offset)
        if not any(strides[-rank:]):
            return per_position(graph.view(source, shape, strides[:-rank], offset), shape)
        return None

    if (values := rebuilt(windows, _DEEPEST_WINDOWS)) is None:
        return None
    zeros = graph.full(0, values.size, values.dtype)
    return graph.node(Op.WHERE, (inside, values, zeros), values.size, values.dtype)


def _by_phase(
    graph: FlatBuilder,
    compute: Callable[[Sequence[_Phase], Shape], Node],
    axes: list[list[_Phase]],
    whole: Shape,
    window: Window,
    dtype: DType,
) -> Node:
    """One dense piece for each phase of the stride, so that no zeros are summed in between."""
    pieces = []
    for phases in itertools.product(*axes):
        shape = (*whole[:2], *(phase.length for phase in phases))
        is_met = all(phase.taps for phase in phases)
        piece = compute(phases, shape) if is_met else graph.full(0, math.prod(shape), dtype)
        selection = StridedSlice((0, 0, *(phase.start for phase in phases)), (1, 1, *window.stride))
        pieces.append((piece, slice_map(selection, shape, whole)))
    return assemble(graph, pieces, whole, channels_last(whole))


def _taps_backwards(
    phases: Sequence[_Phase], margins: list[tuple[int, int]], spots: list[int], taps: list[int]
) -> tuple[list[Dim], tuple[int, int]]:
    """The loops over the phases' taps, last tap first, and the start offsets in both operands."""
    dims, output_offset, tap_offset = [], 0, 0
    for phase, spot, tap, (margin, _) in zip(phases, spots, taps, margins, strict=True):
        last = phase.taps - 1
        dims.append(Dim(phase.taps, phase.back * spot, -phase.tap_step * tap))
        output_offset += (margin + phase.shift - last * phase.back) * spot
        tap_offset += (phase.first_tap + last * phase.tap_step) * tap
    return dims, (output_offset, tap_offset)


def _phases_by_axis(shape: Shape, kernel: Sequence[int], window: Window) -> list[list[_Phase]]:
    return list(map(_phases, shape[2:], kernel, window.stride, window.padding, window.dilation))


def _phases(
    size: int, kernel: int, stride: int, padding: tuple[int, int], gap: int
) -> list[_Phase]:
    common = math.gcd(stride, gap)
    phases = []
    for start in range(min(stride, size) if isinstance(size, int) else stride):
        reach = start + padding[0]
        taps = [tap for tap in range(kernel) if (reach - tap * gap) % stride == 0]
        first = taps[0] if taps else 0
        count, shift = (size - start + stride - 1) // stride, (reach - first * gap) // stride
        phases.append(
            _Phase(start, count, len(taps), first, stride // common, shift, gap // common)
        )
    return phases


def _margins(phases: list[_Phase], size: int) -> tuple[int, int]:
    """How far the phases read beyond each end of an output axis."""
    live = [phase for phase in phases if phase.taps]
    before = [(phase.taps - 1) * phase.back - phase.shift for phase in live]
    after = [phase.length + phase.shift - size for phase in live]
    return max([0, *before]), functools.reduce(greatest, map(_upper_bound, after), 0)


def _upper_bound(size: int) -> int:
    """With a free axis, a margin depends on how the stride divides it. The widest serves all."""
    if isinstance(size, int):
        return size
    return next((n for n in range(_WIDEST_MARGIN) if is_at_most(size, n)), greatest(size, 0))


def _padded(
    graph: FlatBuilder, x: Node, shape: Shape, padding: Sequence[tuple[int, int]], fill: float = 0
) -> tuple[Node, tuple[int, ...]]:
    """`x` with `fill` around its spatial axes, and its row-major strides."""
    whole = (*shape[:2], *(size + sum(pads) for size, pads in zip(shape[2:], padding, strict=True)))
    selection = StridedSlice((0, 0, *(before for before, _ in padding)), (1,) * len(shape))
    return place(graph, x, selection, shape, whole, channels_last(whole), fill), row_major(whole)


def channels_last(shape: Shape) -> Strided:
    return with_axis_last(shape, 1)
