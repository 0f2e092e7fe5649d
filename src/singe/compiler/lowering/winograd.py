"""Which 3x3 convolutions repay Winograd's transforms. Lowering leaves their windows in place."""

from __future__ import annotations

from singe.graph.sizes import is_static, typical

_FEWEST_CHANNELS = 16  # each vector of a patch is transformed once, and then used this often
_FEWEST_PATCHES = 48  # likewise for a filter, which also grows from 9 numbers to 16
_SHORTEST_SIDE = 4
_FREE_IMAGES = 8


def repays_winograd(images: int, height: int, width: int, channels: int, filters: int) -> bool:
    if not is_static(channels, filters) or min(channels, filters) < _FEWEST_CHANNELS:
        return False
    height, width = typical(height), typical(width)
    patches = ((height + 1) // 2) * ((width + 1) // 2)
    patches *= images if is_static(images) else _FREE_IMAGES
    return min(height, width) >= _SHORTEST_SIDE and patches >= _FEWEST_PATCHES
