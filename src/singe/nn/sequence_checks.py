"""Checks that attention shares with the other sequence layers. `name` is the layer's."""

from collections.abc import Sequence

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.tensor import checks
from singe.tensor.base import Tensor


def require_batch_first(name: str, batch_first: bool) -> None:
    if not batch_first:
        raise ArgumentError(
            f"{name}: batch_first=False is not supported: sequences are always "
            "[batch, length, features], so that batches split along one axis everywhere. The "
            "weights are the same either way: pass singe.swapaxes(x, 0, 1)."
        )


def check_input(
    name: str, role: str, x: Tensor, axes: Sequence[str], width: int, dtype: DType
) -> None:
    """Check that `x` is [batch, *axes, width], with or without the batch, and has this dtype."""
    check_dtype(name, role, x, dtype)
    if x.ndim - len(axes) not in (1, 2) or x.shape[-1] != width:
        sizes = ", ".join((*axes, str(width)))
        raise ShapeError(
            f"{name}: {role} must be [batch, {sizes}] or [{sizes}], got shape {x.shape}."
        )


def check_dtype(name: str, role: str, x: Tensor, dtype: DType) -> None:
    checks.floats(name, x)
    if x.dtype is not dtype:
        raise DTypeError(
            f"{name}: {role} is {x.dtype} and the weights are {dtype}. "
            "Convert it or the model with .astype(...)."
        )


def check_mask(name: str, role: str, mask: Tensor) -> None:
    checks.tensors(name, mask)
    if mask.dtype is not dtypes.bool_ and not mask.dtype.is_float:
        raise DTypeError(
            f"{name}: {role} must be bool, or floats to add to the scores, got {mask.dtype}. "
            "Compare it with 0 to make it bool."
        )
