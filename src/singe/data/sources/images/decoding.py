"""Decoding an image file into 8-bit pixels, upright, in one mode and at one size."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from singe.core import extras
from singe.core.backend import Array
from singe.core.errors import ArgumentError, FormatError
from singe.core.files import PathLike, naming
from singe.data.sources.images import levels, png
from singe.tensor import checks

Size = int | Sequence[int] | None

_MODES = ("RGB", "L", "RGBA")
# Not all of Pillow's: it would draw EPS by running Ghostscript, whatever the file is called.
# TGA has no signature to be recognised by, so it is tried last.
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF", "JXL"),
    "TGA",
)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0")
_WHITE_OF_WIDE_MODES = {"I": 65535, "F": 1}


def read_image(path: PathLike, size: Size = None, mode: str = "RGB") -> Array:
    """An image as a uint8 array of shape [channels, height, width].

    `size` is a square's side or `(height, width)`, to which the whole picture is scaled.
    `mode` is "RGB", "L" (grey) or "RGBA". The first two show transparency against white.
    """
    shape = check_options("read_image", size, mode)
    with naming(path, "read"), Path(path).open("rb") as file:
        return _decode(file, str(path), shape, mode)


def read_reduced(path: PathLike, least: int, mode: str) -> Array:
    """As `read_image` with no size, but a large JPEG may shrink to twice `least` on each side."""
    with naming(path, "read"), Path(path).open("rb") as file:
        return _decode(file, str(path), (least, least), mode, resize=False)


def decode_image(content: bytes, place: str, size: Size, mode: str | None) -> Array:
    """As `read_image`, from memory. With no mode, grey stays grey and the rest becomes RGB."""
    return _decode(io.BytesIO(content), place, check_options(place, size, mode or "RGB"), mode)


def check_options(name: str, size: Size, mode: str) -> tuple[int, int] | None:
    """The height and width that `size` stands for."""
    if mode not in _MODES:
        raise ArgumentError(f"{name}: mode must be 'RGB', 'L' or 'RGBA', got {mode!r}.")
    if size is None:
        return None
    sides = [checks.integer(name, "size", side, least=1) for side in checks.each(size)]
    if len(sides) not in (1, 2):
        raise ArgumentError(f"{name}: size must be an int or (height, width), got {size!r}.")
    return sides[0], sides[-1]


def pillow(module: str = "Image") -> Any:
    return extras.require(
        f"PIL.{module}", package="pillow", extra="images", needed_for="Reading images"
    )


def _decode(
    file: IO[bytes],
    place: str,
    shape: tuple[int, int] | None,
    mode: str | None,
    resize: bool = True,
) -> Array:
    library, operations = pillow(), pillow("ImageOps")
    try:
        image = _open(file)
        if shape is not None:
            # JPEG decodes faster at a fraction of its size. Twice the target loses nothing visible.
            image.draft(None, (2 * max(shape),) * 2)
        image.load()
        # Valid images often have broken EXIF blocks. With in_place, Pillow rotates the image before
        # it rewrites the block, which is the step that usually fails.
        with contextlib.suppress(Exception):
            operations.exif_transpose(image, in_place=True)
        image = _with_8_bits(image)
        image = _in_mode(image, mode or ("L" if image.mode in ("1", "L", "LA") else "RGB"))
        if shape is not None and resize:
            image = image.resize(shape[::-1], library.Resampling.BILINEAR)
    except library.UnidentifiedImageError as error:
        file.seek(0)
        cause = f"it starts with {start!r}" if (start := file.read(16)) else "it is empty"
        raise FormatError(
            f"{place} is not an image in a format that singe reads: {cause}."
        ) from error
    except Exception as error:  # Pillow's decoders share no class of error
        raise FormatError(f"{place} is a damaged or unsupported image: {error}") from error
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def _open(file: IO[bytes]) -> Any:
    library = pillow()
    library.init()
    if not file.seekable():
        file = io.BytesIO(file.read())
    start = file.read(len(png.SIGNATURE))
    file.seek(0)
    texts: dict[str, str | bytes] = {}
    if start == png.SIGNATURE:
        file, texts = png.without_metadata(file)
    elif start.startswith(_TIFF_SIGNATURES):
        from singe.data.sources.images import tiff

        if (deep := tiff.read_deep(file)) is not None:
            return deep
    image = library.open(file, formats=[name for name in _FORMATS if name in library.OPEN])
    image.info.update(texts)
    return image


def _with_8_bits(image: Any) -> Any:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    white = _WHITE_OF_WIDE_MODES.get(image.mode.partition(";")[0])
    if white is None:
        return image
    values = np.asarray(image)
    grey = levels.to_bytes(values, 0, white)
    if (transparent := image.info.get("transparency")) is not None:
        grey = np.dstack([grey, np.where(values == transparent, 0, 255).astype(np.uint8)])
    return pillow().fromarray(grey)


def _in_mode(image: Any, mode: str) -> Any:
    if mode != "RGBA" and (image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info):
        # Dropping alpha would show the colour under transparent pixels, which is arbitrary.
        white = pillow().new("RGBA", image.size, "white")
        image = pillow().alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
