"""The base class of the augmentations."""

from __future__ import annotations

from typing import Any

import numpy as np

from singe.data import randomness
from singe.data.augment import items
from singe.data.augment.items import Pictures


class Transform:
    """A subclass keeps its checked arguments as attributes, and defines `_apply`."""

    def __call__(self, item: Any, /, *more: Any) -> Any:
        """The item with its image changed. Several arguments count as one tuple."""
        return items.changed(
            self._name,
            (item, *more) if more else item,
            lambda pictures: self._apply(pictures, randomness.rng()),
        )

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    @property
    def _name(self) -> str:
        return f"augment.{type(self).__name__}"

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        """Draw one change, and make it to all the pictures."""
        raise NotImplementedError
