"""Converting between tensor elements and the items of a JSON list, exactly to the bit.

JSON has no infinity or NaN, so they are strings: "Infinity", "-Infinity" and "NaN". A NaN with an
unusual bit pattern is "NaN:" followed by its bits in hexadecimal.
"""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.record.limits import quoted

_NAMED = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
_LARGEST_EXACT_POWER = 22  # of ten, in float64
_POWERS = np.array([float(10**exponent) for exponent in range(_LARGEST_EXACT_POWER + 1)])


def encode(piece: Array) -> bytes:
    """The items with commas between them, and without brackets."""
    import msgspec

    if piece.dtype.kind in "biu":
        return msgspec.json.encode(piece.tolist())[1:-1]
    with np.errstate(all="ignore"):
        items = (piece if piece.itemsize == 8 else _shortened(piece.astype(np.float32))).tolist()
        unusual = np.flatnonzero(~np.isfinite(piece))
    if unusual.size:
        names = {bits: name for name, bits in _named_bits(piece.dtype).items()}
        for place, bits in zip(unusual.tolist(), _bits(piece)[unusual].tolist(), strict=True):
            items[place] = names.get(bits) or f"NaN:{bits:x}"
    return msgspec.json.encode(items)[1:-1]


def _shortened(values: Array) -> Array:
    """Short decimals that round to these float32s, such as 0.1 for 0.10000000149011612.

    msgspec writes only float64s, with up to 17 digits.
    """
    exact = values.astype(np.float64)
    magnitude = np.nan_to_num(np.floor(np.log10(np.abs(exact))), posinf=0, neginf=0).astype(int)
    result = exact
    for digits in (9, 8, 7, 6):
        scale = _POWERS.take(digits - 1 - magnitude, mode="clip")
        rounded = np.rint(exact * scale) / scale
        result = np.where(rounded.astype(np.float32) == values, rounded, result)
    return result


def decode(text: str, dtype: DType) -> Array:
    """The inverse of `encode`. Raises `ValueError` with the cause."""
    import msgspec

    kind: Any = list[float | str] if dtype.is_float else list[int] if dtype.is_int else list[bool]
    if dtype.is_float and ("-0," in text or text.rstrip().endswith("-0")):
        text = re.sub(r"(?<![eE])-0(?![\d.eE])", "-0.0", text)  # jq's -0 would lose its sign
    try:
        items = msgspec.json.decode(f"[{text}]", type=kind)
    except msgspec.DecodeError as error:
        # Drop msgspec's positions: they count from the start of this piece, not of the file.
        raise ValueError(re.sub(r" - at `.*| \(byte \d+\)", "", str(error))) from error
    if not dtype.is_float:
        try:
            return np.array(items, dtype.numpy)
        except OverflowError as error:
            raise ValueError(f"a number does not fit {dtype}") from error

    names = {n: item for n, item in enumerate(items) if type(item) is str} if '"' in text else {}
    for place in names:
        items[place] = 0.0
    with np.errstate(all="ignore"):
        # Half types go through float32, which holds them exactly and which `encode` shortened.
        piece = np.array(items, np.float64 if dtype.itemsize == 8 else np.float32)
        piece = piece.astype(dtype.numpy, copy=False)
    if names:
        known = _named_bits(dtype.numpy)
        _bits(piece)[list(names)] = np.array(
            [known.get(name) or _nan_bits(name, dtype) for name in names.values()], np.uint64
        )
    return piece


def _bits(piece: Array) -> Array:
    return piece.view(f"u{piece.itemsize}")


def _named_bits(dtype: np.dtype[Any]) -> dict[str, int]:
    values = np.array(list(_NAMED.values()), dtype)
    return dict(zip(_NAMED, _bits(values).tolist(), strict=True))


def _nan_bits(name: str, dtype: DType) -> int:
    if not re.fullmatch(f"NaN:[0-9a-f]{{{2 * dtype.itemsize}}}", name):
        raise ValueError(f"{quoted(name)} is not a number")
    return int(name.removeprefix("NaN:"), 16)
