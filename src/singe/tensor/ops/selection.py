"""Reading and adding at int indices along one axis. Negative indices count from the end."""

from __future__ import annotations

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.graph.free_sizes import same, within_limit
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import along_axis, creation, logic, movement, promotion


@explain_keywords
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """Select slices of `x` by index. The indices' shape replaces `axis`, optional for a vector."""
    checks.tensors("take", x, indices)
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"take: shape {x.shape} is not a vector, so give axis=.")
    axis = checks.axis("take", 0 if axis is None else axis, x.ndim)
    return take_valid(x, validated("take", indices, axis, x.shape[axis]), axis)


@explain_keywords
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """result[..., i, ...] = x[..., indices[..., i, ...], ...]. The other axes broadcast."""
    axis = _shared_axis("take_along_axis", x, indices, axis)
    others = (movement.resized(operand.shape, axis, 1) for operand in (x, indices))
    checks.broadcast("take_along_axis", *others)
    return along_axis.gather(x, validated("take_along_axis", indices, axis, x.shape[axis]), axis)


@explain_keywords
def gather(x: Tensor, /, axis: int, index: Tensor) -> Tensor:
    """PyTorch's `gather`: like `take_along_axis`, but with no broadcasting against `index`."""
    axis = _shared_axis("gather", x, index, axis)
    _require_inside("gather", index, x, axis)
    x = x[tuple(slice(None if n == axis else size) for n, size in enumerate(index.shape))]
    return along_axis.gather(x, validated("gather", index, axis, x.shape[axis]), axis)


@explain_keywords
def scatter_add(x: Tensor, /, axis: int, index: Tensor, src: Operand) -> Tensor:
    """`x` with src[..., i, ...] added at [..., index[..., i, ...], ...], as in PyTorch.

    `src` is one number, or a tensor at least as large as `index`.
    """
    axis = _shared_axis("scatter_add", x, index, axis)
    _require_inside("scatter_add", index, x, axis)
    promotion.numeric("scatter_add", x)
    values = promotion.stored_in("scatter_add", x, src)
    corner = tuple(slice(size) for size in index.shape)
    if values.ndim:
        _shared_axis("scatter_add", values, index, axis)
        _require_inside("scatter_add", index, values, None)
        values = values[corner]
    index = validated("scatter_add", index, axis, x.shape[axis])
    region = (*corner[:axis], slice(None), *corner[axis + 1 :])
    values = movement.broadcast_to(values, index.shape)
    part = along_axis.scatter_add(x[region], index, values, axis)
    return part if same(part.shape, x.shape) else x.at[region].set(part)


@explain_keywords
def one_hot(labels: Tensor, /, num_classes: int, *, dtype: DType | None = None) -> Tensor:
    """[...] -> [..., num_classes], with 1 at each label. The type is int64 unless one is given."""
    checks.tensors("one_hot", labels)
    count = checks.size("one_hot", "num_classes", num_classes, least=1)
    _require_ints("one_hot", "labels", labels)
    along_axis.require_none(
        (labels < 0) | (labels >= count),
        labels,
        lambda label: OutOfRangeError(
            f"one_hot: label {label} is out of range for {count} classes."
        ),
    )
    hot = labels[..., None] == creation.positions((count,), labels.device)
    return hot.astype(dtype or dtypes.int64)


def validated(name: str, index: Tensor, axis: int, size: int) -> Tensor:
    """Check indices, and make them non-negative int64. The check also runs in compiled code."""
    _require_ints(name, "indices", index)
    if index.size and not size:
        raise OutOfRangeError(f"{name}: every index is out of range for axis {axis} of size 0.")
    index = index.astype(dtypes.int64)
    along_axis.require_none(
        (index < -size) | (index >= size), index, lambda i: out_of_range(name, i, axis, size)
    )
    return logic.where(index < 0, index + size, index)


def out_of_range(name: str, index: int, axis: int, size: int) -> OutOfRangeError:
    return OutOfRangeError(f"{name}: index {index} is out of range for axis {axis} of size {size}.")


def take_valid(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`take`, for int64 indices that are known to be in range."""
    line = movement.reshape(index, movement.resized((1,) * x.ndim, axis, index.size))
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return movement.reshape(along_axis.gather(x, line, axis), shape)


def _require_ints(name: str, role: str, index: Tensor) -> None:
    if not index.dtype.is_int:
        raise DTypeError(
            f"{name}: {role} must be ints, got {index.dtype}. "
            "Convert them with .astype(singe.int64)."
        )


def _shared_axis(name: str, x: Tensor, index: Tensor, axis: int) -> int:
    checks.tensors(name, x, index)
    if index.ndim != x.ndim:
        raise ShapeError(
            f"{name}: indices of shape {index.shape} need as many axes as shape {x.shape}."
        )
    return checks.axis(name, axis, x.ndim)


def _require_inside(name: str, index: Tensor, x: Tensor, but_axis: int | None) -> None:
    for axis, (size, limit) in enumerate(zip(index.shape, x.shape, strict=True)):
        if axis != but_axis and not within_limit(size, limit):
            raise ShapeError(
                f"{name}: an index of shape {index.shape} exceeds shape {x.shape} on axis {axis}."
            )
