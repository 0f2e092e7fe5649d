"""Finding the images and masks in an item, and putting changed ones in their places."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from singe.core import tree
from singe.core.backend import Array
from singe.core.errors import ArgumentTypeError, ShapeError
from singe.data import batching
from singe.tensor.base import Tensor, adopt

_CHANNELS = (1, 3, 4)


class _Marked(np.ndarray[Any, Any]):
    def __new__(cls, array: Any) -> Self:
        name = f"augment.{cls.__name__}"
        # A Pillow mask may be in any mode: a palette's indices are its classes.
        found = np.asarray(array) if cls is Mask and _is_pillow(array) else pixels_of(name, array)
        if found is None:
            raise ArgumentTypeError(
                f"{name}: expected an array of numbers with a height and a width, got "
                f"{array!r:.80}."
            )
        return found.view(cls)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Arithmetic gives plain arrays, since `image * mask` is no mask."""
        return array[()] if return_scalar else np.asarray(array)


class Image(_Marked):
    """`Image(array)` marks each image of an item that has several. They get the same changes."""


class Mask(_Marked):
    """`Mask(array)` marks a mask, which moves with the image but is never blended or recoloured.

    Ints or bools `[height, width]` beside an image with a channel axis are a mask without this.
    """


class Pictures(NamedTuple):
    """The images and masks of one item, which all have the same height and width."""

    images: list[Array]
    masks: list[Array]

    @property
    def size(self) -> tuple[int, int]:
        height, width = (self.images or self.masks)[0].shape[-2:]
        return height, width

    def map(self, change: Callable[[Array, bool], Array]) -> Pictures:
        """`change(array, is_mask)` of each. It must not write to the array."""
        return Pictures(
            [change(x, False) for x in self.images], [change(x, True) for x in self.masks]
        )

    def map_images(self, change: Callable[[Array], Array]) -> Pictures:
        return Pictures([change(x) for x in self.images], self.masks)


def changed(name: str, item: Any, change: Callable[[Pictures], Pictures]) -> Any:
    """A copy of the item whose pictures went through `change`, and share no memory with its own."""
    leaves = list(tree.walk(item))
    found = (pixels_of(name, leaf) for _, leaf in leaves)
    arrays = {at: array for at, array in enumerate(found) if array is not None}
    images, masks = _roles(name, leaves, arrays)
    after = change(Pictures([arrays[at] for at in images], [arrays[at] for at in masks]))

    new = [leaf for _, leaf in leaves]
    for at, array in zip(images + masks, after.images + after.masks, strict=True):
        is_own = array.flags.c_contiguous and not np.may_share_memory(array, arrays[at])
        new[at] = _like(new[at], array if is_own else array.copy())
    remaining = iter(new)
    return tree.map_leaves(item, lambda *_: next(remaining))


def pixels_of(name: str, leaf: Any) -> Array | None:
    """The leaf as a plain array, if it is numbers with at least two axes. It may share memory."""
    if isinstance(leaf, np.ndarray):
        return np.asarray(leaf) if leaf.ndim >= 2 and batching.is_numeric(leaf) else None
    if _is_pillow(leaf):
        if leaf.mode not in ("L", "RGB", "RGBA"):
            raise ArgumentTypeError(
                f"{name}: a Pillow image must be in mode L, RGB or RGBA, not {leaf.mode}. Convert "
                "it, or wrap it in augment.Mask(...) if it is a mask."
            )
        return np.atleast_3d(np.asarray(leaf)).transpose(2, 0, 1)
    if hasattr(type(leaf), "__dlpack__") and leaf.ndim >= 2:
        return batching.to_array(leaf)
    return None


def _roles(
    name: str, leaves: list[tuple[str, Any]], arrays: dict[int, Array]
) -> tuple[list[int], list[int]]:
    """Which leaves are images and which masks. To skip any could leave it quietly out of line."""

    def listed() -> str:
        return ", ".join(f"field {leaves[at][0]} {array.shape}" for at, array in arrays.items())

    if not arrays:
        raise ArgumentTypeError(
            f"{name}: found no image, which is an array [channels, height, width] or [height, "
            f"width], in {', '.join(_described(leaf) for _, leaf in leaves[:4]) or 'the item'}."
        )
    masks = [at for at in arrays if isinstance(leaves[at][1], Mask)]
    images = [at for at in arrays if at not in masks]
    unmarked = [at for at in images if not isinstance(leaves[at][1], Image)]
    for shape in (arrays[at].shape for at in unmarked):
        if len(shape) > 2 and shape[-1] in _CHANNELS and shape[-3] > max(_CHANNELS):
            raise ShapeError(
                f"{name}: an image is [channels, height, width], but {shape} looks as if its "
                "channels were last. Use np.moveaxis(image, -1, -3), or wrap it in "
                "augment.Image(...) if it is that narrow."
            )
    if len(images) > 1 and any(arrays[at].ndim > 2 for at in images):
        masks += [at for at in unmarked if arrays[at].ndim == 2 and arrays[at].dtype.kind in "biu"]
        images = [at for at in images if at not in masks]

    sizes = {array.shape[-2:] for array in arrays.values()}
    if len(sizes) > 1:
        raise ShapeError(
            f"{name}: the item's arrays differ in height and width: {listed()}. Only images and "
            "masks of one size move together. Apply the transform to those alone."
        )
    if len(images) > 1 and any(at in unmarked for at in images):
        raise ArgumentTypeError(
            f"{name}: cannot tell images from masks among {listed()}. Wrap each mask in "
            "augment.Mask(...), and each of several images in augment.Image(...)."
        )
    if 0 in (size := sizes.pop()):
        raise ShapeError(f"{name}: the image has no pixels: its height and width are {size}.")
    return images, masks


def _described(leaf: Any) -> str:
    return f"{type(leaf).__name__} {getattr(leaf, 'shape', '')}".strip()


def _like(leaf: Any, array: Array) -> Any:
    if isinstance(leaf, _Marked):
        return array.view(type(leaf))
    if isinstance(leaf, Tensor):
        return adopt(array, leaf.device)
    if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
        return torch.from_numpy(array).to(leaf.device)
    return array


def _is_pillow(leaf: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    # Another thread may be in the middle of importing it.
    return isinstance(leaf, getattr(module, "Image", ()))
