"""The batching rules of matrix products, convolutions and windows.

Where only the data is batched, the items join its rows or images. A convolution with a weight for
each item becomes a batched matrix product of its windows.
"""

from __future__ import annotations

from collections.abc import Callable

from singe.core import dtypes
from singe.core.ops import Op, Window, rounding_in
from singe.graph.building import (
    broadcast,
    cast,
    is_zeros,
    merge_first_axes,
    permute,
    reshape,
    swap_first_axes,
)
from singe.graph.node import Node
from singe.graph.sizes import Sizes, product


def _matmul(node: Node, shape: Sizes, a: Node, b: Node, of_a: bool, of_b: bool) -> Node:
    if not of_b and len(b.shape) == 2:
        return reshape(_product(node, reshape(a, (product(a.shape[:-1]), a.shape[-1])), b), shape)
    if not of_a and len(shape) == 3 and shape[-1] == 1:  # one matrix times a vector for each item
        return reshape(_product(node, reshape(b, b.shape[:2]), permute(a, (1, 0))), shape)
    a, b = (
        reshape(x, (x.shape[0], *[1] * (len(shape) - len(x.shape)), *x.shape[1:])) if flag else x
        for x, flag in ((a, of_a), (b, of_b))
    )
    return Node(Op.MATMUL, (a, b), shape, node.dtype, node.attrs, node.origin)


def _product(node: Node, a: Node, b: Node) -> Node:
    """The leading axes of each operand are all there, or of size 1."""
    batch = (n if m == 1 else m for m, n in zip(a.shape[:-2], b.shape[:-2], strict=True))
    shape = (*batch, a.shape[-2], b.shape[-1])
    return Node(Op.MATMUL, (a, b), shape, a.dtype, rounding_in(node.attrs), node.origin)


def _as_more_images(node: Node, shape: Sizes, x: Node, *shared: Node) -> Node:
    images = (shape[0] * shape[1], *shape[2:])
    y = Node(node.op, (merge_first_axes(x), *shared), images, node.dtype, node.attrs, node.origin)
    return reshape(y, shape)


def _windowed(node: Node, shape: Sizes, x: Node, _: bool) -> Node:
    return _as_more_images(node, shape, x)


def _convolution(
    node: Node, shape: Sizes, x: Node, weight: Node, of_x: bool, of_weight: bool
) -> Node:
    if not of_weight:
        return _as_more_images(node, shape, x, weight)
    windows = _windows(node, _items(x, of_x), shape[3:], weight.shape[3:])
    rows = _product(node, windows, _transposed(_filters(weight, node.attrs)))
    return _images(rows, shape)


def _input_gradient(
    node: Node, shape: Sizes, grad: Node, weight: Node, of_grad: bool, of_weight: bool
) -> Node:
    if not of_weight:
        return _as_more_images(node, shape, grad, weight)
    # A half type is rounded only after the taps have been added up.
    grad, weight = (cast(x, dtypes.widened(node.dtype)) for x in (_items(grad, of_grad), weight))
    window, places, kernel = node.attrs, grad.shape[3:], weight.shape[3:]
    rows = _product(node, _rows(grad, window), _filters(weight, window))
    items, images, channels, *_ = shape
    split = (items, window.groups, images, product(places), weight.shape[2], product(kernel))
    windows = permute(reshape(rows, split), (0, 2, 1, 4, 3, 5))
    windows = reshape(windows, (items * images, channels, *places, *kernel))
    folded = (items * images, *shape[2:])
    total = Node(Op.FOLD, (windows,), folded, rows.dtype, _sliding(window), node.origin)
    return cast(reshape(total, shape), node.dtype)


def _weight_gradient(
    node: Node, shape: Sizes, grad: Node, x: Node, of_grad: bool, of_x: bool
) -> Node:
    grad = _items(grad, of_grad)
    windows = _windows(node, _items(x, of_x), grad.shape[3:], shape[3:])
    # With the taps outermost and the filters last, both operands are read channels last.
    items, groups, terms, _ = windows.shape
    channels, taps = shape[2], product(shape[3:])
    by_tap = permute(reshape(windows, (items, groups, terms, channels, taps)), (0, 1, 4, 3, 2))
    by_tap = reshape(by_tap, (items, groups, taps * channels, terms))
    y = _product(node, by_tap, _rows(grad, node.attrs))
    y = reshape(y, (*y.shape[:2], taps, channels, y.shape[3]))
    return reshape(permute(y, (0, 1, 4, 3, 2)), shape)


def _sliding(window: Window) -> Window:
    return Window(window.stride, window.padding, window.dilation)


def _items(x: Node, is_batched: bool) -> Node:
    return x if is_batched else reshape(x, (1, *x.shape))


def _transposed(x: Node) -> Node:
    return permute(x, (0, 1, 3, 2))


def _windows(node: Node, x: Node, places: Sizes, kernel: Sizes) -> Node:
    """[items, images, channels, ...] -> [items, groups, images * places, channels * taps]."""
    (items, images, channels, *_), groups = x.shape, node.attrs.groups
    shape, window = (items * images, channels, *places, *kernel), _sliding(node.attrs)
    windows = Node(Op.UNFOLD, (merge_first_axes(x),), shape, x.dtype, window, node.origin)
    count, taps, own = product(places), product(kernel), channels // groups
    windows = permute(
        reshape(windows, (items, images, groups, own, count, taps)), (0, 2, 1, 4, 3, 5)
    )
    return reshape(windows, (items, groups, images * count, own * taps))


def _filters(weight: Node, window: Window) -> Node:
    """[items, filters, channels, ...] -> [items, groups, filters, channels * taps]."""
    items, filters, *rest = weight.shape
    return reshape(weight, (items, window.groups, filters // window.groups, product(rest)))


def _rows(y: Node, window: Window) -> Node:
    """[items, images, filters, ...] -> [items, groups, images * places, filters]."""
    items, images, filters, *places = y.shape
    own, count = filters // window.groups, product(places)
    y = permute(reshape(y, (items, images, window.groups, own, count)), (0, 2, 1, 4, 3))
    return reshape(y, (items, window.groups, images * count, own))


def _images(rows: Node, shape: Sizes) -> Node:
    """Undoes `_rows`."""
    items, groups, _, own = rows.shape
    split = reshape(rows, (items, groups, shape[1], product(shape[3:]), own))
    return reshape(permute(split, (0, 2, 1, 4, 3)), shape)


RULES: dict[str, Callable[..., Node]] = {
    Op.MATMUL: _matmul,
    Op.UNFOLD: _windowed,
    Op.FOLD: _windowed,
    Op.CONV: _convolution,
    Op.CONV_INPUT_GRAD: _input_gradient,
    Op.CONV_WEIGHT_GRAD: _weight_gradient,
}
"""Each takes the node, the batched shape, the operands, and whether each of those is batched."""


def _summed_matmul(node: Node, a: Node, b: Node) -> Node | None:
    """The items join the summed axis."""
    if len(a.shape) != len(b.shape):
        return None
    batch = range(1, len(a.shape) - 2)
    rows, columns = len(a.shape) - 2, len(a.shape) - 1
    a, b = permute(a, (*batch, rows, 0, columns)), permute(b, (*batch, 0, rows, columns))
    terms = a.shape[-2] * a.shape[-1]
    a, b = reshape(a, (*a.shape[:-2], terms)), reshape(b, (*b.shape[:-3], terms, b.shape[-1]))
    return node.with_inputs((a, b))


def _summed_sum(node: Node, x: Node) -> Node:
    axes = (0, *(axis + 1 for axis in node.attrs))
    return reshape(Node(Op.SUM, (x,), (1, *node.shape), node.dtype, axes, node.origin), node.shape)


def _summed_weight_gradient(node: Node, grad: Node, x: Node) -> Node:
    return node.with_inputs(map(merge_first_axes, (grad, x)))


def _summed_scatter(node: Node, _: Node, index: Node, values: Node) -> Node | None:
    """The items join the axis of the index, as in an embedding's gradient."""
    if not is_zeros(node.inputs[0]) or node.attrs > 1:
        return None
    axis = node.attrs + 1
    index = broadcast(index, (*index.shape[:axis], values.shape[axis], *index.shape[axis + 1 :]))

    def joined(x: Node) -> Node:
        if not node.attrs:
            return merge_first_axes(x)
        x = swap_first_axes(x)
        return reshape(x, (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]))

    zeros = Node(Op.FULL, (), node.shape, node.dtype, 0.0)
    return node.with_inputs((zeros, joined(index), joined(values)))


SUMMED: dict[str, Callable[..., Node | None]] = {
    Op.MATMUL: _summed_matmul,
    Op.SUM: _summed_sum,
    Op.CONV_WEIGHT_GRAD: _summed_weight_gradient,
    Op.SCATTER_ADD: _summed_scatter,
}
"""Each gives a node's sum over the items from its batched operands, or None."""
