"""Stacking tensors, and cutting one into pieces."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from singe.core.errors import ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape
from singe.graph.free_sizes import within_limit
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, movement
from singe.tensor.tape import JointNode, PartialGradients


@explain_keywords
def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = checks.some_tensors("stack", arrays)
    shape = parts[0].shape
    axis = checks.axis("stack", axis, len(shape) + 1)
    for part in parts:
        if part.shape != shape:
            raise ShapeError(f"stack: shapes {shape} and {part.shape} differ.")
    slab = (*shape[:axis], 1, *shape[axis:])
    return movement.concat([movement.reshaped(part, slab) for part in parts], axis=axis)


@explain_keywords
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis, without that axis."""
    checks.tensors("unstack", x)
    return tuple(slices(x, checks.axis("unstack", axis, x.ndim)))


@explain_keywords
def split(x: Tensor, sections: int | Sequence[int], /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Split `x` as NumPy does: into this many equal pieces, or before each of these positions."""
    checks.tensors("split", x)
    axis = checks.axis("split", axis, x.ndim)
    size = x.shape[axis]
    if isinstance(sections, Iterable):
        cuts = (checks.size("split", "each position", cut) for cut in sections)
        bounds = [0, *(cut + size if cut < 0 else cut for cut in cuts), size]
        lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
        if not all(within_limit(0, length) for length in lengths):
            raise ShapeError(
                f"split: positions {list(sections)} must ascend within the size {size} of axis "
                f"{axis}. They say where to cut, as in NumPy, not how long the pieces are."
            )
    else:
        count = checks.integer("split", "the number of pieces", sections, least=1)
        if size % count:
            raise ShapeError(
                f"split: axis {axis} of shape {x.shape} doesn't divide into {count} equal pieces. "
                "Give a list of the positions at which to cut."
            )
        lengths = [size // count] * count
    return tuple(_cut(x._alias(), axis, lengths, None))


def slices(x: Tensor, axis: int) -> Iterator[Tensor]:
    """Like `unstack`, but lazy."""
    return _cut(x._alias(), axis, [1] * x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :]))


def _cut(x: Tensor, axis: int, lengths: list[int], reshaped: Shape | None) -> Iterator[Tensor]:
    """Yield the pieces. They share a tape node, so that one concat joins their gradients."""
    whole, dtype, device = x.shape, x.dtype, x.device

    def rule(grads: PartialGradients, create_graph: bool) -> list[Tensor]:
        parts = []
        for used, run in itertools.groupby(range(len(lengths)), grads.__contains__):
            if used:
                parts += [
                    movement.reshaped(grads[n], movement.resized(whole, axis, lengths[n]))
                    for n in run
                ]
            else:
                gap = movement.resized(whole, axis, sum(lengths[n] for n in run))
                parts.append(creation.zeros(gap, dtype=dtype, device=device))
        return [movement.concat(parts, axis=axis)]

    joint = None if x._node is None else JointNode(x, [x._node], rule)
    values, start = x.detach(), 0
    for position, length in enumerate(lengths):
        piece = movement.narrow(values, axis, start, length)
        piece = piece if reshaped is None else movement.reshaped(piece, reshaped)
        yield piece if joint is None else joint.output(position, piece)
        start += length
