"""Checks the images that a model is given."""

from singe.core.errors import DTypeError, ShapeError
from singe.tensor import checks
from singe.tensor.base import Tensor


def check_images(name: str, images: Tensor, channels: int) -> None:
    checks.tensors(name, images)
    if images.ndim != 4 or images.shape[1] != channels:
        raise ShapeError(
            f"{name}: expected images [batch, {channels}, height, width], got shape {images.shape}."
        )
    if not images.dtype.is_float:
        raise DTypeError(f"{name}: the images are {images.dtype}. Give it normalized floats.")
