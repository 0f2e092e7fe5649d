"""Deep samples, large metadata and orientations, in files that are put together by hand."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin, features

import singe
from singe.data.sources.images import png
from singe.data.sources.images.decoding import decode_image

SHADES = np.arange(35 * 19).reshape(19, 35) * 7 % 256
PICTURE = np.dstack([SHADES, SHADES[::-1], SHADES[:, ::-1]]).astype(np.uint8)
FORMAT, MAX, SMIN, SMAX, ORIENTATION = 339, 281, 340, 341, 274


def pixels(content, mode=None):
    return decode_image(content, "image", None, mode).transpose(1, 2, 0).squeeze()


def packed(block, bits, order, predictor):
    if bits not in (8, 16, 32, 64):
        fields = block.reshape(len(block), -1, 1) >> np.arange(bits)[::-1] & 1
        if (bits, order) == (24, "<"):
            fields = fields.reshape(len(block), -1, 3, 8)[:, :, ::-1]
        return np.packbits(fields.reshape(len(block), -1), axis=1).tobytes()
    code = f"{block.dtype.kind}{bits // 8}"
    if predictor == 3:
        planes = block.astype(f">{code}").reshape(len(block), -1, 1).view("u1").swapaxes(1, 2)
        block, code = planes.reshape(len(block), -1, block.shape[2]), "u1"
    if predictor > 1:
        block = np.diff(block, axis=1, prepend=0)
    return block.astype(order + code).tobytes()


def tiff(
    values, bits, tags=(), *, order="<", deflate=False, predictor=1, tiled=False, planar=False
):
    values = np.atleast_3d(values)
    height, width, count = values.shape
    rows, columns = (16, 16) if tiled else (4, width)
    if tiled:
        values = np.pad(values, ((0, -height % 16), (0, -width % 16), (0, 0)))
    segments = [
        packed(plane[top : top + rows, left : left + columns], bits, order, predictor)
        for plane in (np.dsplit(values, count) if planar else [values])
        for top in range(0, height, rows)
        for left in range(0, width, columns)
    ]
    segments = [zlib.compress(segment) if deflate else segment for segment in segments]
    lengths = list(map(len, segments))
    offsets = [8 + sum(lengths[:index]) for index in range(len(lengths))]
    table = {256: width, 257: height, 258: [bits] * count, 259: 8 if deflate else 1, 277: count}
    table |= {262: 2 if count > 2 else 1, 284: 1 + planar, 317: predictor}
    table |= {FORMAT: 3 if values.dtype.kind == "f" else 1}
    strips = {273: offsets, 278: rows, 279: lengths}
    table |= ({322: 16, 323: 16, 324: offsets, 325: lengths} if tiled else strips) | dict(tags)
    body, entries = b"".join(segments), b""
    for tag, value in sorted(table.items()):
        numbers = value if isinstance(value, list) else [value]
        kind, code = (12, "d") if isinstance(numbers[0], float) else (4, "I")
        data = struct.pack(f"{order}{len(numbers)}{code}", *numbers)
        if len(data) > 4:
            data, body = struct.pack(f"{order}I", 8 + len(body)), body + data
        entries += struct.pack(f"{order}HHI", tag, kind, len(numbers)) + data
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(table)) + entries + bytes(4)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


QUARTERS = [0, 64, 128, 255]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("values", "bits", "tags", "expected"),
    [
        ([0, 1024, 2048, 4095], 12, {}, QUARTERS),
        ([0, 1024, 2048, 4095], 12, {262: 0}, [255, 191, 127, 0]),
        ([0, 16384, 32768, 65535], 16, {262: 0}, [255, 191, 127, 0]),
        ([0, 1024, 2048, 4095], 16, {MAX: 4095}, QUARTERS),
        ([0, 256, 512, 1023], 16, {SMAX: 1023}, QUARTERS),
        ([0, 1024, 2048, 4095], 16, {}, [0, 4, 8, 16]),
        ([0, 16384, 32768, 40000], 16, {MAX: 40000}, [0, 64, 128, 156]),
        ([0, 16384, 32768, 65535], 16, {MAX: 255}, QUARTERS),
        ([-128, -64, 0, 127], 8, {FORMAT: 2}, QUARTERS),
        ([-2048, -1024, 0, 2047], 12, {FORMAT: 2}, QUARTERS),
        ([-32768, -16384, 0, 32767], 16, {FORMAT: 2}, QUARTERS),
        ([-1000, 0, 1001, 3000], 16, {FORMAT: 2, SMIN: -1000.0, SMAX: 3000.0}, QUARTERS),
        ([-(2**31), -(2**30), 0, 2**31 - 1], 32, {FORMAT: 2}, QUARTERS),
        ([0, 16384, 32768, 65535], 32, {FORMAT: 2}, QUARTERS),
        ([0, 0.25, 0.501, 1], 16, {}, QUARTERS),
        ([0, 0.25, 0.501, 1], 64, {262: 0}, [255, 191, 127, 0]),
        ([0, 0.25, 0.501, 0.6], 32, {SMIN: 0.0, SMAX: 0.7}, [0, 64, 128, 153]),
        ([-1, -0.5, 0.01, 1], 32, {SMIN: -1.0, SMAX: 1.0}, [0, 64, 129, 255]),
    ],
)
def test_a_deep_tiff_means_what_its_tags_say(values, bits, tags, expected, order):
    assert pixels(tiff(np.array([values]), bits, tags, order=order)).tolist() == expected


@pytest.mark.parametrize("picture", [SHADES, PICTURE], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [9, 10, 12, 14, 24, 27, 32])
@pytest.mark.parametrize(
    "layout",
    [{}, {"order": ">", "deflate": True}, {"tiled": True, "deflate": True}, {"planar": True}],
    ids=str,
)
def test_every_depth_and_layout_gives_the_same_picture(picture, bits, layout):
    values = picture.astype(int) * (2**bits - 1) // 255
    np.testing.assert_array_equal(pixels(tiff(values, bits, **layout)), picture)


@pytest.mark.parametrize("planar", [False, True])
def test_16_bit_colour_is_read(planar):
    np.testing.assert_array_equal(pixels(tiff(PICTURE * np.int64(257), 16, planar=planar)), PICTURE)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("tiled", [False, True])
def test_predictors_are_undone(order, tiled):
    options = {"order": order, "tiled": tiled, "deflate": True}
    twelve = tiff(PICTURE.astype(int) * 4095 // 255, 16, {MAX: 4095}, predictor=2, **options)
    np.testing.assert_array_equal(pixels(twelve), PICTURE)
    np.testing.assert_array_equal(pixels(tiff(PICTURE / 255, 32, predictor=3, **options)), PICTURE)


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "tiff_adobe_deflate"])
@pytest.mark.parametrize(
    ("values", "predictor"), [((SHADES * 257).astype("u2"), 2), ((SHADES / 255).astype("f4"), 3)]
)
def test_what_libtiff_compressed_is_read(compression, values, predictor):
    tags = {} if compression == "packbits" else {317: predictor}
    content = saved(Image.fromarray(values), "TIFF", compression=compression, tiffinfo=tags)
    np.testing.assert_array_equal(pixels(content), SHADES)


def test_deep_alpha_is_kept():
    values = np.array([[[0, 0], [2048, 4095], [512, 1024]]])
    assert pixels(tiff(values, 12, {338: 2}), "RGBA")[:, 2:].T.tolist() == [
        [0, 128, 32],
        [0, 255, 64],
    ]
    assert pixels(tiff(values, 12, {338: 1}), "RGBA")[2].tolist() == [127, 127, 127, 64]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tiff(np.array([[-5, 100_000]]), 32, {FORMAT: 2}), "not within 0 to 65535"),
        (tiff(np.array([[np.nan]]), 32), "not within 0 to 1"),
        (tiff(SHADES, 12, {256: 10**5, 257: 10**5}), "exceeds limit"),
        (tiff(SHADES, 12, {256: 3500}), "truncated"),
        (tiff(SHADES, 12, {257: 99}), "5 of its 25 strips"),
        (tiff(SHADES, 12, {259: 7}), "compression 7"),
        (tiff(SHADES, 12, {258: 60_000}), "60000 bits"),
    ],
    ids=range(7),
)
def test_a_deep_tiff_that_cannot_be_read_is_explained(content, cause):
    with pytest.raises(singe.SingeError, match=cause):
        pixels(content)


@pytest.mark.parametrize("white", [100, 1023, 4095, 65535])
def test_the_white_of_a_pgm_is_its_maxval(white):
    values = np.array([0, white // 5, white], ">u2" if white > 255 else "u1")
    assert pixels(b"P5 3 1 %d " % white + values.tobytes()).tolist() == [0, 51, 255]


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_with(extra, values=PICTURE, *, at_end=False):
    content = saved(Image.fromarray(values), "PNG")
    at = len(content) - 12 if at_end else 33
    return content[:at] + extra + content[at:]


def test_the_significant_bits_of_a_png_are_its_high_ones():
    values = np.array([[0, 1024, 2048, 4095]], np.uint16) << 4
    assert pixels(png_with(chunk(b"sBIT", b"\x0c"), values)).tolist() == QUARTERS


LARGE = zlib.compress(bytes(8 << 20))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iCCP", b"profile\0\0" + LARGE),
        chunk(b"zTXt", b"Comment\0\0" + LARGE) * 20,
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE) * 20,
        chunk(b"tEXt", b"transparency\0" + b"x" * (2 << 20)),
        chunk(b"prIv", bytes(2 << 20)),
    ],
    ids=lambda extra: extra[4:8],
)
def test_large_metadata_in_a_png_is_passed_over(extra, at_end, monkeypatch):
    monkeypatch.setattr(png, "MAX_UNPACKED_TEXT", 1 << 16)
    content, limit = png_with(extra, at_end=at_end), PngImagePlugin.MAX_TEXT_CHUNK
    pixels(png_with(b""))  # so that Pillow's plugins are imported
    tracemalloc.start()
    try:
        np.testing.assert_array_equal(pixels(content), PICTURE)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


BLOCKS = np.kron(np.uint8([[0, 50, 100], [150, 200, 250]]), np.ones((8, 8), np.uint8))
STORED = {
    1: BLOCKS,
    2: BLOCKS[:, ::-1],
    3: BLOCKS[::-1, ::-1],
    4: BLOCKS[::-1],
    5: BLOCKS.T,
    6: np.rot90(BLOCKS),
    7: BLOCKS[::-1, ::-1].T,
    8: np.rot90(BLOCKS, -1),
}


def exif_of(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def with_exif(format, **options):
    """Also with a large colour profile."""
    return lambda stored, turn: saved(
        Image.fromarray(stored), format, exif=exif_of(turn), icc_profile=bytes(2 << 20), **options
    )


def with_xmp(stored, turn):
    text = b'<x tiff:Orientation="%d"/>' % turn
    packet = zlib.compress(b" " * (2 << 20) + text)
    return png_with(chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + packet), stored)


def with_raw_profile(stored, turn):
    text = b"\nexif\n  1\n" + exif_of(turn).tobytes().hex().encode() + b"00" * (1 << 20)
    return png_with(chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(text)), stored)


WRITERS = {
    "jpeg": with_exif("JPEG", quality=100),
    "png": with_exif("PNG"),
    "png-xmp": with_xmp,
    "png-raw-profile": with_raw_profile,
    "webp": with_exif("WEBP", lossless=True),
    "avif": with_exif("AVIF", quality=100),
    "tiff": lambda stored, turn: tiff(stored, 8, {ORIENTATION: turn}),
    "tiff-deflate": lambda stored, turn: tiff(stored, 8, {ORIENTATION: turn}, deflate=True),
    "tiff-12": lambda stored, turn: tiff(stored * np.int64(16), 12, {ORIENTATION: turn}),
    "tiff-profile": with_exif("TIFF", compression="tiff_lzw"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_orientation_is_undone_once(kind):
    if kind == "avif" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    for turn, stored in STORED.items():
        found = pixels(WRITERS[kind](stored, turn), "L")
        np.testing.assert_allclose(found.astype(int), BLOCKS, atol=1, err_msg=f"{turn}")
