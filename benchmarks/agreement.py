"""The check that two entrants computed the same thing."""

import numpy as np
from report import Failure


def require(what, found, expected, within=1e-3):
    """The largest difference in two lists of arrays, relative to each array's largest value."""
    pairs = zip(found, expected, strict=True)
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
    if not error <= within:
        raise Failure(f"{what} differ by {error:.1e}")
    return error
