"""Damaged files are read or refused by name. SINGE_FUZZ_CASES sets how many are tried."""

import contextlib
import gzip
import os
import random
import tracemalloc

import pytest

from singe.core.errors import FormatError
from singe.data.sources.tables import CSV, JSONLines

CASES = int(os.environ.get("SINGE_FUZZ_CASES", 1500))
SAMPLES = {
    CSV: [
        'id,name,price\n1,"Zoë, ""B""\nC",1.5\n2,,-3e2\nTotal,,-298.5\n',
        "sep=;\nReport;;\n;;\nid;price;\n007;1.234,5;\n2;0,25;\n",
        '# a note\n  id   name  price\n   1  "A B"    1.5\n   2      C     -3\n',
        "x\n\n1\n2\n",
        "# note\n\ta\n0\t$1\n",
    ],
    JSONLines: ['{"a": [1, 2.5e3, null], "b": {"c": "Zoë \\u00e9\\""}}\n[true]\n"x"\n'],
}
PIECES = [*'",;\t|\n\r .-e0[]{}:\\\0', "9" * 400, "nan", "1,234", "sep=", "\ufeff", "\n\n", '""']


def damaged(sample, rng):
    for _ in range(rng.randrange(5)):
        at = rng.randrange(len(sample) + 1)
        piece = rng.choice([rng.choice(PIECES), "", sample[rng.randrange(at + 1) : at]])
        sample = sample[:at] + piece * rng.choice([1, 1, 1, 9]) + sample[at + rng.randrange(9) :]
    raw = bytearray(sample.encode(rng.choice(["utf-8"] * 5 + ["utf-16", "cp1252"]), "ignore"))
    if rng.random() < 0.05:
        raw = bytearray(gzip.compress(raw, mtime=0))
    if raw and rng.random() < 0.3:
        raw[rng.randrange(len(raw))] ^= 1 << rng.randrange(8)
    return bytes(raw[: rng.randrange(len(raw) + 1)] if rng.random() < 0.2 else raw)


def options_for(reader, rng):
    choices = [{"columns": ["a", "b", "c"]}, {"columns": ["a"]}, {"skip": 1}, {"delimiter": " "}]
    choices += [{"decimal": ","}, {"types": {"price": int}}]
    choices += [{"delimiter": "whitespace"}, {"quote": None}]
    return rng.choice(choices) if reader is CSV and rng.random() < 0.4 else {}


@pytest.mark.filterwarnings("ignore::singe.core.errors.SingeWarning")
@pytest.mark.parametrize("reader", SAMPLES)
def test_a_damaged_file_is_read_or_named(write, reader):
    refused = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        path = write(damaged(rng.choice(SAMPLES[reader]), rng))
        try:
            dataset = reader(path, **options_for(reader, rng))
        except FormatError as error:
            assert str(path) in str(error) and str(error).isprintable(), seed
            assert len(str(error).replace(str(path), "")) < 800, seed
            refused += 1
            continue
        for item in dataset:
            for name, kind in getattr(dataset, "types", {}).items():
                assert item[name] is None or type(item[name]) is kind, seed
    assert CASES // 10 < refused < CASES - CASES // 10


@pytest.mark.parametrize(
    "content",
    [
        "a" + "," * 20_000 + "\n" + "1\n" * 20_000,
        "a" + "," * 20_000 + "\n" + "1\n" * 20_000 + "," * 20_000 + "1\n",
        "a,b\n" + '1,"' * 20_000,
        '"' * 50_001,
    ],
    ids=["wide-header", "wide-last-row", "open-quotes", "only-quotes"],
)
def test_memory_follows_the_size_of_the_file(write, content):
    path = write(content)
    tracemalloc.start()
    try:
        with contextlib.suppress(FormatError):
            CSV(path)
        assert tracemalloc.get_traced_memory()[1] < 100 * len(content)
    finally:
        tracemalloc.stop()
