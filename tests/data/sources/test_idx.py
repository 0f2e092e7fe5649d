import gzip
import os
import struct
import sys

import numpy as np
import pytest

import singe
from singe import data

BYTES = b"\0\0\x08\x02" + struct.pack(">2I", 2, 3) + bytes(range(6))


def read(tmp_path, content):
    (tmp_path / "sample").write_bytes(content)
    return data.read_idx(tmp_path / "sample")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_is_read_packed_or_not_whatever_its_name(tmp_path, pack):
    expected = np.arange(6, dtype=np.uint8).reshape(2, 3)
    np.testing.assert_array_equal(read(tmp_path, pack(BYTES)), expected, strict=True)


@pytest.mark.parametrize(
    ("code", "dtype"), [(9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")]
)
def test_wide_types_are_big_endian(tmp_path, code, dtype):
    expected = np.array([-3, 100], dtype)
    content = bytes([0, 0, code, 1, 0, 0, 0, 2]) + expected.astype(f">{dtype}").tobytes()
    np.testing.assert_array_equal(read(tmp_path, content), expected, strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BYTES[:-1], r"incomplete.*needs 6 bytes.*has 5 \(18 and 17"),
        (gzip.compress(BYTES[:-1], mtime=0), "needs 6 bytes.*has 5"),
        (BYTES + b"x", "too long.*has 7"),
        (BYTES[:9], "inside its IDX header"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "incomplete"),
        (b"\0\0\x08\x50" + b"\0" * 320, "no array can have"),
        (gzip.compress(BYTES, mtime=0)[:-6], "gzip"),
        (b"<!DOCTYPE html><html>", "not an IDX file.*HTML"),
        (b"", "not an IDX file.*empty"),
        (gzip.compress(gzip.compress(BYTES, mtime=0), mtime=0), "gzipped twice"),
        (b"PK\x03\x04", "zip archive"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    with pytest.raises(singe.SingeError, match=f"sample.*{message}"):
        read(tmp_path, content)


@pytest.mark.skipif(sys.platform == "win32", reason="pipes have no path")
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_pipe_is_read(pack):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(pack(BYTES))
        assert data.read_idx(f"/dev/fd/{reading}").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_missing_file_is_an_os_error(tmp_path):
    with pytest.raises(OSError, match="nothing"):
        data.read_idx(tmp_path / "nothing")


def test_no_flipped_bit_in_a_packed_file_gives_other_values(tmp_path):
    packed = gzip.compress(BYTES, mtime=0)
    for bit in range(len(packed) * 8):
        damaged = bytearray(packed)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            array = read(tmp_path, damaged)
        except singe.SingeError as error:
            assert "sample" in str(error)
        else:
            assert array.tobytes() == bytes(range(6))


def test_the_bundled_digits_are_500_of_each():
    digits = data.Digits()
    ((images, labels),) = data.DataLoader(digits, batch_size=len(digits))
    assert (images.shape, images.dtype) == ((5000, 1, 28, 28), singe.uint8)
    assert labels.dtype == singe.int64
    assert [digits.classes[label] for label in labels.tolist()] == sorted("0123456789" * 500)
