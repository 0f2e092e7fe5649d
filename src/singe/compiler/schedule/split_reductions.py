"""Which reductions are cut into chunks. That follows from shapes alone."""

import math

from singe.compiler.ir.strided import Strided
from singe.core.dtypes import DType, float64
from singe.graph.sizes import typical

_COLUMN_ROWS = (32, 128)
_COLUMN_ELEMENTS = 2**14
_LONG_ROW = 2**15
_FEW_ROWS = 32


def is_split(kept: Strided) -> bool:
    """Whether a reduction is done as partial results over chunks, which a second kernel joins."""
    return chunk_size(kept) < math.prod(typical(size) for size, stride in kept.dims if not stride)


def partial_type(dtype: DType) -> DType:
    """The type in which partial results wait to be joined."""
    return float64 if dtype.is_float else dtype


def chunk_size(kept: Strided) -> int:
    """The most terms of one result that a task takes, if the reduction is split."""
    rows = math.prod(typical(size) for size, stride in kept.dims if stride)
    terms = math.prod(typical(size) for size, stride in kept.dims if not stride)
    inner, inner_stride = kept.dims[-1]
    if inner_stride:
        # Down columns, each vector makes a pass of its own, so a chunk has to stay in the cache.
        least, most = _COLUMN_ROWS
        # The taps of a window all read the same memory, and each has partial results of its own.
        has_taps = sum(not stride for _, stride in kept.dims) > 1 and not kept.dims[0][1]
        most *= 2 if has_taps else 1
        chunk = min(max(least, (1 + has_taps) * _COLUMN_ELEMENTS // typical(inner)), most)
        return chunk if terms > 2 * chunk else terms
    return _LONG_ROW // 4 if rows < _FEW_ROWS and terms >= _LONG_ROW else terms
