"""The frequencies of Llama's rotary positions, and their scaling for longer texts."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError
from singe.tensor import checks

_SETTINGS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def frequencies(head_dim: int, base: float, scaling: Mapping[str, Any] | None) -> Array:
    """The angle by which each pair of features turns from one position to the next."""
    plain: Array = base ** (-np.arange(0, head_dim, 2) / head_dim)
    if scaling is None:
        return plain
    factor, *band = _checked(scaling)
    if not band:
        return plain / factor
    # Pairs that turn often within the original length are kept, and those that hardly turn are
    # slowed by the whole factor.
    low, high, length = band
    if high <= low:
        raise ArgumentError("rope_scaling: high_freq_factor must be above low_freq_factor.")
    kept = np.clip((plain * length / math.tau - low) / (high - low), 0, 1)
    scaled: Array = plain * (kept + (1 - kept) / factor)
    return scaled


def _checked(scaling: Mapping[str, Any]) -> list[float]:
    kind = scaling.get("rope_type")
    if not isinstance(kind, str) or kind not in _SETTINGS:
        raise ArgumentError(
            f"rope_scaling with rope_type={kind!r} is not supported, only 'linear' and 'llama3'."
        )
    if unknown := scaling.keys() - {"rope_type", *_SETTINGS[kind]}:
        raise ArgumentError(f"rope_scaling: {min(unknown)} is not supported for {kind!r}.")
    limits = sys.float_info.min, sys.float_info.max
    return [checks.between("rope_scaling", x, scaling.get(x), *limits) for x in _SETTINGS[kind]]
