"""Which reductions are cut into chunks. That follows from shapes alone."""

import math

from singe.compiler.ir.strided import Strided

_COLUMN_ROWS = (32, 128)
_COLUMN_ELEMENTS = 2**14
_LONG_ROW = 2**15
_FEW_ROWS = 32


def is_split(kept: Strided) -> bool:
    """Whether a reduction is done as partial results over chunks, which a second kernel joins."""
    return chunk_size(kept) < math.prod(size for size, stride in kept.dims if not stride)


def chunk_size(kept: Strided) -> int:
    """The most terms of one result that a task takes."""
    rows = math.prod(size for size, stride in kept.dims if stride)
    inner, inner_stride = kept.dims[-1]
    if inner_stride:
        # Down columns, each vector makes a pass of its own, so a chunk has to stay in the cache.
        least, most = _COLUMN_ROWS
        chunk = min(max(least, _COLUMN_ELEMENTS // inner), most)
        return chunk if kept.size // rows > 2 * chunk else kept.size
    return _LONG_ROW // 4 if rows < _FEW_ROWS and kept.size // rows >= _LONG_ROW else kept.size
