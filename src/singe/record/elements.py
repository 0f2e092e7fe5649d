"""Reading, walking and converting an array's elements, a small piece at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Shape
from singe.record.limits import damaged, quoted

PIECE = 1 << 15
_READ_BYTES = 1 << 18


class DoesNotFit(Exception):
    """Raised with a value that the target element type cannot hold."""


def pieces(array: Array) -> Iterator[Array]:
    """The elements in row-major order, as contiguous vectors of at most `PIECE`."""
    if array.size <= PIECE:
        if array.size:
            yield array.ravel()
    elif array.ndim > 1 and array.flags.c_contiguous:
        yield from pieces(array.ravel())
    elif rows := PIECE // (array.size // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows].ravel()
    else:
        for row in array:
            yield from pieces(row)


def raw(array: Array) -> memoryview:
    """The bytes of a contiguous array, without a copy."""
    return array.reshape(-1).view(np.uint8).data


def read(file: IO[bytes], name: str, shape: Shape, dtype: DType) -> Array:
    """The next bytes of a file as an array. The caller has checked that it may be this large."""
    array = np.empty(shape, dtype.numpy)
    memory = raw(array)
    for start in range(0, len(memory), _READ_BYTES):
        target = memory[start : start + _READ_BYTES]
        if file.readinto(target) != len(target):  # type: ignore[attr-defined]
            raise damaged(f"it ends inside {quoted(name)}")
    # Compiled code counts on a bool being 0 or 1.
    if dtype is dtypes.bool_ and array.view(np.uint8).max(initial=0) > 1:
        raise damaged(f"{quoted(name)} holds a bool that is neither true nor false")
    return array


def describe_unsupported(name: str, dtype: str) -> str:
    """The description of a tensor that cannot be read for its type."""
    return f"{quoted(name)} with the element type {quoted(dtype)}, which singe lacks"


def same_bits(first: Array, second: Array) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    bits = f"u{first.itemsize}"
    return first is second or np.array_equal(first.view(bits), second.view(bits))


def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    """A new array of this type. See `cast`."""
    result = np.empty(array.shape, dtype)
    flat, start = result.reshape(-1), 0
    for piece in pieces(array):
        flat[start : start + piece.size] = cast(piece, dtype)
        start += piece.size
    return result


def cast(piece: Array, dtype: np.dtype[Any], *, allow_underflow: bool = True) -> Array:
    """Cast a vector. Rounding between float types is allowed; other changes raise `DoesNotFit`."""
    if piece.dtype == dtype:
        return piece
    with np.errstate(all="ignore"):
        result = piece.astype(dtype)
        if piece.dtype.kind in "biu" or dtype.kind in "biu":
            # A round trip alone would miss a wrap-around between signed and unsigned.
            lost = (result.astype(piece.dtype) != piece) | (result != piece)
        else:
            lost = np.isinf(result) & ~np.isinf(piece)
            if not allow_underflow:  # a denormal is as good as zero: compiled code flushes it
                lost |= (result == 0) & (np.abs(piece) >= np.finfo(np.float32).tiny)
    if lost.any():
        raise DoesNotFit(piece[lost.argmax()])
    return result
