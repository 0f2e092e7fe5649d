"""How a tensor prints."""

import numpy as np

from singe.core import dtypes
from singe.core.errors import DonatedError
from singe.graph.free_sizes import symbolic
from singe.graph.tracing import Trace
from singe.tensor.base import Tensor


def describe(x: Tensor) -> str:
    prefix = "tensor(" if type(x) is Tensor else f"{type(x).__name__}("
    notes = []
    if isinstance(x._backend, Trace):
        body, complete = "<traced>", False
    else:
        body, complete = _values(x, prefix)
    if not complete:
        notes.append(f"shape={symbolic(x.shape)}")
    if not complete or x.dtype not in dtypes.DEFAULTS.values():
        notes.append(f"dtype={x.dtype}")
    if x.device != "cpu":
        notes.append(f"device={x.device!r}")
    if x.tracked:
        notes.append("tracked")
    return f"{prefix}{', '.join([body, *notes])})"


def _values(x: Tensor, prefix: str) -> tuple[str, bool]:
    """The values as text, and whether the text shows the shape."""
    try:
        array = x._read().astype(dtypes.widened(x.dtype).numpy, copy=False)
    except DonatedError:
        return "<donated>", False
    text = np.array2string(array, precision=4, separator=", ", prefix=prefix)
    return text, 0 < x.size <= np.get_printoptions()["threshold"]
