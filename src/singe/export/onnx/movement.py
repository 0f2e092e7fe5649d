"""The ops that rearrange, gather and scatter elements, in ONNX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import Op, Window
from singe.export.onnx.builder import OnnxBuilder, Value
from singe.export.onnx.ops import Fused, resized
from singe.graph.node import Node
from singe.graph.sizes import Size, Sizes, is_static, may_vanish, product

_FAR = 2**63 - 1


def reshape(x: Value, old: Sizes, new: Sizes) -> Value:
    """With a constant shape if possible: 0 copies a size, and one -1 takes what is left."""
    if old == new:
        return x
    sizes = [0 if not is_static(n) and old[i : i + 1] == (n,) else n for i, n in enumerate(new)]
    if any(map(may_vanish, new)):  # beside a zero, -1 is undefined
        return x.apply("Reshape", x.graph.sizes(new), allowzero=1)
    if sum(not is_static(size) for size in sizes) == 1:
        sizes = [size if is_static(size) else -1 for size in sizes]
    return x.apply("Reshape", x.graph.sizes(sizes))


def expand(x: Value, old: Sizes, new: Sizes) -> Value:
    return x if old == new else x.apply("Expand", x.graph.sizes(new))


def filled(graph: OnnxBuilder, number: Any, shape: Sizes, dtype: DType) -> Value:
    return expand(graph.number(number, dtype), (), shape)


def positions(graph: OnnxBuilder, count: Size, start: Size = 0, step: Size = 1) -> Value:
    bounds = (start, start + step * count, step)
    return graph.node("Range", *(graph.number(bound, dtypes.int64) for bound in bounds))


def sliced(x: Value, whole: Sizes, starts: Sizes, steps: Sizes, counts: Sizes) -> Value:
    rows = []
    for axis, (size, start, step, count) in enumerate(
        zip(whole, starts, steps, counts, strict=True)
    ):
        if step != 1 and may_vanish(count):
            # Slice would clamp the start and find an element. A bare Range won't do either: ONNX
            # Runtime turns a Gather of one into a Slice, wrongly if it runs backward.
            stride, first = (x.graph.number(n, dtypes.int64) for n in (step, start))
            x = x.apply("Gather", positions(x.graph, count) * stride + first, axis=axis)
            continue
        last = start + step * (count - 1)
        if not _is_backward(step):
            end = _FAR if last + 1 == size else _from_either_end(last + 1, size)
        else:
            end = -_FAR if last == 0 else last - 1 if is_static(last) else last - 1 - size
        if (start, step, count) != (0, 1, size):
            rows.append((_from_either_end(start, size), end, axis, step))
    return x.apply("Slice", *map(x.graph.sizes, zip(*rows, strict=True))) if rows else x


def flipped(x: Value) -> Value:
    """Along the first axis, whatever its size."""
    return x.apply("Slice", *(x.graph.sizes([n]) for n in (-1, -_FAR, 0, -1)))


def _is_backward(step: Size) -> bool:
    return bool((step if isinstance(step, int) else step.terms[-1][1]) < 0)


def _from_either_end(position: Size, size: Size) -> Size:
    """Counted from the back if only that makes it a constant."""
    behind = position - size
    return (
        behind if not is_static(position) and isinstance(behind, int) and behind < 0 else position
    )


def padded(x: Value, widths: Sequence[tuple[Size, Size]]) -> Value:
    pads = onnx_pads(widths)
    return x.apply("Pad", x.graph.sizes(pads)) if any(pads) else x


def onnx_pads(widths: Sequence[tuple[Size, Size]]) -> list[Size]:
    return [before for before, _ in widths] + [after for _, after in widths]


def _spread(x: Value, shape: Sizes, axis: int, places: Value, size: Size, **how: str) -> Value:
    """Zeros with `size` along an axis, and the slices of x at a vector of places."""
    line = resized((1,) * len(shape), axis, shape[axis])
    index = expand(reshape(places, (shape[axis],), line), line, shape)
    zeros = filled(x.graph, 0, resized(shape, axis, size), x.dtype)
    return zeros.apply("ScatterElements", index, x, axis=axis, **how)


def _place(node: Node, x: Value) -> Value:
    shape: Sizes = node.inputs[0].shape
    widths: list[tuple[Size, Size]] = []
    for axis, (start, step, size) in enumerate(zip(*node.attrs, node.shape, strict=True)):
        if step == 1:
            widths.append((start, size - start - shape[axis]))
        else:
            x = _spread(x, shape, axis, positions(x.graph, shape[axis], start, step), size)
            shape = resized(shape, axis, size)
            widths.append((0, 0))
    return padded(x, widths)


def _taps(graph: OnnxBuilder, window: Window, axis: int, count: Size, taps: Size) -> Value:
    """[count, taps]: the positions that each window reads along a spatial axis."""
    starts = reshape(positions(graph, count, 0, window.stride[axis]), (count,), (count, 1))
    return starts + positions(graph, taps, 0, window.dilation[axis])


def unfold(x: Value, counts: Sizes, kernel: Sizes, window: Window) -> Value:
    x, rank = padded(x, [(0, 0), (0, 0), *window.padding]), len(kernel)
    for axis, (count, taps) in enumerate(zip(counts, kernel, strict=True)):
        x = x.apply("Gather", _taps(x.graph, window, axis, count, taps), axis=2 + 2 * axis)
    return x.apply("Transpose", perm=[0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2)])


def _unfold(node: Node, x: Value) -> Value:
    rank = len(node.inputs[0].shape)
    return unfold(x, node.shape[2:rank], node.shape[rank:], node.attrs)


def _fold(node: Node, x: Value) -> Value:
    windows, window, rank = node.inputs[0].shape, node.attrs, len(node.shape) - 2
    order = [0, 1, *(2 + axis + part * rank for axis in range(rank) for part in range(2))]
    pairs = list(zip(windows[2 : 2 + rank], windows[2 + rank :], strict=True))
    shape = (*windows[:2], *map(product, pairs))
    x = reshape(x.apply("Transpose", perm=order), tuple(windows[axis] for axis in order), shape)
    for axis, pair in enumerate(pairs):
        places = reshape(_taps(x.graph, window, axis, *pair), pair, (product(pair),))
        size = node.shape[2 + axis] + sum(window.padding[axis])
        x = _spread(x, shape, 2 + axis, places, size, reduction="add")
        shape = resized(shape, 2 + axis, size)
    starts = (0, 0, *(before for before, _ in window.padding))
    return sliced(x, shape, starts, (1,) * len(shape), node.shape)


def _gather(node: Node, x: Value, index: Value) -> Value:
    source, axis = node.inputs[0].shape, node.attrs
    x = expand(x, source, resized(node.shape, axis, source[axis]))
    return x.apply("GatherElements", expand(index, node.inputs[1].shape, node.shape), axis=axis)


def _scatter(node: Node, base: Value, index: Value, values: Value) -> Value:
    index = expand(index, node.inputs[1].shape, node.inputs[2].shape)
    reduction = "add" if node.op is Op.SCATTER_ADD else "none"
    return base.apply("ScatterElements", index, values, axis=node.attrs, reduction=reduction)


LOWERINGS: dict[str, Callable[..., Value]] = {
    Op.RESHAPE: lambda node, x: reshape(x, node.inputs[0].shape, node.shape),
    Op.BROADCAST: lambda node, x: expand(x, node.inputs[0].shape, node.shape),
    Op.PERMUTE: lambda node, x: x.apply("Transpose", perm=node.attrs),
    Op.SLICE: lambda node, x: sliced(
        x, node.inputs[0].shape, node.attrs[0], node.attrs[1], node.shape
    ),
    Op.PLACE: _place,
    Op.CONCAT: lambda node, x, *others: x.apply("Concat", *others, axis=node.attrs),
    Op.UNFOLD: _unfold,
    Op.FOLD: _fold,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.SCATTER_ADD: _scatter,
    Fused.TAKE: lambda node, x, index: x.apply("Gather", index, axis=node.attrs),
}
