"""Damaged IDX files, from a seed. Set SINGE_FUZZ_ROUNDS for a longer run."""

import gzip
import math
import os
import random
import struct
import tracemalloc

import pytest

import singe
from singe import data

ROUNDS = int(os.environ.get("SINGE_FUZZ_ROUNDS", "600"))
ITEM_SIZES = {8: 1, 9: 1, 11: 2, 12: 4, 13: 4, 14: 8}
EXTREMES = [0, 1, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1]
MOST_MEMORY = 4 << 20


def sound_file(rng):
    code, shape = rng.choice(list(ITEM_SIZES)), rng.choices(range(6), k=rng.randint(1, 4))
    header = struct.pack(f">4B{len(shape)}I", 0, 0, code, len(shape), *shape)
    return header + rng.randbytes(math.prod(shape) * ITEM_SIZES[code])


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, rng.choice([min(20, len(content)), len(content)]))
        match rng.randrange(5):
            case 0 if at < len(content):
                content[at] ^= 1 << rng.randrange(8)
            case 1:
                del content[at : at + rng.choice([1, 4, len(content)])]
            case 2:
                content[at:at] = rng.randbytes(rng.randint(1, 300))
            case 3:
                content[at & ~3 : (at & ~3) + 4] = rng.choice(EXTREMES).to_bytes(4)
            case _:
                content += content[:at]
    return bytes(content)


@pytest.fixture
def traced():
    tracemalloc.start()
    yield
    tracemalloc.stop()


@pytest.mark.parametrize("where", ["plain", "before packing", "after packing"])
def test_damage_gives_the_true_values_or_an_error_that_names_the_file(tmp_path, traced, where):
    rng, path, refused = random.Random(where), tmp_path / "fuzzed", 0
    for _ in range(ROUNDS):
        if where == "after packing":
            content = sound_file(rng)
            path.write_bytes(damaged(gzip.compress(content, mtime=0), rng))
        else:
            content = damaged(sound_file(rng), rng)
            path.write_bytes(content if where == "plain" else gzip.compress(content, mtime=0))
        try:
            array = data.read_idx(path)
        except singe.SingeError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            body = array.astype(array.dtype.newbyteorder(">")).tobytes()
            assert content[3:] == struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + body
    assert 0 < refused < ROUNDS
    assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY


@pytest.mark.parametrize(
    ("declared", "message"), [(1, "too long.*at least"), (2**30, "limit.*unpack it first")]
)
def test_a_gzip_bomb_is_refused_without_being_unpacked(tmp_path, traced, declared, message):
    header = gzip.compress(b"\0\0\x08\x01" + declared.to_bytes(4))
    (tmp_path / "bomb").write_bytes(header + gzip.compress(bytes(1 << 20)) * 1024)
    tracemalloc.reset_peak()
    with pytest.raises(singe.SingeError, match=f"bomb.*{message}"):
        data.read_idx(tmp_path / "bomb")
    assert tracemalloc.get_traced_memory()[1] < 2 * MOST_MEMORY


def test_a_large_plain_file_of_the_wrong_length_is_refused_unread(tmp_path, traced):
    with (tmp_path / "large").open("wb") as file:
        file.write(b"\0\0\x08\x01" + (2**27).to_bytes(4))
        file.truncate(2**26)
    with pytest.raises(singe.SingeError, match="large is incomplete"):
        data.read_idx(tmp_path / "large")
    assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
