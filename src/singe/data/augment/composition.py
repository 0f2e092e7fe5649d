"""Transforms that are made of others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from singe.data.augment import arguments, items
from singe.data.augment.items import Pictures
from singe.data.augment.transform import Transform
from singe.tensor import checks

Step = Callable[[Any], Any]


class _Container(Transform):
    def __init__(self, transforms: Iterable[Step]) -> None:
        if not isinstance(transforms, Iterable):
            raise ArgumentTypeError(
                f"{self._name}: expected a list of transforms, got {transforms!r:.80}."
            )
        self.transforms = list(transforms)
        for step in self.transforms:
            if not callable(step) or isinstance(step, type):
                raise ArgumentTypeError(
                    f"{self._name}: expected transforms, such as augment.RandomHorizontalFlip(), "
                    f"or functions, but got {step!r:.80}."
                )
            # Those of its v2 would return a NumPy array as it is, and say nothing.
            if type(step).__module__.startswith("torchvision."):
                raise ArgumentTypeError(
                    f"{self._name}: {type(step).__name__} is torchvision's, which takes no NumPy "
                    "array and does not draw from data.rng(). Use those of data.augment."
                )

    def _run(self, steps: Iterable[Step], pictures: Pictures, rng: np.random.Generator) -> Pictures:
        for step in steps:
            if isinstance(step, Transform):
                pictures = step._apply(pictures, rng)
            else:
                pictures = self._call(step, pictures)
        return pictures

    def _call(self, function: Step, pictures: Pictures) -> Pictures:
        name = f"{self._name}: {getattr(function, '__name__', type(function).__name__)}"

        def call(image: Array) -> Array:
            result = function(image.copy())  # which it may then change in place
            if (array := items.pixels_of(self._name, result)) is None:
                raise ArgumentTypeError(
                    f"{name} is given the image alone and must return an image, but it returned "
                    f"{result!r:.80}. Apply a function of the whole item with data.map."
                )
            return array

        pictures = pictures.map_images(call)
        if len({array.shape[-2:] for array in pictures.images + pictures.masks}) > 1:
            raise ShapeError(
                f"{name} changed an image's height and width, which now differ from those of the "
                "item's other images or masks. Apply a function of the whole item with data.map."
            )
        return pictures


class Compose(_Container):
    """Apply transforms in turn. A plain function among them is given the image alone."""

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        return self._run(self.transforms, pictures, rng)


class RandomApply(_Container):
    """With probability `p`, apply all the transforms in turn."""

    def __init__(self, transforms: Iterable[Step], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = checks.between(self._name, "p", p, 0, 1)

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        return self._run(self.transforms if rng.random() < self.p else (), pictures, rng)


class RandomChoice(_Container):
    """Apply one of the transforms. `p` has a number for each, in proportion to its chance."""

    def __init__(self, transforms: Iterable[Step], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        count = len(self.transforms)
        chances = arguments.numbers(self._name, "p", [1] * count if p is None else p, (count,), 0)
        if not any(chances):
            raise ArgumentError(f"{self._name}: there is no transform with a chance above 0.")
        self.p = tuple(chance / sum(chances) for chance in chances)

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        return self._run([self.transforms[rng.choice(len(self.p), p=self.p)]], pictures, rng)
