"""Converts and checks the ids and masks that tokenizers produce."""

from collections.abc import Sequence

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    OutOfRangeError,
    ShapeError,
)
from singe.graph.free_sizes import within_limit
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.along_axis import require_none

Tokens = Tensor | Array | Sequence[Sequence[int]]
"""A number for each token: [batch, length]."""


def checked_ids(name: str, ids: Tokens, table: Tensor, longest: int | None) -> Tensor:
    """Check that `ids` index rows of `table`. Arrays and lists go to the table's device."""
    x = _tensor(name, "ids", ids, table.device)
    if x.ndim != 2 or not x.shape[1]:
        hint = " For one text, pass [ids]." if x.ndim == 1 else ""
        raise ShapeError(
            f"{name}: ids must be [batch, length] with a token or more, got shape {x.shape}.{hint}"
        )
    if longest is not None and not within_limit(x.shape[1], longest):
        raise ShapeError(
            f"{name}: {x.shape[1]} tokens are more than its {longest} positions. Truncate or split "
            "the text."
        )
    return _in_range(name, "ids", x, len(table), " Is the tokenizer this model's own?")


def checked_indices(name: str, role: str, values: Tokens, ids: Tensor, count: int) -> Tensor:
    """An int below `count` for each of the ids."""
    return _in_range(name, role, _beside(name, role, values, ids), count)


def checked_mask(name: str, mask: Tokens, ids: Tensor) -> Tensor:
    """Bools, True at the real tokens."""
    x = _beside(name, "attention_mask", mask, ids)
    if x.dtype is dtypes.bool_:
        return x
    # An additive mask, with 0 at real tokens, would otherwise be read inverted.
    wrong = (x != 0) & (x != 1)
    message = f"{name}: attention_mask must hold only 1 at real tokens and 0 at padding."
    require_none(wrong, wrong, lambda _: ArgumentError(message))
    return x != 0


def _beside(name: str, role: str, values: Tokens, ids: Tensor) -> Tensor:
    x = _tensor(name, role, values, ids.device)
    if x.shape != ids.shape:
        raise ShapeError(f"{name}: {role} has shape {x.shape}, and ids {ids.shape}.")
    return x


def _in_range(name: str, role: str, x: Tensor, count: int, hint: str = "") -> Tensor:
    if not x.dtype.is_int:
        raise DTypeError(f"{name}: {role} must be ints, got {x.dtype}.")

    def error(value: int) -> Exception:
        return OutOfRangeError(f"{name}: {role} must be from 0 to {count - 1}, got {value}.{hint}")

    wide = x.astype(dtypes.int64)
    require_none((wide < 0) | (wide >= count), wide, error)
    return wide


def _tensor(name: str, role: str, values: Tokens, device: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        # Tokenized corpora are often stored as uint16, which no tensor holds.
        unsigned = getattr(getattr(values, "dtype", None), "kind", None) == "u"
        return creation.tensor(values, dtypes.int64 if unsigned else None, device)
    except ShapeError:
        raise ShapeError(f"{name}: the rows of {role} differ in length. Pad them.") from None
    except DTypeError:
        raise ArgumentTypeError(
            f"{name}: {role} must be the numbers that a tokenizer gives, as a tensor, an array or "
            f"lists, got this {type(values).__name__}: {values!r:.40}"
        ) from None
