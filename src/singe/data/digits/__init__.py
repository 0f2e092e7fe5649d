"""5,000 MNIST digits that ship with singe. `NOTICE` has their credit and terms."""

from __future__ import annotations

from importlib import resources

import numpy as np

from singe.core.backend import Array


def load() -> tuple[Array, Array]:
    """Images, uint8 [5000, 28, 28], and labels, uint8 [5000], sorted by label."""
    with (resources.files(__name__) / "digits.npz").open("rb") as file, np.load(file) as arrays:
        return arrays["images"], arrays["labels"]
