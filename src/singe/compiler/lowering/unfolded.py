"""Convolutions with few positions and many filters, as matrix products of unfolded windows.

There the windows are smaller than the weight, so it pays to copy them into the weight's order:
the weight is then read, and its gradient written, as a plain matrix.
"""

from __future__ import annotations

import math

from singe.compiler.ir.strided import Dim, row_major
from singe.compiler.lowering import convolution
from singe.compiler.lowering.building_blocks import cast, stored, sum_of_products
from singe.compiler.lowering.convolution import Geometry, channels_last
from singe.compiler.lowering.simplify import FlatBuilder
from singe.compiler.lowering.winograd import repays_winograd
from singe.core import dtypes
from singe.core.ops import Shape
from singe.graph.node import Node
from singe.graph.sizes import is_at_most


def suits(geometry: Geometry) -> bool:
    filters, _, *kernel = geometry.weight
    positions = math.prod(geometry.output) // filters
    return geometry.window.groups == 1 and math.prod(kernel) > 1 and is_at_most(positions, filters)


def forward(graph: FlatBuilder, x: Node, weight: Node, geometry: Geometry) -> Node:
    if _has_patches(geometry):
        return convolution.forward(graph, x, weight, geometry)
    positions, filters, depth = _sizes(geometry)
    dims = [Dim(positions, depth, 0), Dim(filters, 0, depth)]
    result = _product(
        graph, (_windows(graph, x, geometry), weight), dims, Dim(depth, 1, 1), geometry
    )
    return graph.mapped(result, channels_last(geometry.output))


def weight_gradient(graph: FlatBuilder, grad: Node, x: Node, geometry: Geometry) -> Node:
    positions, filters, depth = _sizes(geometry)
    operands = _by_position(graph, grad, geometry.output), _windows(graph, x, geometry)
    dims = [Dim(filters, 1, 0), Dim(depth, 0, 1)]
    return _product(graph, operands, dims, Dim(positions, filters, depth), geometry)


def input_gradient(graph: FlatBuilder, grad: Node, weight: Node, geometry: Geometry) -> Node:
    if _has_patches(geometry):
        return convolution.input_gradient(graph, grad, weight, geometry)
    positions, filters, depth = _sizes(geometry)
    # A half type is rounded only after the taps have been added up.
    wide = cast(graph, grad, dtypes.widened(grad.dtype))
    operands = _by_position(graph, wide, geometry.output), weight
    dims = [Dim(positions, filters, 0), Dim(depth, 0, 1)]
    rows = _product(graph, operands, dims, Dim(filters, 1, depth), geometry)
    batch, _, *spots = geometry.output
    image, *steps = row_major([batch, *spots, *geometry.weight[1:]])
    shape = _windows_shape(geometry)
    strides = [image, steps[len(spots)], *steps[: len(spots)], *steps[len(spots) + 1 :]]
    windows = graph.view(rows, shape, strides)
    total = convolution.fold(graph, windows, shape, geometry.input, geometry.window)
    return cast(graph, total, grad.dtype)


def _has_patches(geometry: Geometry) -> bool:
    """Winograd's kernel is faster still, but for the weight's gradient, whose sums are short."""
    (filters, channels, *kernel), window = geometry.weight, geometry.window
    if kernel != [3, 3] or {*window.stride, *window.dilation} != {1} or window.rounding:
        return False
    images, _, height, width = geometry.output
    return repays_winograd(images, height, width, channels, filters)


def _product(
    graph: FlatBuilder,
    operands: tuple[Node, Node],
    dims: list[Dim],
    summed: Dim,
    geometry: Geometry,
) -> Node:
    return sum_of_products(graph, operands, dims, [summed], rounding=geometry.window.rounding)


def _sizes(geometry: Geometry) -> tuple[int, int, int]:
    filters = geometry.weight[0]
    return math.prod(geometry.output) // filters, filters, math.prod(geometry.weight[1:])


def _windows_shape(geometry: Geometry) -> Shape:
    return (*geometry.input[:2], *geometry.output[2:], *geometry.weight[2:])


def _windows(graph: FlatBuilder, x: Node, geometry: Geometry) -> Node:
    """[batch, *positions, channels, *kernel]."""
    shape, rank = _windows_shape(geometry), len(geometry.output)
    windows = convolution.unfold(graph, x, geometry.input, shape, geometry.window)
    return stored(graph, _moved(graph, windows, shape, rank - 1))


def _by_position(graph: FlatBuilder, grad: Node, shape: Shape) -> Node:
    return _moved(graph, grad, shape, len(shape) - 1)


def _moved(graph: FlatBuilder, x: Node, shape: Shape, place: int) -> Node:
    """A view with the channel axis moved to position `place`."""
    axes = [axis for axis in range(len(shape)) if axis != 1]
    axes.insert(place, 1)
    return graph.view(x, tuple(shape[a] for a in axes), [row_major(shape)[a] for a in axes])
