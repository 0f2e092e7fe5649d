"""A large file that is no table is refused before it is all read."""

import gzip
import random
import tracemalloc

import chardet  # noqa: F401  (so that importing it does not count as reading)
import pytest

from singe.core.errors import FormatError
from singe.data.sources.tables import CSV, JSONLines, text

NOISE = random.Random(0).randbytes(1 << 13)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 1 << 13)
    monkeypatch.setattr(text, "MAX_FIRST_LINE", 1 << 15)


@pytest.mark.parametrize("reader", [CSV, JSONLines])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("start", "filling", "options", "cause"),
    [
        (b"", b"\0", {}, "not a text file"),
        (b"ab", NOISE, {}, "not a text file"),
        (b"ab", NOISE, {"encoding": "latin-1"}, "not a text file"),
        (b"ab", NOISE, {"encoding": "utf-8"}, "not a text file"),
        (b"a\0", NOISE, {}, "not a text file"),
        (b"PK\3\4", b"a\n", {}, "zip archive"),
        (b"1\n" * 10_000, NOISE, {}, "binary data"),
        (b"", b"a", {}, "first line is longer than the limit"),
        (b"", b"\xff", {}, "first line is longer than the limit"),
    ],
    ids=range(9),
)
def test_little_of_it_is_read(write, reader, packed, start, filling, options, cause):
    content = start + filling * ((1 << 21) // len(filling))
    path = write(gzip.compress(content, 1) if packed else content)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=rf"table\.csv.*{cause}"):
            reader(path, **options)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("saved_as", "given"),
    [
        *((name, None) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        ("utf-16-le", "utf-16"),
        ("gb18030", "gb18030"),
    ],
)
def test_a_table_of_many_blocks_is_read_whole(write, saved_as, given):
    cells = ["a\0" + "é😀x" * 20_000, "end"]
    path = write("\n".join(["text", *cells]).encode(saved_as))
    assert [row["text"] for row in CSV(path, encoding=given)] == cells
