"""Reading a TIFF file whose samples are not plain bytes.

Pillow opens only some depths and byte orders, ignores the tags that say what is black and white,
and keeps only the high byte of a colour. So here it only parses the tags and undoes compression.
"""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from singe.core.backend import Array
from singe.data.sources.images import levels

Tags = Mapping[int, Any]

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK = 0, 1, 2, 5
_COLOURS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3}
_KINDS = {1: "u", 2: "i", 3: "f", 4: "u"}  # by SampleFormat
_PREMULTIPLIED, _ALPHA = 1, 2
_UNCOMPRESSED, _PACKBITS = 1, 32773
_WITH_PREDICTOR = (5, 8, 32946, 34925, 50000)  # LZW, Deflate by two numbers, LZMA and Zstandard
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def read_deep(file: IO[bytes]) -> Image.Image | None:
    """The first picture with 8 bits a sample, or None if Pillow reads the file correctly."""
    header = file.read(8)
    tags = TiffImagePlugin.ImageFileDirectory_v2(
        header + file.read(8) if header[2] == 43 else header
    )
    file.seek(tags.next)
    tags.load(file)
    bits, photometric = _first(tags, Tag.BitsPerSample, 1), _photometric(tags)
    kind = _KINDS.get(_first(tags, Tag.SampleFormat, 1))
    if photometric not in _COLOURS or kind is None or (bits <= 8 and (kind, bits) != ("i", 8)):
        return None
    if bits > 32 and bits != 64:
        raise ValueError(f"its samples have {bits} bits")
    if len(set(_all(tags, Tag.BitsPerSample))) > 1:
        raise ValueError("its samples have different numbers of bits")
    colours = _COLOURS[photometric]
    is_planar = _first(tags, Tag.PlanarConfiguration, 1) == 2
    if (colours, kind, bits, _significant_bits(tags, bits)) == (3, "u", 16, 16) and not is_planar:
        return None

    samples = _samples(file, tags, "<" if header.startswith(b"II") else ">", kind, bits)
    values = samples[..., :colours]
    black, white = _range(values, tags, bits)
    planes = levels.to_bytes(values, black, white)
    if photometric == _WHITE_IS_ZERO:
        planes = 255 - planes
    mode, extra = "L" if colours == 1 else "RGB", _first(tags, Tag.ExtraSamples, 0)
    if samples.shape[-1] > colours and extra in (_PREMULTIPLIED, _ALPHA):
        alpha = samples[..., colours : colours + 1]
        planes = np.dstack([planes, levels.to_bytes(alpha, *_range(alpha, tags, bits))])
        mode += "A" if extra == _ALPHA else "a"
    image = Image.frombytes(mode, planes.shape[1::-1], planes.tobytes()).convert(mode.upper())
    image.info["xmp"] = tags.get(Tag.XMLPacket)
    if Tag.Orientation in tags:
        image.getexif()[Tag.Orientation] = tags[Tag.Orientation]
    return image


def _all(tags: Tags, tag: int) -> Sequence[Any]:
    """Pillow gives a single value bare or in a tuple, depending on the tag and its type."""
    value = tags.get(tag, ())
    return value if isinstance(value, tuple | bytes) else (value,)


def _first(tags: Tags, tag: int, default: int) -> int:
    return int(next(iter(_all(tags, tag)), default))


def _photometric(tags: Tags) -> int:
    return _first(tags, Tag.PhotometricInterpretation, _BLACK_IS_ZERO)


def _significant_bits(tags: Tags, bits: int) -> int:
    """The bits in use. A camera that stores 12 bits in 16 has a MaxSampleValue of 4095.

    Any value other than 2**n - 1 is just the brightest pixel, which TIFF says to ignore for
    display.
    """
    stated = _all(tags, Tag.MaxSampleValue) or _all(tags, Tag.SMaxSampleValue)
    top = max(stated, default=0)
    return next((fewer for fewer in range(8, bits) if top == 2**fewer - 1), bits)


def _range(values: Array, tags: Tags, bits: int) -> tuple[float, float]:
    """The values that stand for black and for white."""
    kind, least, most = values.dtype.kind, values.min(), values.max()
    low = float(min(_all(tags, Tag.SMinSampleValue), default=0))
    high = float(max(_all(tags, Tag.SMaxSampleValue), default=0))
    is_stated = low <= least <= most <= high and 0 < high - low < 1e38
    if kind == "f":
        return (low, high) if is_stated and (low < 0 or high > 1) else (0, 1)
    significant = _significant_bits(tags, bits)
    if significant < bits and 0 <= low <= least <= most < 2**significant:
        return 0, 2**significant - 1
    if is_stated and (kind == "i" or bits >= 32):
        return low, high
    # Pillow and NumPy often keep 16-bit pixels in wider ints. Over the whole range of the type,
    # values this small would all be one shade.
    if bits >= 32 and max(-int(least), int(most)) < 2 ** (bits - 8):
        return 0, 65535
    return (0, 2**bits - 1) if kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _samples(file: IO[bytes], tags: Tags, order: str, kind: str, bits: int) -> Array:
    """The numbers as they were saved, with the shape [height, width, samples]."""
    width, height = _first(tags, Tag.ImageWidth, 0), _first(tags, Tag.ImageLength, 0)
    count = _first(tags, Tag.SamplesPerPixel, 1)
    is_tiled = Tag.TileOffsets in tags
    # A strip is a tile as wide as the picture, except that the last one may be short.
    tile_width = _first(tags, Tag.TileWidth, 0) if is_tiled else width
    tile_height = (
        _first(tags, Tag.TileLength, 0)
        if is_tiled
        else min(_first(tags, Tag.RowsPerStrip, height), height)
    )
    if min(width, height, tile_width, tile_height, count) < 1:
        raise ValueError("its tags give it no size")
    across, down = math.ceil(width / tile_width), math.ceil(height / tile_height)
    rows = across * down * tile_height if is_tiled else height
    if (limit := Image.MAX_IMAGE_PIXELS) and rows * tile_width * max(count / 4, 1) > 2 * limit:
        raise ValueError(f"its size exceeds limit of {2 * limit} pixels")

    compression = _first(tags, Tag.Compression, _UNCOMPRESSED)
    if compression not in (_UNCOMPRESSED, _PACKBITS, *_WITH_PREDICTOR):
        raise ValueError(f"it has {bits} bits a sample with the compression {compression}")
    predictor = _first(tags, Tag.Predictor, 1) if compression in _WITH_PREDICTOR else 1
    planes = count if _first(tags, Tag.PlanarConfiguration, 1) == 2 else 1
    per_pixel, tiles = count // planes, across * down
    row_bytes = math.ceil(tile_width * per_pixel * bits / 8)
    segments = _segments(file, tags, planes * tiles, tile_height * row_bytes)

    pictures = []
    for start in range(0, planes * tiles, tiles):
        raw = _unpacked(segments[start : start + tiles], compression, rows, tile_height, row_bytes)
        numbers = _numbers(raw, (rows, tile_width, per_pixel), order, kind, bits, predictor)
        if is_tiled:
            numbers = numbers.reshape(down, across, tile_height, tile_width, -1).swapaxes(1, 2)
        pictures.append(numbers.reshape(-1, across * tile_width, per_pixel)[:height, :width])
    return np.dstack(pictures)


def _segments(file: IO[bytes], tags: Tags, count: int, unpacked_size: int) -> list[bytes]:
    """The strips or tiles, still compressed."""
    offsets = _all(tags, Tag.TileOffsets) or _all(tags, Tag.StripOffsets)
    lengths = _all(tags, Tag.TileByteCounts) or _all(tags, Tag.StripByteCounts)
    if len(offsets) < count:
        raise ValueError(f"it has {len(offsets)} of its {count} strips or tiles")
    if _first(tags, Tag.Compression, _UNCOMPRESSED) == _UNCOMPRESSED:
        lengths = [unpacked_size] * count  # writers often get these wrong
    size, segments = file.seek(0, io.SEEK_END), []
    for offset, length in zip(offsets[:count], lengths[:count], strict=True):
        file.seek(offset)
        # No compression doubles the size, so overlapping segments cannot take much memory.
        segments.append(file.read(min(length, size, 2 * unpacked_size + 1024)))
    if _first(tags, Tag.FillOrder, 1) == 2:
        return [segment.translate(_REVERSED_BITS) for segment in segments]
    return segments


def _unpacked(
    segments: Sequence[bytes], compression: int, rows: int, rows_each: int, row_bytes: int
) -> Array:
    """The bytes of the segments, one below the other: [rows, row_bytes]."""
    if compression == _UNCOMPRESSED:
        content = b"".join(segments)[: rows * row_bytes]
        if len(content) < rows * row_bytes:
            raise ValueError("it is truncated")
    else:
        content = Image.open(
            _as_8_bits(segments, compression, rows, rows_each, row_bytes)
        ).tobytes()
    return np.frombuffer(content, np.uint8).reshape(rows, row_bytes)


def _as_8_bits(
    segments: Sequence[bytes], compression: int, rows: int, rows_each: int, row_bytes: int
) -> IO[bytes]:
    """Wrap the segments as the strips of an 8-bit TIFF file, so that Pillow decompresses them."""
    per_pixel = math.gcd(row_bytes, 4)  # few pixels, since Pillow's limit counts those
    lengths = list(map(len, segments))
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update(
        {
            Tag.ImageWidth: row_bytes // per_pixel,
            Tag.ImageLength: rows,
            Tag.BitsPerSample: (8,) * per_pixel,
            Tag.SamplesPerPixel: per_pixel,
            Tag.PhotometricInterpretation: _CMYK if per_pixel == 4 else _BLACK_IS_ZERO,
            Tag.Compression: compression,
            Tag.RowsPerStrip: rows_each,
            # Pillow counts these from the end of the tags.
            Tag.StripOffsets: tuple(itertools.accumulate(lengths[:-1], initial=0)),
            Tag.StripByteCounts: tuple(lengths),
        }
        | ({Tag.ExtraSamples: (_ALPHA,)} if per_pixel == 2 else {})
    )
    file = io.BytesIO()
    tags.save(file)
    file.writelines(segments)
    return file


def _numbers(
    raw: Array, shape: tuple[int, int, int], order: str, kind: str, bits: int, predictor: int
) -> Array:
    """Rows of bytes as samples of the shape [rows, width, samples]."""
    rows, _, per_pixel = shape
    if bits not in (8, 16, 32, 64):
        if kind == "f" or predictor != 1:
            raise ValueError(f"it has floats or a predictor with {bits} bits a sample")
        if bits == 24 and order == "<":
            raw = raw.reshape(rows, -1, 3)[..., ::-1].reshape(rows, -1)
        return _bit_fields(raw, shape[1] * per_pixel, kind, bits).reshape(shape)
    size = bits // 8
    if predictor == 3:  # differences of bytes, with the highest bytes of a row's floats first
        raw = raw.reshape(rows, -1, per_pixel).cumsum(1, dtype=np.uint8)
        raw, order = np.ascontiguousarray(raw.reshape(rows, size, -1).swapaxes(1, 2)), ">"
    words = raw.reshape(rows, -1).view(f"{order}u{size}").reshape(shape).astype(f"u{size}")
    if predictor == 2:  # differences from the pixel on the left
        words = words.cumsum(1, dtype=words.dtype)
    numbers: Array = words.view(f"{kind}{size}")
    return numbers.astype(np.float32) if numbers.dtype == np.float16 else numbers


def _bit_fields(raw: Array, count: int, kind: str, bits: int) -> Array:
    """`count` numbers from each row of bytes, in which they are packed with the high bit first."""
    first_bytes, first_bits = np.divmod(np.arange(count) * bits, 8)
    size = 4 if bits <= 24 else 8  # of a word that holds a field wherever it starts in a byte
    padded = np.pad(raw, ((0, 0), (0, size)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, size, axis=1)
    words = np.ascontiguousarray(windows[:, first_bytes]).view(f">u{size}")[..., 0]
    at_top = words << first_bits.astype(f"u{size}")
    fields: Array = at_top.view(f"{kind}{size}") >> (8 * size - bits)
    return fields
